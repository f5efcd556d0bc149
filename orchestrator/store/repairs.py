"""Tells the user how to replace each kind of file of a store."""

import pyarrow as pa

from orchestrator.store.analysis_schema import DERIVED_TABLES

_REPAIRS = {
    "baseline_risks": "`iclsweep baselines` writes each grid's rows again from stored predictions",
    "searches": "`iclsweep run` writes each grid's candidates again from stored scores",
    "losses": "`iclsweep run` restores each run's curve from its file in states/",
    "sweeps": "scores are unaffected, and the next `iclsweep run` writes a new record",
    "weights": "the cell's scores remain, and it is trained again only if it needs new ones",
    "states": "the run is trained from step 0 if it needs more steps",
    "baselines": "the predictions are computed again when they are needed",
    "fingerprints": "`iclsweep run` checks the plug-in against stored scores instead",
    "_inbox": "`iclsweep run` scores its cells again",
}
_LFS_PREFIX = b"version https://git-lfs.github.com/spec/"
_SHOWN_BYTE_COUNT = 48


def is_lfs_pointer(content: pa.Buffer) -> bool:
    return bytes(content[: len(_LFS_PREFIX)]) == _LFS_PREFIX


def describe_unreadable_file(content: pa.Buffer) -> str:
    """Return the end of a sentence about a file that has not been copied in its real form."""
    start = f"begins with {bytes(content[:_SHOWN_BYTE_COUNT])!r}" if len(content) else "is empty"
    if is_lfs_pointer(content):
        return f"{start}, so it is a Git LFS pointer. Install Git LFS, and run `git lfs pull`."
    return f"{start}. Restore it from a copy."


def describe_repair(name: str) -> str:
    directory = name.partition("/")[0]
    if directory in DERIVED_TABLES:
        return "`iclsweep analyze` writes it again"
    return _REPAIRS.get(directory, "`iclsweep run` scores each grid's cells again from weights/")
