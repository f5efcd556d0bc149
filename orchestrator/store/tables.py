"""Parquet tables that stay readable during writes.

A key's rows never move between files, and each file is replaced atomically. So a reader that opens
the files one by one sees each key once, regardless of concurrent writes.
"""

import operator
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.errors import MissingFileError, StoreError
from orchestrator.store.analysis_schema import DERIVED_TABLES
from orchestrator.store.filesystem import Store
from orchestrator.store.filters import Filters, build_condition
from orchestrator.store.lease import TABLE_LEASE, acquire_lease
from orchestrator.store.merging import has_key, merge_rows
from orchestrator.store.schema import ADDED_COLUMNS, PLANNED, TABLES

ROWS_PER_FILE = 50_000


def get_part_path(table: str, number: int) -> str:
    return f"{table}/part-{number:05d}.parquet"


def list_parts(store: Store, table: str) -> dict[int, str]:
    names = (name for name in store.list_files(table) if re.fullmatch(r"part-\d+\.parquet", name))
    return {int(name[5:-8]): f"{table}/{name}" for name in names}


def read_part(store: Store, name: str, columns: Sequence[str] | None = None) -> pa.Table:
    def parse_parquet(content: pa.Buffer) -> pa.Table:
        parquet = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        rows = parquet.read(columns, use_threads=False)
        _validate_footer(parquet, rows, name.partition("/")[0])
        return rows

    return store.parse(name, parse_parquet)


def is_readable_part(store: Store, name: str) -> bool:
    """Return whether the file has a Parquet footer."""
    try:
        pq.read_metadata(pa.BufferReader(store.read_buffer(name)))
    except StoreError:
        raise
    except (OSError, pa.ArrowException):
        return False
    return True


def _validate_footer(parquet: pq.ParquetFile, rows: pa.Table, table: str) -> None:
    """Raise `ValueError` if the footer, which has no checksum, contradicts the schema or itself."""
    expected, actual = TABLES.get(table, PLANNED), parquet.schema_arrow
    absent = set(expected.names) - set(actual.names) - ADDED_COLUMNS.get(table, set())
    if (absent and table not in DERIVED_TABLES) or not all(field in expected for field in actual):
        raise ValueError("it does not have the table's columns")
    if rows.num_columns and len(rows) != parquet.metadata.num_rows:
        raise ValueError(f"it has {len(rows)} of {parquet.metadata.num_rows} rows")
    rows.validate()


def add_missing_columns(rows: pa.Table, table: str) -> pa.Table:
    """Return rows of an earlier format with nulls in the columns that were added since."""
    names = set(rows.column_names)
    for index, name in enumerate(TABLES[table].names):
        if name not in names:
            field = TABLES[table].field(index)
            rows = rows.add_column(index, field, pa.nulls(len(rows), field.type))
    return rows


def read_parts(
    store: Store, table: str, columns: Sequence[str] | None = None
) -> Iterator[tuple[int, pa.Table]]:
    for number, name in list_parts(store, table).items():
        with suppress(MissingFileError):  # It was just quarantined.
            rows = read_part(store, name, columns)
            yield number, add_missing_columns(rows, table) if columns is None else rows


def read_table(
    store: Store, table: str, columns: Sequence[str] | None = None, filters: Filters | None = None
) -> pa.Table:
    """Return the rows that pass `filters`. Each file is filtered before the next is read."""
    columns_to_read = columns and list(dict.fromkeys([*columns, *(filters or ())]))
    parts = (rows for _, rows in read_parts(store, table, columns_to_read))
    if filters:
        condition = build_condition(TABLES[table], filters)
        parts = (rows.filter(condition) for rows in parts)
    rows = pa.concat_tables(list(parts) or [pa.Table.from_batches([], TABLES[table])])
    return rows if columns is None else rows.select(columns)


def read_keys(store: Store, table: str) -> set[str]:
    return set(read_table(store, table, TABLES[table].names[:1]).column(0).unique().to_pylist())


def write_part(store: Store, name: str, rows: pa.Table) -> None:
    buffer = pa.BufferOutputStream()
    pq.write_table(rows, buffer, compression="zstd", write_page_checksum=True)
    store.write(name, buffer.getvalue())


def overwrite_table(store: Store, table: str, rows: pa.Table) -> None:
    """Replace a single-file table with `rows`."""
    write_part(store, get_part_path(table, 0), rows)


def upsert_rows(
    store: Store, table: str, rows: Sequence[Mapping[str, Any]], key: Sequence[str]
) -> None:
    """Add `rows` to a single-file table, replacing stored rows with the same `key` columns."""
    get_key = operator.itemgetter(*key)
    new_keys = set(map(get_key, rows))
    with acquire_lease(store, TABLE_LEASE) as leased:
        stored = read_table(leased, table).to_pylist()
        merged = [*(row for row in stored if get_key(row) not in new_keys), *rows]
        overwrite_table(leased, table, pa.Table.from_pylist(merged, schema=TABLES[table]))


class TableWriter:
    """Updates a table by key. Only the driver that holds the lease may use it."""

    def __init__(self, store: Store, table: str) -> None:
        self.store, self.table = store, table
        self.part_by_key: dict[str, int] = {}
        self.row_counts = Counter({0: 0})
        for number, keys in read_parts(store, table, TABLES[table].names[:1]):
            self.part_by_key |= dict.fromkeys(keys.column(0).unique().to_pylist(), number)
            self.row_counts[number] = len(keys)

    def replace(self, rows: pa.Table, deleted_keys: Collection[str] = ()) -> None:
        """Merge `rows` into the stored rows, and drop `deleted_keys`. Idempotent."""
        counts = Counter(rows.column(0).to_pylist())
        last_part = max(self.row_counts)
        keys_by_part: dict[int, list[str]] = defaultdict(list)
        for key, count in counts.items():
            if key not in self.part_by_key:
                last_part += self.row_counts[last_part] >= ROWS_PER_FILE
                self.part_by_key[key] = last_part
                self.row_counts[last_part] += count
        for key in {*counts, *deleted_keys}:
            if key in self.part_by_key:
                keys_by_part[self.part_by_key[key]].append(key)
        for number, keys in keys_by_part.items():
            name, merged = get_part_path(self.table, number), rows.filter(has_key(rows, keys))
            with suppress(MissingFileError):
                old = read_part(self.store, name)
                old = old.filter(pc.invert(has_key(old, deleted_keys)))
                merged = merge_rows(self.table, old, merged)
            write_part(self.store, name, merged)
            self.row_counts[number] = len(merged)
