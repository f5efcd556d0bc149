import json
import re

import pytest
import torch
from transformers import GPT2Config, GPT2Model

import orchestrator
from orchestrator.commands.export import export_model
from orchestrator.commands.import_garg import read_run_directory
from orchestrator.errors import UsageError
from tests.support.tables import read_metrics
from trainables.trained_model import TrainedModel

CONFIG = """\
model: !munch.Munch
  {family: gpt2, n_dims: 5, n_positions: 20, n_embd: 16, n_layer: 2, n_head: 2}
out_dir: ../models/linear_regression
training: !munch.Munch
  task: sparse_linear_regression
  task_kwargs: !munch.Munch {sparsity: 2}
  num_tasks: null
  num_training_examples: null
  batch_size: 64
  learning_rate: 0.0001
  train_steps: 500001
  curriculum:
    dims: {start: 3, end: 5, inc: 1, interval: 2000}
    points: {start: 7, end: 11, inc: 2, interval: 2000}
"""


class GargModel(torch.nn.Module):
    """Has the attribute names, and therefore the checkpoint keys, of Garg et al.'s model."""

    def __init__(self):
        super().__init__()
        config = GPT2Config(n_positions=40, n_embd=16, n_layer=2, n_head=2, initializer_range=0.3)
        self._read_in, self._read_out = torch.nn.Linear(5, 16), torch.nn.Linear(16, 1)
        self._backbone = GPT2Model(config)

    def forward(self, x, y):
        tokens = torch.zeros(len(x), 2 * x.shape[1], 5)
        tokens[:, ::2], tokens[:, 1::2, 0] = x, y
        hidden = self._backbone(inputs_embeds=self._read_in(tokens)).last_hidden_state
        return self._read_out(hidden)[:, ::2, 0]


@pytest.fixture
def garg_run(tmp_path):
    torch.manual_seed(0)
    directory, early, late = tmp_path / "garg_run", GargModel().eval(), GargModel().eval()
    directory.mkdir()
    (directory / "config.yaml").write_text(CONFIG)
    legacy_buffers = {"_backbone.h.0.attn.bias": torch.ones(1, 1, 40, 40)}
    torch.save(early.state_dict() | legacy_buffers, directory / "model_1000.pt")
    optimizer_state = torch.optim.Adam(late.parameters()).state_dict()
    state = {"model_state_dict": late.state_dict(), "optimizer_state_dict": optimizer_state}
    torch.save(state | {"train_step": 2500}, directory / "state.pt")
    return directory, {1000: early, 2500: late}


def test_import_preserves_predictions(garg_run):
    directory, models = garg_run
    grid, snapshots = read_run_directory(directory, [])
    assert [request.cell.epochs for request in grid.requests] == [1000, 2500]
    for cell in (request.cell for request in grid.requests):
        prompts = cell.problem.test_prompts("prior", range(8))
        actual = TrainedModel(cell, snapshots[cell.id].weights)(prompts.tokens)[..., 0]
        expected = models[cell.epochs](prompts.x, prompts.y)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.ray
@pytest.mark.slow
def test_import_evaluates_checkpoints_as_cells(garg_run, shell, tmp_path, write_grid):
    directory, models = garg_run
    shell("iclsweep", "import", directory, "--set", "evaluate={samples: 64, distributions: prior}")
    store = tmp_path / "results/garg_run"
    metrics = read_metrics(store).query("epochs == 2500")
    assert {"model", "lasso", "least_squares"} <= set(metrics.estimator)
    problem = orchestrator.load_model(store, epochs=2500).cell.problem
    prompts = problem.test_prompts("prior", range(64))
    risks = (models[2500](prompts.x, prompts.y) - prompts.y).square().mean(0) / 2
    actual = metrics.query("estimator == 'model'").risk.tolist()
    assert actual == pytest.approx(risks.tolist(), 1e-4)

    grid = write_grid(json.dumps({"cells": json.loads(metrics.config.iloc[0])}))
    command = "iclsweep", "plan", grid, "--results", store, "--json"
    assert json.loads(shell(*command).stdout)["steps_to_train"] == 0
    assert "cannot be trained" in shell(*command, "--set", "epochs=3000", status=2).stderr


def test_import_omits_distributions_and_baselines_that_need_pool(garg_run):
    directory, _ = garg_run
    (directory / "config.yaml").write_text(CONFIG.replace("num_tasks: null", "num_tasks: 100"))
    request = read_run_directory(directory, [])[0].requests[0]
    assert request.cell.training.k == 100
    assert list(request.eval_spec.lengths) == ["prior"]
    assert not {"memorization", "nearest_weight"} & set(request.eval_spec.baselines["prior"])


def test_import_executes_no_code_from_run_directory(garg_run, tmp_path):
    directory, marker = garg_run[0], tmp_path / "ran"
    tagged_entry = f"x: !!python/object/apply:os.mkdir ['{marker}']"
    (directory / "config.yaml").write_text(CONFIG + tagged_entry)
    assert read_run_directory(directory, [])[0].requests

    class MkdirOnUnpickle:
        def __reduce__(self):
            return type(marker).mkdir, (marker,)

    torch.save({"model_state_dict": MkdirOnUnpickle()}, directory / "state.pt")
    with pytest.raises(UsageError, match="non-tensor objects"):
        read_run_directory(directory, [])
    assert not marker.exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("n_embd: 16", "n_embd: 32", "does not match config.yaml"),
        ("n_layer: 2", "n_layer: 1", "more than 1 layers"),
        ("sparse_linear_regression", "quadratic_regression", "unknown task"),
        ("{sparsity: 2}", "{scale: 2}", "unknown argument"),
        ("n_dims: 5, ", "", "n_dims: is missing"),
        ("  num_tasks", "  data: sparse_gaussian\n  num_tasks", "training.data: .*sparse_gaussian"),
        ("  num_tasks", "  data_kwargs: {k: 3}\n  num_tasks", "training.data_kwargs: "),
        ("end: 5", "end: 4", "dims.end: 4 differs from model.n_dims = 5"),
    ],
)
def test_import_rejects_invalid_config(garg_run, old, new, message):
    (garg_run[0] / "config.yaml").write_text(CONFIG.replace(old, new))
    with pytest.raises(UsageError, match=message):
        read_run_directory(garg_run[0], [])


def load_readme_predictor(directory):
    (code,) = re.findall(r"```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)
    exec(code, namespace := {"directory": directory})
    return namespace["predict"]


@pytest.mark.parametrize(
    "cells",
    [
        "task: normal_means, n: 9",
        "task: linear_regression, d: 3",
        "task: linear_regression, d: 3, model: llama",
        "task: linear_regression, d: 3, model: gpt_neox",
    ],
)
def test_export_preserves_predictions_in_transformers(sweep, tmp_path, cells):
    sweep(f"cells: {{{cells}, m: 16, l: 2, h: 2, lr: 1e-2, epochs: 20}}", "evaluate.samples=8")
    model = orchestrator.load_model(tmp_path / "store")
    export_model(model, tmp_path / "exported")
    prompts = model.cell.problem.test_prompts("prior", range(8))
    actual = load_readme_predictor(tmp_path / "exported")(prompts.tokens)
    torch.testing.assert_close(actual, model(prompts.tokens), atol=1e-5, rtol=1e-4)

    task = model.cell.task
    risks = task.loss(task.read(actual), prompts.targets).mean(0) / task.normaliser("prior", None)
    metrics = read_metrics(tmp_path / "store")
    stored = metrics.query("estimator == 'model' and distribution == 'prior'")
    assert stored.risk.tolist() == pytest.approx(risks.tolist(), rel=1e-4)


def test_export_requires_unique_cell_and_empty_directory(sweep, shell, tmp_path):
    sweep()
    result = shell("iclsweep", "export", "store", "out", status=2)
    assert "choose one by cell_id, k" in result.stderr
    shell("iclsweep", "export", "store", "out", "--where", "k=4")
    assert json.loads((tmp_path / "out/iclsweep.json").read_text())["k"] == 4
    with pytest.raises(UsageError, match="not an empty directory"):
        export_model(orchestrator.load_model(tmp_path / "store", k=2), tmp_path / "out")
