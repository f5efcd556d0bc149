"""The models and options that transformers has no equivalent of, and invalid settings."""

import pytest
import torch

from trainables.cell import Cell
from trainables.keys import Keys
from trainables.settings import SettingError
from trainables.tasks.base import Layout
from trainables.trained_model import TrainedModel
from trainables.training.pack import Pack

BASE = {"task": "linear_regression", "d": 3, "points": 5, "m": 8, "l": 1, "batch_size": 4}


def build_model(**settings):
    cell = Cell.from_config(BASE | settings)
    return TrainedModel(cell, Pack([cell]).copy_snapshot(0).weights).requires_grad_(False)


def test_linear_attention_layer_expresses_model_of_lu():
    """Their prediction is <Gamma, x_q [d mean(y x), mean(y^2)]>."""
    torch.manual_seed(0)
    model = build_model(model="linear_attention", m=4, prompt_format="query_only")
    x, y, gamma = torch.randn(6, 5, 3), torch.randn(6, 5), torch.randn(3, 4)
    weights, eye = model.weights, torch.eye(4)
    queries = torch.cat([gamma.T * torch.tensor([[3], [3], [3], [1]]), torch.zeros(4, 1)], 1)
    weights["0.qkv.weight"][:] = torch.cat([queries, eye, eye])
    weights["read_in.weight"][:] = weights["0.attention_out.weight"][:] = eye
    weights["read_out.weight"][:] = eye[3:]
    moments = (y[..., None] * torch.cat([3 * x, y[..., None]], -1))[:, :-1].mean(1)
    expected = torch.einsum("bi,ij,bj->b", x[:, -1], gamma, moments)
    torch.testing.assert_close(model(model.cell.task.tokens(x, y))[:, -1, 0], expected)


@pytest.mark.slow
def test_linear_attention_layer_of_least_width_reaches_optimal_gradient_step():
    """In the setting of von Oswald et al., the exact mean squared error of that step is 0.4125."""
    task = {"d": 10, "points": 11, "input_distribution": "uniform", "input_scale": 0.5}
    training = {"batch_size": 256, "lr": 3e-3, "lr_schedule": "cosine", "epochs": 2500}
    settings = {"model": "linear_attention", "m": 11, "prompt_format": "query_only"}
    pack = Pack([cell := Cell.from_config(BASE | task | training | settings)])
    pack.train_steps(cell.epochs)
    prompts = cell.problem.test_prompts("prior", range(40_000))
    model = TrainedModel(cell, pack.copy_snapshot(0).weights).requires_grad_(False)
    errors = (model(prompts.tokens)[:, -1:] - prompts.targets).square()
    assert abs(errors.mean() - 0.4125) < 3 * errors.std() / len(errors) ** 0.5


def test_mlp_matches_torch_sequential_on_each_prefix():
    model, tokens = build_model(model="mlp", l=2), torch.randn(6, 10, 3)
    relu, linear = torch.nn.ReLU(), torch.nn.Linear
    peer = torch.nn.Sequential(linear(30, 8), relu, linear(8, 8), relu, linear(8, 1))
    peer.load_state_dict(dict(zip(peer.state_dict(), model.parameters(), strict=True)))
    prefixes = [tokens * (torch.arange(10)[:, None] <= end) for end in range(0, 10, 2)]
    expected = peer(torch.stack(prefixes, 1).flatten(2))
    torch.testing.assert_close(model(tokens), expected)
    torch.testing.assert_close(model(tokens[:, :5]), expected[:, :3])


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize(
    "task",
    [
        {"task": "linear_regression", "d": 3, "prompt_format": "query_only"},
        {"task": "bursty_classification", "d": 3},
    ],
)
def test_mlp_computes_only_the_output_that_task_reads(task, dropout):
    cell = Cell.from_config(task | {"model": "mlp", "m": 8, "dropout": dropout})
    layout, keys = cell.task.layout, Keys.from_seeds([0, 1])
    weights, tokens = (
        cell.model.initial_weights(layout, keys),
        keys.normal(5, layout.length, layout.inputs),
    )
    actual, expected = (
        cell.model.forward(weights, tokens, sizes, keys if dropout else None)
        for sizes in (layout, Layout(**vars(layout)))
    )
    assert (actual.shape[2], expected.shape[2]) == (1, 2)
    torch.testing.assert_close(cell.task.read(actual), cell.task.read(expected))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model": "gpt2"}, False),
        ({"model": "mlp"}, False),
        ({"model": "opt", "backbone": {"word_embed_proj_dim": 8}}, False),
        ({"positions": "none"}, True),
        ({"positions": "rotary", "h": 2}, True),
        ({"model": "linear_attention"}, True),
        ({"model": "llama"}, True),
    ],
)
def test_accepts_longer_prompts_agrees_with_forward(settings, expected):
    model, tokens = build_model(**settings), torch.randn(2, 30, 3)
    assert model.cell.model.accepts_longer_prompts == expected
    if expected:
        torch.testing.assert_close(model(tokens)[:, :5], model(tokens[:, :10]))
    else:
        with pytest.raises((ValueError, IndexError)):
            model(tokens)


def test_norm_bias_init_changes_only_norm_biases():
    models = [Cell.from_config(BASE | {"norm_bias_init": bias}) for bias in (0, 0.5)]
    zero, half = (c.model.initial_weights(c.task.layout, Keys.from_seeds([0])) for c in models)
    changed = {
        name: half[name].unique().item() for name in zero if not zero[name].equal(half[name])
    }
    assert changed == {f"{name}norm.bias": 0.5 for name in ("0.attention_", "0.mlp_", "")}


@pytest.mark.parametrize(
    "settings", [{"m": 16}, {"m": 5}, {"m": 12, "h": 3}, {"m": 6, "backbone": {"num_heads": 3}}]
)
def test_mamba2_trains(settings):
    pack = Pack([Cell.from_config(BASE | {"model": "mamba2"} | settings)])
    initial = pack.weights.clone()
    pack.train_steps(1)
    assert pack.request_status().read_diverged() == [False]
    assert not torch.equal(initial, pack.weights)


@pytest.mark.parametrize(
    "settings", [{"model": "mlp"}, {"model": "mlp", "h": 4}, {"model": "mamba"}]
)
def test_model_without_heads_has_one_in_its_config(settings):
    assert Cell.from_config(BASE | {"m": 7} | settings).config["h"] == 1


@pytest.mark.parametrize(
    ("settings", "key", "cause"),
    [
        ({"positions": "rotary", "h": 8}, "positions", "even head width"),
        ({"mlp_ratio": 0.01}, "mlp_ratio", "rounds to 0"),
        ({"model": "linear_attention", "mlp_ratio": 2}, "mlp_ratio", "unknown setting"),
    ],
)
def test_invalid_setting_reports_its_key(settings, key, cause):
    with pytest.raises(SettingError, match=cause) as raised:
        Cell.from_config(BASE | settings)
    assert raised.value.path == (key,)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "encoder", "positions": "rotary", "h": 2},
        {"model": "encoder", "mlp_ratio": 0},
        {"model": "linear_attention"},
        {"model": "mlp"},
    ],
)
def test_export_is_refused_without_an_equivalent(settings):
    model = build_model(prompt_format="query_only", **settings)
    with pytest.raises(NotImplementedError):
        model.cell.model.to_transformers(model.cell.task.layout, model.weights)
