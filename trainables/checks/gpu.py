"""Compares training on a device with training on the CPU's reference operations."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainables.cell import Cell
from trainables.evaluation import ModelBatch, TestSet
from trainables.keys import Keys
from trainables.models.module import ModuleModel
from trainables.ops.backend import REFERENCE
from trainables.ops.graphs import forbid_host_sync
from trainables.tasks.base import Layout
from trainables.training.pack import Pack

TOLERANCES = {"fp32": (2e-5, 2e-3), "tf32": (1e-2, 2e-2), "bf16": (5e-2, 5e-2)}
"""Relative to the largest value: before training, and after Adam has magnified the rounding."""

_MEANS = {"task": "normal_means"}
_SMALL_MODEL = {"m": 32, "l": 2, "h": 2, "batch_size": 16}
_SMALL = _SMALL_MODEL | {"d": 8}
_LINEAR = _SMALL | {"task": "linear_regression", "curriculum": False}
_QUERY = _LINEAR | {"prompt_format": "query_only"}
_ADAMW = {"optimizer": {"name": "adamw", "beta2": 0.95, "decay": "matrices"}}
_SGD = {"name": "sgd", "momentum": 0.9}
_BURSTY = {"task": "bursty_classification", "d": 8, "labels": 4, "zipf_exponent": 1}
_CURRICULUM = {"dims": {"interval": 13}, "points": {"interval": 13, "inc": 6}}
CASES: dict[str, dict[str, Any]] = {
    "normal means (4, 4, 4)": _MEANS | {"m": 4},
    "normal means, variable noise": _MEANS | {"l": 1, "noise": {"choice": [0.2, 0.8]}},
    "normal means (16, 4, 4), dropout": _MEANS | {"dropout": 0.1},
    "normal means (21, 1, 3), n = 150": _MEANS | {"m": 21, "l": 1, "h": 3, "n": 150},
    "normal means (64, 2, 4)": _MEANS | {"m": 64, "l": 2},
    "normal means (160, 1, 4), dropout": _MEANS | {"m": 160, "l": 1, "dropout": 0.1},
    "linear, dropout": _LINEAR | {"noise": 0.5, "dropout": 0.1},
    "sparse, pool of prompts": _SMALL | {"task": "sparse_regression", "prompts": 100},
    "ReLU network": _SMALL | {"task": "relu_network"},
    "decision tree": _SMALL | {"task": "decision_tree"},
    "linear, curriculum": _LINEAR | {"d": 6, "points": 17, "curriculum": _CURRICULUM},
    "AdamW, clipping, warmup": _LINEAR | _ADAMW | {"max_grad_norm": 1, "warmup_steps": 9},
    "SGD beside Adam": _LINEAR | {"optimizer": _SGD, "lr_schedule": "cosine", "epochs": 70},
    "rotary positions, attention only": _LINEAR | {"positions": "rotary", "mlp_ratio": 0},
    "no positions, MLP ratio 0.7": _LINEAR | {"positions": "none", "mlp_ratio": 0.7},
    "linear attention": _QUERY | {"model": "linear_attention"},
    "MLP": _QUERY | {"model": "mlp"},
    "Markov chains": _SMALL_MODEL | {"task": "markov_chains", "states": 4, "length": 40},
    "bursty classification": _SMALL_MODEL | _BURSTY,
    "linear, tf32": _LINEAR | {"precision": "tf32"},
    "linear, bf16": _LINEAR | {"precision": "bf16"},
    "normal means (160, 1, 4), tf32": _MEANS | {"m": 160, "l": 1, "precision": "tf32"},
    "normal means (160, 1, 4), bf16": _MEANS | {"m": 160, "l": 1, "precision": "bf16"},
}
MODULE_CASES: dict[str, dict[str, Any]] = {
    "GRU": _LINEAR | {"model": f"{__name__}:Gru", "points": 6},
    "llama": _LINEAR | {"model": "llama"},
}
_RUN_SETTINGS: list[dict[str, Any]] = [
    {"k": 2},
    {"k": 9, "seed": 1, "lr": 3e-4, "weight_decay": 1e-2, "lr_schedule": "triangle", "epochs": 70},
]


class _Recurrent(nn.Module):
    def __init__(self, layout: Layout, width: int, depth: int) -> None:
        super().__init__()
        self.gru = nn.GRU(layout.inputs, width, depth, batch_first=True)
        self.read_out = nn.Linear(width, layout.outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.read_out(self.gru(tokens)[0])


class Gru(ModuleModel):
    """The model of the plug-in guide."""

    def build(self, layout: Layout) -> nn.Module:
        return _Recurrent(layout, self.m, self.l)


class Verdict(NamedTuple):
    title: str
    error: float
    tolerance: float = 0.0

    @property
    def has_passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return f"{'ok  ' if self.has_passed else 'FAIL'} {self.error:8.1e}  {self.title}"


def _observe_start(pack: Pack) -> dict[str, Tensor]:
    gradients = pack.compute_gradients(pack.compute_losses()).concatenate()
    buffers = {"initial weights": pack.weights.clone(), "gradients": gradients}
    return {k: pack.stored_layout.convert(v, pack.parameter_layout) for k, v in buffers.items()}


def _observe_end(pack: Pack) -> dict[str, Tensor]:
    tests = [TestSet(run.problem, "train", 32, tuple(run.task.lengths)) for run in pack.runs]
    weights = [pack.copy_snapshot(row).weights for row in range(len(pack.runs))]
    # Outside a capture, transformers reads a tensor's value.
    with nullcontext() if isinstance(pack.model, ModuleModel) else forbid_host_sync(pack.device):
        predictions = ModelBatch(pack.runs, weights, pack.device).predict(tests)
    return {"training losses": pack.loss_sums, "test predictions": predictions.wait()[0]}


def _compare(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float
) -> Iterator[Verdict]:
    for title, values in expected.items():
        error = (actual[title].cpu() - values).abs().max() / values.abs().max()
        yield Verdict(title, float(error), tolerance)


def check_case(
    settings: Mapping[str, Any], device: str, backend_name: str, step_count: int = 40
) -> list[Verdict]:
    """Train two runs for `step_count` steps, straight and with a resume, beside the reference."""
    runs = [Cell.from_config({**settings, **own}) for own in _RUN_SETTINGS]
    if settings.get("optimizer") == _SGD:
        runs[1] = runs[1].with_settings(optimizer="adam")
    pack, reference = Pack(runs, device, None, backend_name), Pack(runs, "cpu", None, REFERENCE)
    start_tolerance, end_tolerance = TOLERANCES[pack.precision]
    with pack.backend.activate():
        actual, expected = (
            Keys.from_seeds(7, d).integers(2**40, 999).cpu() for d in (device, "cpu")
        )
    verdicts = [Verdict("random integers that differ", int((actual != expected).sum()))]
    verdicts += _compare(_observe_start(pack), _observe_start(reference), start_tolerance)

    interrupted = Pack(runs, device, None, backend_name)
    interrupted.train_steps(step_count // 3)
    resumed = Pack(runs, device, interrupted.copy_states([0, 1]), backend_name)
    for each in (pack, reference, resumed):
        each.train_steps(step_count - each.step)
    verdicts += _compare(_observe_end(pack), _observe_end(reference), end_tolerance)
    differing = (pack.weights != resumed.weights).sum()
    verdicts.append(Verdict("weights that differ after a resume", int(differing)))
    verdicts.append(Verdict("failed captures", pack.captured_chunk.is_eager_fallback))
    if isinstance(pack.model, ModuleModel):
        is_batched = pack.model.is_vectorized_on(pack.layout, pack.weights.device)
        verdicts.append(Verdict("packs that loop over their runs", not is_batched))
    if pack.device.type == "cuda":
        for _ in range(2):  # The second check is captured.
            pack.request_status()
        with forbid_host_sync(pack.device):  # Raises if a chunk or a divergence check waits.
            pack.train_chunk()
            pack.request_status()
    faults = sorted(pack.backend.faults)
    verdicts.append(Verdict("; ".join(["kernels that fail or disagree", *faults]), len(faults)))
    return verdicts
