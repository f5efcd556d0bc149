"""The built-in models against their equivalents in transformers."""

import pytest
import torch
from transformers import AutoModel

from trainables.cell import Cell
from trainables.keys import Keys
from trainables.trained_model import TrainedModel
from trainables.training.pack import Pack

SMALL = {"task": "linear_regression", "d": 3, "m": 12, "l": 2, "h": 2}
CASES = [
    ({"task": "normal_means"}, "BertModel"),
    ({"task": "normal_means", "m": 4, "l": 2, "h": 4}, "BertModel"),
    ({"task": "normal_means", "m": 24, "l": 1, "h": 2, "n": 13}, "BertModel"),
    ({"task": "linear_regression", "size": "tiny"}, "GPT2Model"),
    ({"task": "decision_tree", "d": 3, "m": 12, "l": 1, "h": 4}, "GPT2Model"),
    ({"task": "normal_means", "n": 9, "l": 1, "positions": "none", "mlp_ratio": 0.4}, "BertModel"),
    (SMALL | {"positions": "none", "mlp_ratio": 1.5, "norm_bias_init": 0.1}, "GPT2Model"),
    (SMALL | {"positions": "rotary"}, "GPTNeoXModel"),
]


def draw_perturbed_weights(cell):
    """Add noise to the initial weights, which are too small to expose attention or GELU errors."""
    torch.manual_seed(0)
    weights = Pack([cell]).copy_snapshot(0).weights
    return {name: w + 0.25 * torch.randn_like(w) for name, w in weights.items()}


@pytest.mark.parametrize(("settings", "backbone"), CASES)
def test_model_matches_transformers_outputs_and_gradients(settings, backbone):
    cell = Cell.from_config(settings)
    layout, weights = cell.task.layout, draw_perturbed_weights(cell)
    model, reference = TrainedModel(cell, weights), cell.model.to_transformers(layout, weights)
    assert type(reference.backbone).__name__ == backbone
    tokens = torch.randn(3, layout.length, layout.inputs)
    outputs, expected = model(tokens), reference(tokens)
    torch.testing.assert_close(outputs, expected, atol=2e-5, rtol=1e-4)

    output_grad = torch.randn_like(outputs)
    outputs.backward(output_grad)
    expected.backward(output_grad)
    grads = {name: value.grad for name, value in model.weights.items()}
    grads = dict(cell.model.to_transformers(layout, grads).named_parameters())
    expected_grads = {n: p.grad for n, p in reference.named_parameters() if p.grad is not None}
    assert sum(grad.numel() for grad in expected_grads.values()) == cell.model.n_parameters(layout)
    max_grad = max(grad.abs().max().item() for grad in expected_grads.values())
    for name, grad in expected_grads.items():
        torch.testing.assert_close(grads[name], grad, atol=2e-5 * max_grad, rtol=1e-3, msg=name)


@pytest.mark.parametrize(("settings", "backbone"), CASES)
def test_training_matches_transformers_loop_on_same_batches(settings, backbone, monkeypatch):
    cell = Cell.from_config(settings | {"k": 3, "weight_decay": 0.01, "batch_size": 4})
    pack, batches = Pack([cell]), []
    pack.chunk_size = 1
    reference = cell.model.to_transformers(cell.task.layout, pack.copy_snapshot(0).weights)
    adam = torch.optim.Adam(reference.parameters(), lr=cell.training.lr, weight_decay=0.01)
    draw_prompts = type(cell.task).draw_prompts
    spy = lambda *arguments: batches.append(draw_prompts(*arguments)) or batches[-1]  # noqa: E731
    monkeypatch.setattr(type(cell.task), "draw_prompts", spy)
    for _ in range(15):
        pack.train_steps(1)
        predictions = cell.task.read(reference(batches[-1].tokens[0]))
        adam.zero_grad()
        torch.nn.functional.mse_loss(predictions, batches[-1].labels[0]).backward()
        adam.step()
    tokens = batches[0].tokens[0]
    model = TrainedModel(cell, pack.copy_snapshot(0).weights)
    torch.testing.assert_close(model(tokens), reference(tokens), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("positions", ["learned", "rotary"])
def test_attention_only_model_matches_its_saved_export(positions, tmp_path):
    cell = Cell.from_config(SMALL | {"mlp_ratio": 0, "positions": positions})
    layout, weights = cell.task.layout, draw_perturbed_weights(cell)
    assert not any("mlp" in name for name in weights)
    reference, tokens = cell.model.to_transformers(layout, weights), torch.randn(3, 14, 3)
    reference.backbone.save_pretrained(tmp_path)
    reference.backbone = AutoModel.from_pretrained(tmp_path)
    torch.testing.assert_close(TrainedModel(cell, weights)(tokens), reference(tokens))


def test_encoder_initializes_all_weights_with_same_std():
    cell = Cell.from_config({"task": "normal_means"})
    weights = cell.model.initial_weights(cell.task.layout, Keys.from_seeds(range(200)))
    for name, values in weights.items():
        if name.endswith("weight"):
            assert values.std().item() == pytest.approx(0.02, rel=0.05), name
        else:
            assert (values == name.endswith("gain")).all(), name


def test_gpt2_initialization_matches_transformers():
    cell = Cell.from_config({"task": "linear_regression", "size": "small"})
    model = cell.model.to_transformers(cell.task.layout, Pack([cell]).copy_snapshot(0).weights)
    torch.manual_seed(0)
    backbone = type(model.backbone)(model.backbone.config)
    expected = type(model)(backbone, cell.task.layout).state_dict()
    for name, values in model.state_dict().items():
        if name not in ("backbone.wte.weight", "read_out.bias"):
            expected_norm = expected[name].norm().item()
            assert values.norm().item() == pytest.approx(expected_norm, rel=0.15), name


@pytest.mark.parametrize(("size", "count"), [("tiny", 164_417), ("standard", 9_534_977)])
def test_gpt2_parameter_count_matches_paper_without_token_embeddings(size, count):
    cell = Cell.from_config({"task": "linear_regression", "size": size, "points": 101})
    assert cell.model.n_parameters(cell.task.layout) == count


@pytest.mark.parametrize("model", ["encoder", "gpt2"])
def test_dropout_matches_transformers_mean_and_std(model):
    settings = {"task": "normal_means", "model": model, "m": 16, "l": 1, "n": 8, "dropout": 0.2}
    cell = Cell.from_config(settings)
    layout, weights, draw_count = cell.task.layout, draw_perturbed_weights(cell), 4000
    tokens = torch.randn(1, 8, 1).expand(draw_count, -1, -1)
    packed = {name: values[None] for name, values in weights.items()}
    actual = cell.model.forward(packed, tokens[None], layout, Keys.from_seeds([0]))[0]
    expected = cell.model.to_transformers(layout, weights).train()(tokens).detach()
    torch.testing.assert_close(actual.std(0), expected.std(0), rtol=0.08, atol=0)
    standard_error = expected.std(0) * (2 / draw_count) ** 0.5
    assert ((actual.mean(0) - expected.mean(0)).abs() < 5 * standard_error).all()
