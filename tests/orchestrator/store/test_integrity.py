"""Stores that were copied, cloned, linked or shared."""

import errno
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli import app
from orchestrator.cluster.nodes import StoreHandle
from orchestrator.commands.run import run_sweep
from orchestrator.errors import StoreError, UsageError
from orchestrator.grid.expansion import read_grid
from orchestrator.store.layout import locate_store, open_store
from tests.support.grids import SMALL_GRID
from tests.support.in_process_executor import InProcessExecutor

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture(scope="module")
def original_store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    (grid := directory / "grid.yaml").write_text(SMALL_GRID)
    run_sweep(read_grid(grid), locate_store(directory / "store"), InProcessExecutor())
    return directory / "store"


@pytest.fixture
def store(original_store, tmp_path):
    return shutil.copytree(original_store, tmp_path / "store")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_store_copied_over_another_is_reported_until_it_is_scored(store, sweep, tmp_path, caplog):
    sweep(SMALL_GRID, "k=[4, 8]", store="other")
    shutil.copytree(tmp_path / "other", store, dirs_exist_ok=True)
    for read_results in (
        lambda: orchestrator.load(store, k=4),
        lambda: orchestrator.load(store, "transitions"),
        lambda: orchestrator.load_model(store, k=4),
        lambda: orchestrator.analyze(store),
        lambda: CliRunner().invoke(app, ["status", str(store)]),
        lambda: CliRunner().invoke(app, ["analyze", str(store)]),
        lambda: sweep(SMALL_GRID, "k=[4, 8]"),
    ):
        caplog.clear()
        read_results()
        assert caplog.text.count("its tables lack the rows of 1 cell(s) in weights/") == 1
    caplog.clear()
    assert sweep().steps == 0
    assert set(orchestrator.load(store).k) == {2, 4, 8}
    assert "lack the rows" not in caplog.text


def test_load_reports_deleted_file_of_its_table(store, caplog):
    (store / "metrics/part-00000.parquet").unlink()
    assert orchestrator.load(store).empty
    assert "lack the rows of 2 cell(s)" in caplog.text


def test_weights_of_running_sweep_or_failed_cell_are_not_reported(
    sweep, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("orchestrator.execution.runner.ModelBatch", lambda *_: 1 / 0)
    sweep(SMALL_GRID, "k=1")
    monkeypatch.undo()
    sweep(SMALL_GRID, "epochs=1", on_yield=lambda *_: orchestrator.load(tmp_path / "store"))
    assert len(list(tmp_path.glob("store/weights/*"))) == 3
    assert "lack the rows" not in caplog.text


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("*/*", LFS_POINTER, r"begins with b'version https://git-lfs.*git lfs pull"),
        ("**/*.*", LFS_POINTER, "git lfs pull"),
        ("*/*.parquet", b"\0GITCRYPT\0", r"begins with b'\\x00GITCRYPT"),
        ("*/*", b"", "is empty"),
    ],
)
def test_unreadable_store_is_refused_unchanged(store, sweep, pattern, content, message):
    for path in store.glob(pattern):
        path.write_bytes(content)
    files = read_files(store)
    for use_store in (sweep, lambda: orchestrator.analyze(store), lambda: orchestrator.load(store)):
        with pytest.raises(UsageError, match=message):
            use_store()
    assert read_files(store) == files


@pytest.mark.parametrize("directory", ["metrics", "states"])
def test_lfs_pointer_among_readable_files_is_not_replaced(store, sweep, directory):
    for path in (store / directory).iterdir():
        path.write_bytes(LFS_POINTER)
    files = read_files(store / directory)
    with pytest.raises(StoreError, match="git lfs pull"):
        sweep(SMALL_GRID, "epochs=30")
    assert read_files(store / directory) == files
    assert not (store / "_damaged").exists()


def test_every_directory_can_be_on_another_file_system(store, sweep):
    if not os.access("/dev/shm", os.W_OK) or Path("/dev/shm").stat().st_dev == store.stat().st_dev:
        pytest.skip("/dev/shm is not another file system")
    (store / "_running").mkdir()
    directories = [path for path in store.iterdir() if path.is_dir()]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        for path in directories:
            path.symlink_to(shutil.move(path, other))
        (partial := store / f"metrics/.{'0' * 32}.partial").touch()
        assert sweep(SMALL_GRID, "epochs=30").steps == 20
        assert set(orchestrator.load(store).epochs) == {20, 30}
        assert all(path.is_symlink() for path in directories)
        assert not partial.exists()
    with pytest.raises(UsageError, match=f"is a link to {other}/.*, which does not exist"):
        orchestrator.load(store)


def test_table_can_be_a_bind_mount(store, monkeypatch):
    def replace_within_directory(source, target, replace=Path.replace):
        if source.parent != target.parent:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_within_directory)
    assert "epochs" in set(orchestrator.analyze(store, axis="epochs").axis)
    assert not list(store.rglob("*.partial"))


@pytest.fixture
def group_umask():
    original = os.umask(0o007)
    yield
    os.umask(original)


def test_store_report_and_export_follow_umask(group_umask, sweep, tmp_path, monkeypatch):
    sweep()
    store, report = tmp_path / "store", ("page", {"figure.png": b""})
    monkeypatch.setattr("orchestrator.report.rendering.render_report", lambda *_: report)
    for arguments in (["report", store], ["export", store, store / "export", "--where=k=2"]):
        assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in store.rglob("*")}
    assert {store / "report.html", store / "export/model.safetensors"} <= modes.keys()
    assert modes == {path: 0o770 if path.is_dir() else 0o660 for path in modes}


def test_worker_writes_with_umask_of_driver(group_umask, store):
    handle = StoreHandle(open_store(store))
    os.umask(0o077)
    handle.open().write("weights/new", b"")
    assert stat.S_IMODE((store / "weights/new").stat().st_mode) == 0o660
