"""Numba's cache of the CPU kernels."""

import os

import pytest

from trainables.ops.cpu import disk_cache, jit


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_find_override", lambda: str(tmp_path))
    monkeypatch.setattr(disk_cache, "_get_directory", disk_cache._get_directory.__wrapped__)


def count_kernel_cache_hits():
    kernel = jit.kernel(build_function())
    kernel(0)
    return kernel.stats.cache_hits.total()


def count_routine_cache_hits():
    return jit.Routine(build_function()).compiled.cache_hits


def build_function():
    """Numba chooses the directory from the file name, which must be one of the kernels'."""
    namespace = {"__name__": jit.__name__}
    exec(compile("def do_nothing(x: int): pass", jit.__file__, "exec"), namespace)
    return namespace["do_nothing"]


@pytest.mark.parametrize("count_cache_hits", [count_kernel_cache_hits, count_routine_cache_hits])
def test_truncated_file_is_compiled_and_cached_again(tmp_path, caplog, count_cache_hits):
    assert (count_cache_hits(), count_cache_hits(), caplog.text) == (0, 1, "")
    for suffix, size in (("nbi", 0), ("nbi", 40), ("nbc", 200)):
        (path,) = tmp_path.glob(f"*/*.{suffix}")
        os.truncate(path, size)
        assert (count_cache_hits(), count_cache_hits()) == (0, 1)
        assert f"{path} is unreadable" in caplog.messages[-1]
