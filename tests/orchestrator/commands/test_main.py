"""How the `iclsweep` executable handles signals and unexpected errors."""

import gc
import signal
import sys

import pytest

from orchestrator import cli
from orchestrator.store.lease import LEASE
from tests.support.environments import ROOT
from trainables.training.pack import Pack

STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGHUP


@pytest.fixture
def run_main(write_grid, tmp_path, monkeypatch):
    """Return a function that runs `iclsweep run --debug`, and calls `action` before each chunk."""

    def run_with_action(action, train_chunk=Pack.train_chunk):
        monkeypatch.setattr(Pack, "train_chunk", lambda *args: action() or train_chunk(*args))
        cli.main()

    arguments = ["iclsweep", "run", write_grid(), f"--results={tmp_path}/store", "--debug"]
    monkeypatch.setattr(sys, "argv", arguments)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr("orchestrator.report.page.write_report", lambda _: "")
    for name in ("set_threshold", "freeze"):
        monkeypatch.setattr(gc, name, lambda *_: None)
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in STOP_SIGNALS}
    yield run_with_action
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_signal_stops_sweep_and_releases_lease(run_main, tmp_path, capsys, number):
    with pytest.raises(SystemExit, match="1"):
        run_main(lambda: signal.raise_signal(number))
    assert "unfinished: 0 done, 2 pending" in capsys.readouterr().err
    assert not (tmp_path / "store" / LEASE).exists()


def test_sweep_under_nohup_ignores_sighup(run_main, capsys):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with pytest.raises(SystemExit, match="0"):
        run_main(lambda: signal.raise_signal(signal.SIGHUP))
    assert "Cells: 2 done" in capsys.readouterr().out


@pytest.mark.parametrize("error", [EOFError(), BrokenPipeError(32, "pipe"), FileNotFoundError()])
def test_unexpected_error_keeps_its_traceback(run_main, error):
    def raise_error():
        raise error

    with pytest.raises((RuntimeError, OSError)) as raised:
        run_main(raise_error)
    assert error in (raised.value, raised.value.__cause__)


def test_closed_standard_output_is_not_an_error(shell):
    process = shell.start(
        "iclsweep", "status", ROOT / "tests/stores/format-1", PYTHONUNBUFFERED="1"
    )
    process.stdout.close()
    with process:
        assert (process.stderr.read(), process.wait()) == ("", 1)
