"""Runs a trial's writes to the store in order, on a thread if training can continue meanwhile."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

_POLL_SECONDS = 0.5


class StoreWriter:
    """After a job raises, no later job runs, and the caller gets the error."""

    def __init__(self, is_background: bool) -> None:
        self._thread = ThreadPoolExecutor(1, "store-writer") if is_background else None
        self._jobs: deque[Future[None]] = deque()
        self._has_failed = False

    def submit(self, job: Callable[[], None]) -> None:
        if self._thread is None:
            job()
        else:
            self._jobs.append(self._thread.submit(self._run_job, job))

    def _run_job(self, job: Callable[[], None]) -> None:
        if not self._has_failed:
            self._has_failed = True
            job()
            self._has_failed = False

    def count_pending_jobs(self) -> int:
        """Return the number of unfinished jobs, or raise the error of a finished one."""
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()
        return len(self._jobs)

    def drain(self, max_pending: int = 0) -> Iterator[None]:
        """Wait until at most `max_pending` jobs are left. It yields for progress reports."""
        while self.count_pending_jobs() > max_pending:
            wait([self._jobs[0]], _POLL_SECONDS)
            yield

    def close(self) -> None:
        """Finish the submitted jobs, and end the thread."""
        if self._thread is not None:
            self._thread.shutdown()
