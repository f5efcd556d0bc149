"""Runs one pack: resume, train, checkpoint, evaluate each snapshot, and stage the rows. No Ray.

On a GPU the host stays ahead of the device: it reads a divergence check one window late, and a
thread writes the checkpoints and the rows.
"""

import itertools
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from orchestrator.errors import MissingFileError, StoreError
from orchestrator.evaluation import rows
from orchestrator.evaluation.baselines import build_test_sets
from orchestrator.evaluation.measurements import RowGroup, measure_snapshot
from orchestrator.execution.failures import classify_error
from orchestrator.execution.messages import (
    TrialOutcome,
    TrialProgress,
    is_pause_requested,
    read_pack_spec,
)
from orchestrator.execution.writer import StoreWriter
from orchestrator.grid.expansion import CellRequest
from orchestrator.store.filesystem import Store
from orchestrator.store.layout import get_state_path
from orchestrator.store.staging import write_staged_rows
from orchestrator.store.tensors import load_snapshot, load_tensors, save_snapshot, save_tensors
from trainables.checks.fingerprint_cache import FingerprintCache
from trainables.evaluation import ModelBatch, get_cells_per_batch
from trainables.ops.transfer import HostCopy
from trainables.training.early_stopping import EarlyStopper, compute_validation_risks
from trainables.training.pack import GPU_CHUNK_SIZE, Pack, PackStatus
from trainables.training.state import LOSS_WINDOW, Snapshot, TrainState

CHECKPOINT_SECONDS = 30.0
ASYNCHRONOUS_DEVICES = ("cuda",)
_WARM_UP_STEPS = 2 * GPU_CHUNK_SIZE
"""The first chunk tunes the kernels, and the second is captured."""


@dataclass
class _Run:
    requests: deque[CellRequest]
    """The requests whose epochs training has not reached."""
    run_id: str
    saved_step: int
    stopper: EarlyStopper | None = None

    def get_next_snapshot_step(self, step: int) -> int:
        epochs = self.requests[0].cell.epochs
        return epochs if self.stopper is None else min(epochs, self.stopper.get_next_check(step))

    def has_stopped(self, step: int) -> bool:
        return self.stopper is not None and self.stopper.has_stopped(step)


class PackRunner:
    def __init__(
        self,
        store: Store,
        number: int,
        sweep: int,
        device: torch.device | str,
        raises_errors: bool = False,
        is_warm_up: bool = False,
        is_shared: bool = False,
        fingerprints: FingerprintCache | None = None,
    ) -> None:
        """`raises_errors` lets an exception reach a debugger, instead of failing the cells.

        A warm-up pauses once its kernels are compiled and its step is captured. `is_shared` says
        that other packs run in this process. `fingerprints` are those of its earlier packs.
        """
        self.raises_errors, self.is_warm_up, self.is_shared = raises_errors, is_warm_up, is_shared
        self.store, self.number, self.sweep = store, number, sweep
        self.device, self.fingerprints = torch.device(device), fingerprints or FingerprintCache()
        self.is_asynchronous = self.device.type in ASYNCHRONOUS_DEVICES
        self.writer = StoreWriter(self.is_asynchronous)
        self.runs: list[_Run] = []
        self.unstaged_requests: dict[str, CellRequest] = {}
        """By cell id. The writer removes a request once its rows are in the store."""
        self.start_step: int | None = None
        self.step = self.total_work = 0
        self.started_at: float | None = None
        self.progress, self.is_pausing = TrialProgress(), False

    def poll_pause_request(self) -> None:
        """If the driver has requested it, end the trial at a checkpoint after the next step."""
        with suppress(StoreError):  # The next write reports it.
            self.is_pausing |= is_pause_requested(replace(self.store, retry_timeout=0), self.number)

    def _count_remaining_work(self) -> int:
        steps = sum(run.requests[-1].cell.epochs - self.step for run in self.runs if run.requests)
        return (0 if self.start_step is None else steps) + len(self.unstaged_requests)

    def get_progress(self) -> TrialProgress:
        return replace(
            self.progress,
            fraction=1 - self._count_remaining_work() / self.total_work if self.total_work else 0.0,
            seconds=time.monotonic() - self.started_at if self.started_at else 0.0,
        )

    def run_pack(self) -> Iterator[None]:
        """Run the pack, yielding often for progress reports. The final progress has the outcome."""
        try:
            yield from self._run_or_record_failure()
        except StoreError as error:
            self._set_outcome("store error", str(error))
        except MissingFileError as error:
            self._set_outcome("interrupted", str(error))

    def _run_or_record_failure(self) -> Iterator[None]:
        self._read_pack_spec()
        try:
            with closing(self.writer):
                for _ in self._evaluate_stored() if self.start_step is None else self._train():
                    self.started_at = self.started_at or time.monotonic()
                    yield
                yield from self.writer.drain()
            self._set_outcome("paused" if self.is_pausing and self.unstaged_requests else "done")
        except (StoreError, MissingFileError):
            raise
        except Exception as error:
            if self.raises_errors:
                raise
            outcome = classify_error(error, self.is_shared)
            cause, requests = traceback.format_exc(), self.unstaged_requests.values()
            if outcome == "failed":
                parts = [rows.build_failed_rows(r.cell, self.sweep, cause) for r in requests]
                write_staged_rows(self.store, parts)
            self._set_outcome(outcome, cause)

    def _set_outcome(self, outcome: TrialOutcome, cause: str = "") -> None:
        self.progress.outcome, self.progress.cause = outcome, cause

    def _read_pack_spec(self) -> None:
        segments = read_pack_spec(self.store, self.number, self.fingerprints)
        self.start_step = segments[0].start_step
        self.step = self.start_step or 0
        self.runs = [
            _Run(deque(s.requests), s.requests[0].cell.run_id, self.step) for s in segments
        ]
        self.unstaged_requests = {r.cell.id: r for run in self.runs for r in run.requests}
        self.total_work = self._count_remaining_work()

    def _evaluate_stored(self) -> Iterator[None]:
        requests = [request for run in self.runs for request in run.requests]
        return self._evaluate((r, load_snapshot(self.store, r.cell.id)) for r in requests)

    def _load_pack(self) -> Pack:
        states = []
        for run in self.runs:
            path = get_state_path(run.run_id, self.step)
            state_dict = load_tensors(self.store, path) if self.step else {}
            if state_dict:
                states.append(TrainState.from_state_dict(state_dict))
            if run.requests[0].cell.training.early_stopping:
                run.stopper = EarlyStopper(run.requests[0].cell, state_dict)
        return Pack([run.requests[0].cell for run in self.runs], self.device, states or None)

    def _train(self) -> Iterator[None]:
        pack, saved_at, is_save_due = self._load_pack(), time.monotonic(), False
        statuses: deque[PackStatus] = deque()
        snapshot_step = pack.step
        while True:
            statuses.append(pack.request_status())
            is_sync_point = is_save_due or pack.step == snapshot_step or not self.is_asynchronous
            while len(statuses) > (0 if is_sync_point else 1):
                is_sync_point |= self._handle_status(pack, statuses.popleft())
            if is_sync_point:
                yield from self._checkpoint_and_evaluate(pack, is_save_due)
                if is_save_due:
                    if self.is_pausing:
                        return
                    saved_at, is_save_due = time.monotonic(), False
                active_rows = [row for row, run in enumerate(self.runs) if run.requests]
                if not active_rows:
                    return
                if len(active_rows) < len(self.runs):
                    pack.retain_runs(active_rows)
                    self.runs = [self.runs[row] for row in active_rows]
                snapshot_step = min(run.get_next_snapshot_step(pack.step) for run in self.runs)

            end_step = min((pack.step // LOSS_WINDOW + 1) * LOSS_WINDOW, snapshot_step)
            while pack.step < end_step and not is_save_due:
                self._train_chunk(pack, end_step - pack.step)
                self.step, is_writing = pack.step, self.writer.count_pending_jobs()
                is_late = time.monotonic() - saved_at > CHECKPOINT_SECONDS
                is_save_due = (is_late or self.is_pausing) and not is_writing
                yield

    def _train_chunk(self, pack: Pack, max_steps: int) -> None:
        start = time.thread_time()
        self.progress.steps += pack.train_chunk(max_steps) * len(self.runs)
        if self.is_warm_up and self.progress.steps >= _WARM_UP_STEPS * len(self.runs):
            self.is_pausing = True
            self.progress.is_eager = pack.captured_chunk.is_eager_fallback
        if self.started_at:
            self.progress.training_seconds += time.thread_time() - start

    def _handle_status(self, pack: Pack, status: PackStatus) -> bool:
        """Record the loss and the runs that have diverged. Return whether any has."""
        diverged = status.read_diverged()
        for row, run in itertools.compress(enumerate(self.runs), diverged):
            if run.requests:
                requests, loss_sums = list(run.requests), pack.loss_sums[row].to("cpu", copy=True)
                cells = (request.cell for request in requests)
                parts = [rows.build_diverged_rows(cell, self.sweep, status.step) for cell in cells]
                parts.append(rows.build_loss_rows(run.run_id, loss_sums, status.step))
                self.writer.submit(partial(self._stage_rows, requests, parts))
                run.requests.clear()
        active_rows = [row for row, run in enumerate(self.runs) if run.requests]
        if status.step and active_rows:
            self.progress.loss = float(status.read_mean_losses()[active_rows].mean())
        return any(diverged)

    def _take_snapshots(self, pack: Pack) -> dict[int, Snapshot]:
        """Return, by row, the snapshot (or the best one, with early stopping) of each due run."""
        snapshots = {
            row: pack.copy_snapshot(row)
            for row, run in enumerate(self.runs)
            if run.requests and run.get_next_snapshot_step(pack.step - 1) == pack.step
        }
        stoppers = {row: stopper for row in snapshots if (stopper := self.runs[row].stopper)}
        risks = compute_validation_risks(
            list(stoppers.values()), [snapshots[row] for row in stoppers], self.device
        )
        for (row, stopper), risk in zip(stoppers.items(), risks, strict=True):
            snapshots[row] = stopper.update_best(snapshots[row], risk)
        return snapshots

    def _checkpoint_and_evaluate(self, pack: Pack, is_save_due: bool) -> Iterator[None]:
        step, snapshots = pack.step, self._take_snapshots(pack)
        saved_rows = [
            row
            for row, run in enumerate(self.runs)
            if run.requests
            and (is_save_due or run.has_stopped(step) or run.requests[-1].cell.epochs == step)
        ]
        # States are saved first: they can restore the weights, but not the reverse.
        if saved_rows:
            runs = [self.runs[row] for row in saved_rows]
            extras = [run.stopper.to_state_dict() if run.stopper else {} for run in runs]
            states = list(zip(runs, pack.copy_states(saved_rows), extras, strict=True))
            self.writer.submit(partial(self._save_states, states))
        yield from self._evaluate(self._save_due_snapshots(snapshots, step))

    def _save_due_snapshots(
        self, snapshots: dict[int, Snapshot], step: int
    ) -> Iterator[tuple[CellRequest, Snapshot]]:
        for row, snapshot in snapshots.items():
            run = self.runs[row]
            while run.requests and (run.has_stopped(step) or run.requests[0].cell.epochs == step):
                request = run.requests.popleft()
                if request.eval_spec.keeps_all_weights or not run.requests:
                    cell_id = request.cell.id
                    self.writer.submit(partial(save_snapshot, self.store, cell_id, snapshot))
                yield request, snapshot

    def _save_states(self, states: Sequence[tuple[_Run, TrainState, dict[str, Tensor]]]) -> None:
        write_staged_rows(
            self.store,
            [rows.build_loss_rows(run.run_id, s.loss_sums, s.step) for run, s, _ in states],
        )
        self.store.map_concurrently(lambda entry: self._save_state(*entry), states)

    def _save_state(self, run: _Run, state: TrainState, extra: dict[str, Tensor]) -> None:
        if state.step != run.saved_step:
            name = get_state_path(run.run_id, state.step)
            save_tensors(self.store, name, state.to_state_dict() | extra)
            if run.saved_step:
                self.store.remove(get_state_path(run.run_id, run.saved_step))
            run.saved_step = state.step

    def _evaluate(self, cells: Iterable[tuple[CellRequest, Snapshot]]) -> Iterator[None]:
        """Predict in batches on the device. The writer turns the predictions into rows."""
        for eval_spec, group in itertools.groupby(cells, lambda pair: pair[0].eval_spec):
            first = next(group)
            batch_size = get_cells_per_batch(first[0].cell, eval_spec.samples, self.device)
            for batch in itertools.batched(itertools.chain([first], group), batch_size):
                requests, snapshots = zip(*batch, strict=True)
                weights = [snapshot.weights for snapshot in snapshots]
                models = ModelBatch([request.cell for request in requests], weights, self.device)
                tests = ([test for test, _ in build_test_sets(request)] for request in requests)
                outputs = list(map(models.predict, zip(*tests, strict=True)))
                parts: list[rows.Rows] = []
                for index, (request, snapshot) in enumerate(batch):
                    measurements = measure_snapshot(request, snapshot.weights, self.device)
                    results = request, snapshot, outputs, index, measurements
                    self.writer.submit(partial(self._append_rows, parts, *results))
                    if request is requests[-1]:
                        self.writer.submit(partial(self._stage_rows, requests, parts))
                    yield
                # Queued jobs hold weights in memory, so allow about two snapshots per run.
                yield from self.writer.drain(max_pending=4 * len(self.runs) + 2)

    def _append_rows(
        self,
        parts: list[rows.Rows],
        request: CellRequest,
        snapshot: Snapshot,
        outputs: Sequence[HostCopy],
        index: int,
        measurements: Sequence[RowGroup],
    ) -> None:
        cell_outputs = [[values[index] for values in output.wait()] for output in outputs]
        cell_rows = rows.evaluate_cell(
            request, snapshot, cell_outputs, measurements, self.device, self.store, self.sweep
        )
        parts.append(cell_rows)
        self.progress.add_cell(cell_rows["metrics"])

    def _stage_rows(self, requests: Iterable[CellRequest], parts: Iterable[rows.Rows]) -> None:
        write_staged_rows(self.store, parts)
        for request in requests:
            del self.unstaged_requests[request.cell.id]
