"""Packs of `ModuleModel` runs against ordinary torch modules that train one at a time."""

import re
from functools import partial
from typing import Literal

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from trainables.cell import Cell
from trainables.keys import Keys
from trainables.models.module import ModuleModel
from trainables.training.pack import Pack

SMALL = {"task": "linear_regression", "d": 2, "m": 8, "l": 1, "h": 2, "batch_size": 4}


class Recurrent(nn.Module):
    def __init__(self, layer_type):
        super().__init__()
        self.layer = layer_type(8, 8, 2, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0]


class Attention(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(8, 2, 16, batch_first=True)

    def forward(self, x):
        return super().forward(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class CachedScale(nn.Module):
    def forward(self, x):
        if not hasattr(self, "scale"):
            self.scale = x.new_ones(8)
        return x * self.scale


def reverse_gradient(x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


# Each layer's constructor, and whether a pack vectorizes it.
LAYERS = {
    "gru": (partial(Recurrent, nn.GRU), True),
    "rnn": (partial(Recurrent, nn.RNN), True),
    "attention": (Attention, True),
    "lstm": (partial(Recurrent, nn.LSTM), False),
    "branch": (partial(Function, lambda x: x.tanh() if x.sum() > -1e9 else x), False),
    "item": (partial(Function, lambda x: x * x.isfinite().all().item()), False),
    "hook": (partial(Function, reverse_gradient), False),
    "cache": (CachedScale, False),
    "short": (partial(Function, lambda x: x if x.shape[1] == 10 or x.any() else -x), True),
    "wide": (lambda: nn.Sequential(nn.Linear(8, 4096), nn.Tanh(), nn.Linear(4096, 8)), True),
}


class Net(ModuleModel):
    layer: Literal[*LAYERS]

    def build(self, layout):
        layer = LAYERS[self.layer][0]()
        return nn.Sequential(nn.Linear(layout.inputs, 8), layer, nn.Linear(8, layout.outputs))


def build_runs(seeds, **settings):
    settings = {"model": f"{__name__}:Net"} | SMALL | settings
    return [Cell.from_config(settings | {"seed": seed}) for seed in seeds]


@pytest.mark.parametrize(
    ("settings", "is_vectorized"),
    [
        *(({"layer": name}, expected) for name, (_, expected) in LAYERS.items()),
        ({"model": "llama"}, True),
        ({"model": "gpt_neox"}, True),
    ],
    ids=str,
)
def test_pack_matches_each_module_in_outputs_and_gradients(settings, is_vectorized):
    pack = Pack(build_runs(range(3), **settings))
    model, layout, tokens = pack.model, pack.layout, Keys.from_seeds(range(3)).normal(4, 7, 2)
    assert model.is_vectorized(layout) == is_vectorized
    outputs = model.forward(pack.parameters, tokens, layout, None)
    outputs.square().sum().backward()
    for run in range(3):
        module = model.build_template(layout).eval()
        module.load_state_dict({k: w[run] for k, w in pack.parameters.items()}, strict=False)
        expected = module(tokens[run])[:, ::2]
        expected.square().sum().backward()
        torch.testing.assert_close(outputs[run], expected)
        for name, value in pack.parameters.items():
            expected_grad = module.get_parameter(name).grad
            torch.testing.assert_close(value.grad[run], expected_grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_run_trains_equally_alone_and_beside_diverged_run(dropout, caplog):
    alone, packed = (Pack(build_runs(s, model="llama", dropout=dropout)) for s in ([5], [1, 2, 5]))
    assert packed.model.is_vectorized(packed.layout) == (not dropout)
    packed.weights[0] = torch.nan
    for pack in (alone, packed):
        pack.train_steps(12)
    torch.testing.assert_close(packed.loss_sums[2], alone.loss_sums[0])
    torch.testing.assert_close(packed.weights[2], alone.weights[0])
    assert not caplog.records


def test_dropout_masks_are_those_of_generator_seeded_with_run_key():
    pack, keys = Pack(build_runs(range(2), layer="attention", dropout=0.1)), Keys.from_seeds([7, 8])
    tokens, module = keys.normal(4, 10, 2), pack.model.build_template(pack.layout)
    outputs = pack.model.forward(pack.parameters, tokens, pack.layout, keys)
    module.load_state_dict(pack.copy_snapshot(1).weights)
    torch.manual_seed(int(keys.bits[1]))
    torch.testing.assert_close(outputs[1], module(tokens[1])[:, ::2])


def test_lstm_is_batched_on_a_gpu_which_has_no_fused_kernel_for_it():
    (cell,) = build_runs([0], layer="lstm")
    assert cell.model.is_vectorized(cell.task.layout, on_gpu=True)


def test_lack_of_memory_is_not_hidden_by_the_loop(monkeypatch):
    def raise_error(*_):
        raise torch.OutOfMemoryError

    pack = Pack(build_runs(range(2), layer="gru"))
    pack.compute_losses()
    monkeypatch.setattr("trainables.models.module.apply_vectorized", raise_error)
    with pytest.raises(torch.OutOfMemoryError):
        pack.compute_losses()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("run_count", [1, 2])
@pytest.mark.parametrize("layer", LAYERS)
def test_module_trains_on_a_gpu_as_on_the_cpu(layer, run_count):
    packs = [Pack(build_runs(range(run_count), layer=layer), d) for d in ("cuda", "cpu")]
    for pack in packs:
        pack.train_steps(30)
    torch.testing.assert_close(packs[0].loss_sums.cpu(), packs[1].loss_sums, rtol=1e-3, atol=0)
    if layer in ("gru", "rnn", "lstm"):
        assert packs[0].captured_chunk.replay


def test_activations_count_layers_that_m_does_not_describe():
    (cell,) = build_runs([0], layer="wide")
    assert cell.model.activations(cell.task.layout) == 10 * (2 + 8 + 4096 + 8)


class HostAccessRecorder(TorchDispatchMode):
    """Records the operations that would wait for a GPU: reads of values, and copies to it."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if re.search("_local_scalar_dense|nonzero|lift_fresh", str(operation)):
            self.names.add(str(operation))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("settings", [{"model": "llama"}, {"layer": "gru"}], ids=str)
def test_batched_step_needs_no_host_access_while_a_stream_is_capturing(settings, monkeypatch):
    pack, recorder = Pack(build_runs(range(2), **settings)), HostAccessRecorder()
    tokens = Keys.from_seeds(range(2)).normal(4, 10, 2)
    expected = pack.model.forward(pack.parameters, tokens, pack.layout, None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr("trainables.models.module.apply_in_loop", None)
    with sdpa_kernel(SDPBackend.MATH), recorder:
        actual = pack.model.forward(pack.parameters, tokens, pack.layout, None)
        actual.sum().backward()
    assert recorder.names == set()
    torch.testing.assert_close(actual, expected)
