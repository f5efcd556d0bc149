import logging

from orchestrator.execution import stage_runner
from tests.support.grids import SMALL_GRID
from tests.support.processes import wait_until


def test_transition_is_logged_once_while_other_cells_still_train(sweep, monkeypatch, caplog):
    monkeypatch.setattr(stage_runner, "_COMPACTION_SECONDS", 0.05)
    monkeypatch.setattr(stage_runner, "_COMPACTION_CPU_FRACTION", 1.0)
    caplog.set_level(logging.INFO, "orchestrator")

    def list_lines():
        return [line for line in caplog.messages if line.startswith("Transition at m=4,")]

    def wait_in_second_trial(_, scheduler):
        if len(scheduler.started) == 2:
            wait_until(list_lines)

    sweep(SMALL_GRID, "m=[4, 32]", on_yield=wait_in_second_trial)
    assert len(list_lines()) == 1
