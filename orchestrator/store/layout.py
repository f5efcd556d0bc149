"""Opens and creates a store, and defines the paths of its files."""

import json
from collections import defaultdict
from pathlib import Path

from orchestrator.environment import resolve_store_location
from orchestrator.errors import StoreError, UsageError
from orchestrator.store.filesystem import QUARANTINE, Store
from orchestrator.store.lease import TABLE_LEASE, acquire_lease
from orchestrator.store.location import validate_location
from orchestrator.store.repairs import describe_unreadable_file
from orchestrator.store.schema import FORMAT_VERSION, TABLES
from orchestrator.store.tables import is_readable_part, list_parts, overwrite_table

FORMAT_FILE = "format.json"
WEIGHTS, STATES, BASELINES, SWEEPS = "weights", "states", "baselines", "sweeps"
FINGERPRINTS = "fingerprints"
RUNNING = "_running"
"""The directory for pack specs and progress. It is removed when the sweep ends."""
_DIRECTORIES = (*TABLES, WEIGHTS, STATES, BASELINES, SWEEPS, FINGERPRINTS)
_ENTRIES = (*_DIRECTORIES, "figures", "report.html")
_TENSOR_SUFFIX = ".safetensors"


def read_format_version(store: Store) -> int:
    return int(json.loads(store.read(FORMAT_FILE))["iclsweep_format"])


def write_format_version(store: Store) -> None:
    store.write(FORMAT_FILE, json.dumps({"iclsweep_format": FORMAT_VERSION}).encode())


def _require_link_targets(store: Store) -> None:
    """Raise if a directory links to a missing one, which would be read as an empty directory."""
    for path in (Path(store.root, name) for name in _DIRECTORIES if store.is_local):
        if path.is_symlink() and not path.exists():
            raise UsageError(
                f"{path} is a link to {path.readlink()}, which does not exist. Mount or restore "
                "it, or remove the link."
            )


def _require_readable_tables(store: Store) -> None:
    """Raise if no table file is readable. The copy is then at fault, so nothing may be repaired."""
    names = []
    for table in reversed(TABLES):  # The last tables are the smallest.
        for name in list_parts(store, table).values():
            if is_readable_part(store, name):
                return
            names.append(name)
    if names:
        description = describe_unreadable_file(store.read_buffer(names[-1]))
        raise UsageError(
            f"none of the {len(names)} Parquet files of {store} is readable, so the store is left "
            f"unchanged. {names[-1]} {description}"
        )


def locate_store(location: str | Path) -> Store:
    """Return the store at `location`, which need not exist yet. Nothing is written."""
    store = Store.from_location(location)
    if store.is_local and Path(store.root).is_file():
        raise UsageError(f"{store} is a file, but a store must be a directory")
    entries = store.list_files("")  # Listed first: another process writes FORMAT_FILE first.
    if store.exists(FORMAT_FILE):
        try:
            version = read_format_version(store)
        except (ValueError, KeyError, TypeError, OverflowError):
            _require_readable_tables(store)
            raise UsageError(
                f"{store.get_path(FORMAT_FILE)} is corrupt. Restore it from a copy, or replace its "
                'content with {"iclsweep_format": 1}, which the next `run` upgrades.'
            ) from None
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{store} has format {version}, but this iclsweep reads up to {FORMAT_VERSION}. "
                "Upgrade iclsweep."
            )
        _require_link_targets(store)
        _require_readable_tables(store)
    elif conflicts := sorted({*_ENTRIES} & {*entries}):
        raise UsageError(
            f"{store} has no {FORMAT_FILE}, so it is not a store, and a store would overwrite its "
            f"{conflicts[0]}. Use another directory."
        )
    return store


def locate_results(results: str | None, grid_name: str) -> Store:
    """Return the store for the option `--results`."""
    if results is not None:
        validate_location(results)
    return locate_store(resolve_store_location(results, grid_name))


def open_store(location: str | Path) -> Store:
    store = locate_store(location)
    if not store.exists(FORMAT_FILE):
        raise UsageError(f"{store} is not a store: it has no {FORMAT_FILE}")
    return store


def create_store(store: Store) -> None:
    """Create the missing files. Empty tables make a new store readable by pandas."""
    try:
        if not store.exists(FORMAT_FILE):
            write_format_version(store)
        if store.is_local and not store.exists(".rayignore"):  # Excludes it from job uploads.
            ignored = (*_ENTRIES, "_inbox", RUNNING, QUARANTINE)
            store.write(".rayignore", "".join(f"/{name}\n" for name in ignored).encode())
        if all(map(store.list_files, TABLES)):
            return
        with acquire_lease(store, TABLE_LEASE) as leased:
            for table, schema in TABLES.items():
                if not store.list_files(table):
                    overwrite_table(leased, table, schema.empty_table())
    except StoreError as error:
        raise UsageError(str(error)) from None


def get_tensor_path(directory: str, key: str) -> str:
    return f"{directory}/{key}{_TENSOR_SUFFIX}"


def get_state_path(run_id: str, step: int) -> str:
    return get_tensor_path(STATES, f"{run_id}-{step}")


def split_cell_id(cell_id: str) -> tuple[str, int]:
    """Return the cell's run id and epochs."""
    run_id, _, epochs = cell_id.partition("-")
    return run_id, int(epochs)


def list_stored_keys(store: Store, directory: str) -> set[str]:
    names = store.list_files(directory)
    return {name.removesuffix(_TENSOR_SUFFIX) for name in names if name.endswith(_TENSOR_SUFFIX)}


def list_checkpoint_steps(store: Store) -> dict[str, list[int]]:
    """Return the sorted checkpoint steps of each run."""
    steps = defaultdict(list)
    for key in list_stored_keys(store, STATES):
        run_id, _, step = key.partition("-")
        if step.isdigit():
            steps[run_id].append(int(step))
    return {run_id: sorted(run_steps) for run_id, run_steps in steps.items()}
