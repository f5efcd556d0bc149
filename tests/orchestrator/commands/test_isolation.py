"""The Python API neither depends on the caller's global state, nor changes it."""

import os
import sys
from contextlib import ExitStack

import pytest
import torch

import orchestrator
from orchestrator.commands.isolation import isolate_from_caller
from tests.support.tables import assert_same_run
from tests.support.torch_states import use_unusual_torch_state

CELLS = {"task": "linear_regression", "d": 3, "points": 4, "m": 8, "l": 1, "h": 2, "epochs": 12}
GRID = {
    "cells": CELLS | {"k": 2},
    "variants": [{}, {"lr": 1e30}],
    "evaluate": {"samples": 16, "baselines": ["memorization", "ridge"]},
}


def test_results_are_independent_of_torch_state(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.report.page.write_report", lambda _: "")
    expected_store = orchestrator.run(GRID, tmp_path / "expected", debug=True)
    expected_model = orchestrator.load_model(expected_store)
    tokens = expected_model.cell.problem.test_prompts("prior", range(64)).tokens
    with use_unusual_torch_state():
        store = orchestrator.run(GRID, tmp_path / "actual", debug=True)
        model = orchestrator.load_model(store)
        outputs = model(tokens)
    assert_same_run(store, expected_store)
    assert orchestrator.load(store, "cells").threads.tolist() == [1]
    torch.testing.assert_close(outputs, expected_model(tokens), rtol=0, atol=0)
    model.requires_grad_()(tokens).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_last_of_overlapping_calls_restores_state_after_error(monkeypatch):
    monkeypatch.setenv("CALLER_VARIABLE", "original")
    before = dict(os.environ), sys.excepthook, list(sys.path)
    with pytest.raises(ZeroDivisionError), ExitStack() as second_call:
        with isolate_from_caller():
            os.environ.update(CALLER_VARIABLE="changed", LIBRARY_VARIABLE="new")
            sys.excepthook = print
            sys.path.append("library")
            second_call.enter_context(isolate_from_caller())
        assert os.environ["LIBRARY_VARIABLE"] == "new"
        raise ZeroDivisionError
    assert (dict(os.environ), sys.excepthook, sys.path) == before
