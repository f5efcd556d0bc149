"""Whole-file reads and atomic writes under one root, on any file system that Arrow supports."""

import errno
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import pyarrow as pa
from pyarrow import fs

from orchestrator.errors import MissingFileError, StoreError, SweepError, UsageError
from orchestrator.store.location import validate_location
from orchestrator.store.repairs import describe_repair, describe_unreadable_file, is_lfs_pointer

QUARANTINE = "_damaged"
_PARTIAL_SUFFIX = ".partial"
_MAX_CONCURRENT_REQUESTS = 16

T = TypeVar("T")
R = TypeVar("R")

log = logging.getLogger(__name__)


def _replace_file(
    target: Path, content: bytes | pa.Buffer, is_durable: bool, partial_directory: Path
) -> None:
    partial = partial_directory / f".{uuid.uuid4().hex}{_PARTIAL_SUFFIX}"
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            if is_durable:
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@dataclass
class Store:
    filesystem: fs.FileSystem
    root: str
    retry_timeout: float = 0.0
    """The number of seconds for which a failing call is retried."""
    quarantines_corrupt_files: bool = False
    """Whether a corrupt file is moved to `_damaged/` and then treated as missing."""

    @classmethod
    def from_location(cls, location: str | Path) -> Self:
        validate_location(str(location))
        scheme, is_uri, rest = str(location).partition("://")
        if not is_uri:
            try:
                return cls(fs.LocalFileSystem(), str(Path(location).expanduser().resolve()))
            except ValueError as error:  # For example, the locale cannot encode it.
                raise UsageError(f"{str(location)!a} is not a valid path: {error}") from None
        uri = str(location)
        if scheme == "s3":  # Write small files in one request: a kill leaves no open upload.
            uri += f"{'&' if '?' in uri else '?'}allow_delayed_open=true"
        try:
            system, root = fs.FileSystem.from_uri(uri)
        except (pa.ArrowException, OSError) as error:
            # Arrow's message may repeat the URI, whose query may contain a signature.
            cause = str(error).replace(rest.partition("?")[2] or rest, "...")
            raise UsageError(f"cannot open this {scheme}:// store: {cause}") from None
        return cls(system, root.rstrip("/"))

    def __str__(self) -> str:
        return self.root if self.is_local else f"{self.filesystem.type_name}://{self.root}"

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def get_path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def exists(self, name: str) -> bool:
        info = self._call_with_retry(
            "read", lambda: self.filesystem.get_file_info(self.get_path(name))
        )
        return bool(info.type != fs.FileType.NotFound)

    def list_files(self, directory: str) -> list[str]:
        """Return the sorted file names, except those that start with `.` (partial) or `_`."""
        names = self._call_with_retry("read", lambda: self._list_names(self.get_path(directory)))
        return sorted(name for name in names if not name.startswith((".", "_")))

    def _list_names(self, path: str) -> list[str]:
        if not self.is_local:
            selector = fs.FileSelector(path, allow_not_found=True)
            return [info.base_name for info in self.filesystem.get_file_info(selector)]
        try:
            return [entry.name for entry in os.scandir(path)]  # Arrow would `stat` each file.
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str) -> bytes:
        return bytes(self.read_buffer(name))

    def read_buffer(self, name: str) -> pa.Buffer:
        """Return the content in Arrow-owned memory.

        The process aborts if Arrow's threads free Python-owned memory at exit.
        """

        def read_file() -> pa.Buffer:
            try:
                # Unlike a stream, a file has a known size, so S3 serves it in one request.
                with self.filesystem.open_input_file(self.get_path(name)) as file:
                    return file.read_buffer()
            except FileNotFoundError:
                raise MissingFileError(f"{self}/{name} is missing") from None

        return self._call_with_retry("read", read_file)

    def parse(self, name: str, parser: Callable[[pa.Buffer], T]) -> T:
        """Return `parser` applied to the file's content. A parse error means a corrupt file."""
        content = self.read_buffer(name)
        while True:
            try:
                return parser(content)
            except MemoryError:
                raise
            except (ValueError, OSError, pa.ArrowException) as error:
                # An object replaced during a read can be truncated to its previous size.
                previous, content = content, self.read_buffer(name)
                if content.equals(previous):
                    raise self._handle_corrupt_file(name, content, error) from None

    def _handle_corrupt_file(self, name: str, content: pa.Buffer, cause: Exception) -> SweepError:
        if is_lfs_pointer(content):  # The file is intact elsewhere, so nothing may replace it.
            return StoreError(f"{self}/{name} {describe_unreadable_file(content)}")
        message = f"{self}/{name} is corrupt ({' '.join(str(cause).split())[:200]})"
        repair = describe_repair(name)
        if not self.quarantines_corrupt_files:
            return SweepError(f"{message}. Restore it from a copy, or delete it: {repair}.")
        self.write(f"{QUARANTINE}/{name.replace('/', '-')}", content)
        self.remove(name)
        log.warning("%s. Moved it to %s/: %s.", message, QUARANTINE, repair)
        return MissingFileError(f"{self}/{name} was corrupt and is quarantined")

    def write(self, name: str, content: bytes | pa.Buffer, is_durable: bool = True) -> None:
        """Write atomically: readers see the old content or the new, never a partial file.

        Without `is_durable` it does not wait for the disk, so a power failure may corrupt the file.
        """
        if self.is_local:
            self._run_mutation(lambda: self._write_local(name, content, is_durable))
        else:
            self._run_mutation(lambda: self._write_remote(name, content))

    def create_file(self, name: str, content: bytes) -> None:
        """Write `name` unless it exists. The test is atomic only on a local file system."""

        def create_local() -> None:
            Path(self.root).mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError), Path(self.root, name).open("xb") as file:
                file.write(content)

        if self.is_local:
            self._run_mutation(create_local)
        elif not self.exists(name):
            self.write(name, content)

    def _write_local(self, name: str, content: bytes | pa.Buffer, is_durable: bool) -> None:
        target = Path(self.get_path(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        root = Path(self.root)
        # Some readers of a table open every file in its directory, including hidden ones.
        if target.suffix == ".parquet" and root.stat().st_dev == target.parent.stat().st_dev:
            try:
                return _replace_file(target, content, is_durable, root)
            except OSError as error:
                if error.errno != errno.EXDEV:  # A bind mount has the same `st_dev`.
                    raise
        return _replace_file(target, content, is_durable, target.parent)

    def _write_remote(self, name: str, content: bytes | pa.Buffer) -> None:
        def put_object() -> None:
            with self.filesystem.open_output_stream(
                self.get_path(name), compression=None
            ) as stream:
                stream.write(content)

        # Closing publishes even an incomplete object, so use a thread that Ctrl-C cannot interrupt.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(put_object).result()

    def remove(self, name: str) -> None:
        self._delete_path(self.filesystem.delete_file, name)

    def remove_directory(self, name: str) -> None:
        """Remove a directory. A symbolic link remains, and only its target is emptied."""
        is_link = self.is_local and Path(self.root, name).is_symlink()
        filesystem = self.filesystem
        self._delete_path(
            filesystem.delete_dir_contents if is_link else filesystem.delete_dir, name
        )

    def _delete_path(self, delete: Callable[[str], None], name: str) -> None:
        def delete_if_exists() -> None:
            with suppress(FileNotFoundError):
                delete(self.get_path(name))

        self._run_mutation(delete_if_exists)

    def remove_partial_files(self) -> None:
        """Remove the temporary files of killed writers. A live writer retries its write."""
        if self.is_local:
            root, pattern = Path(self.root), f".{'[0-9a-f]' * 32}{_PARTIAL_SUFFIX}"
            for path in [*root.glob(pattern), *root.glob(f"*/{pattern}")]:
                self.remove(str(path.relative_to(root)))

    def map_concurrently(self, action: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply `action` to each item, on threads if remote, and return the results in order."""
        if self.is_local:
            return list(map(action, items))
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
            return list(executor.map(action, items))

    def cancel_retries(self) -> None:
        """Make failing calls raise immediately, on every thread, so that a sweep can exit."""
        self.retry_timeout = 0.0

    def verify_lease(self) -> None:
        """Raise `StoreError` if this instance may no longer modify the store."""

    def _run_mutation(self, action: Callable[[], None]) -> None:
        def verify_and_run() -> None:
            self.verify_lease()
            action()

        self._call_with_retry("write to", verify_and_run)

    def _call_with_retry(self, operation: str, action: Callable[[], T]) -> T:
        started_at, failure_count = time.monotonic(), 0
        while True:
            try:
                return action()
            except SweepError:
                raise
            except OSError as error:
                message = f"cannot {operation} {self}: {error.strerror or error}"
                failure_count += 1
                if failure_count > 1 and time.monotonic() - started_at >= self.retry_timeout:
                    raise StoreError(message) from None
                if failure_count == 2:
                    log.warning("%s. Retrying for up to %d s.", message, self.retry_timeout)
                time.sleep(min(0.1 * failure_count, 2.0))
