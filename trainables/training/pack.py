"""Runs of one shape, trained as one batched model. This is the only training step there is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trainables import ops
from trainables.cell import Cell
from trainables.keys import Keys
from trainables.ops.backend import TRITON, select_training_backend
from trainables.ops.graphs import capture_cuda_graph
from trainables.ops.heap import retain_freed_memory
from trainables.ops.parameters import ALIGNMENT, Gradients, ParameterLayout
from trainables.ops.precision import use_backward_precision, use_forward_precision, use_fp32
from trainables.ops.trace import trace_step
from trainables.ops.transfer import HostCopy
from trainables.problem import draw_from_pool, get_pool_size
from trainables.tasks.base import Task
from trainables.training.learning_rates import LearningRates
from trainables.training.pack_optimizer import PackOptimizer, RunState
from trainables.training.state import LOSS_WINDOW, Snapshot, TrainState
from trainables.training.step_capture import CapturedStep

GPU_CHUNK_SIZE = 10
"""The steps whose data are drawn at once, and which one graph replays. It divides LOSS_WINDOW."""
_CPU_CHUNK_SIZES = 100, 25, 5, 1
_MAX_CHUNK_FLOPS, _MAX_CHUNK_INPUTS = 1e10, 2**18
"""For one run. A CPU chunk only shares the overhead of the draws, so large steps need none."""
_EAGER_STEPS = 8
_MAX_FLOATS_FOR_CPU_CAPTURE = 2**26
"""A CPU capture keeps every temporary, and a larger step spends little time in Python."""


class _Batch(NamedTuple):
    tokens: Tensor
    labels: Tensor
    keys: Tensor
    """(runs,): those of each run's first prompt, from which the dropout masks are drawn."""


@dataclass(frozen=True)
class PackStatus:
    """Each run's health at `step`. Reading it waits for the device to reach that step."""

    step: int
    _values: HostCopy

    def read_diverged(self) -> list[bool]:
        return (self._values.wait()[0] == 0).tolist()

    def read_mean_losses(self) -> Tensor:
        """Return each run's mean training loss in the latest window."""
        return self._values.wait()[1] / ((self.step - 1) % LOSS_WINDOW + 1)


class Pack:
    """Each run is one row of the weights and optimizer state, with its own `Training`."""

    def __init__(
        self,
        runs: Sequence[Cell],
        device: torch.device | str = "cpu",
        states: Sequence[TrainState] | None = None,
        backend_name: str | None = None,
    ) -> None:
        assert len({run.pack_key for run in runs}) == 1
        self.task, self.model, self.batch_size, self.precision = runs[0].pack_key
        self.device, self.layout = torch.device(device), self.task.layout
        self.backend = select_training_backend(self.device.type, backend_name)
        is_triton, shapes = self.backend.name == TRITON, self.model.shapes(self.layout)
        self.is_cpu = self.device.type == "cpu" and not is_triton
        if self.is_cpu:
            retain_freed_memory()
        self.chunk_size = self._choose_cpu_chunk_size() if self.is_cpu else GPU_CHUNK_SIZE
        self.stored_layout = ParameterLayout(shapes)
        self.parameter_layout = ParameterLayout(shapes, ALIGNMENT if is_triton else 1)
        self._set_runs(runs, [state.optimizer_state for state in states] if states else None)
        if states is None:
            keys = self._make_keys("init_seed").fork("weights")
            with use_fp32(self.device):
                initial = self.model.initial_weights(self.layout, keys)
            weights = self.parameter_layout.concatenate([initial[name] for name in shapes])
            self.step, loss_sums = 0, weights[:, :0]
        else:
            (self.step,) = {state.step for state in states}
            loss_sums = torch.stack([state.loss_sums for state in states]).to(device)
            stored = torch.stack([state.weights for state in states]).to(device)
            weights = self.parameter_layout.convert(stored, self.stored_layout)
        self._bind_state(loss_sums, weights)

    def _choose_cpu_chunk_size(self) -> int:
        flops = self.batch_size * self.model.flops(self.layout)
        input_count = self.batch_size * self.layout.length * self.layout.inputs
        max_size = min(_MAX_CHUNK_FLOPS / (1 + flops), _MAX_CHUNK_INPUTS / input_count)
        return next((size for size in _CPU_CHUNK_SIZES if size <= max_size), 1)

    def _make_keys(self, seed_key: str) -> Keys:
        return Keys.from_seeds([run.training.get_seed(seed_key) for run in self.runs], self.device)

    def _set_runs(self, runs: Sequence[Cell], states: Sequence[RunState] | None) -> None:
        self.runs = list(runs)
        settings = [run.training for run in runs]
        self.pool_keys, self.data_keys = map(self._make_keys, ("pool_seed", "data_seed"))
        self.pool_sizes = torch.tensor([get_pool_size(s.k) for s in settings], device=self.device)
        self.learning_rates = LearningRates(settings, self.device)
        self.optimizer = PackOptimizer(settings, self.parameter_layout, self.device, states)

    def _bind_state(self, loss_sums: Tensor, weights: Tensor) -> None:
        self.loss_sums, self.weights = loss_sums, weights
        views = self.parameter_layout.split(weights)
        self.parameters = {name: view.detach().requires_grad_() for name, view in views.items()}
        parameters, updates_early = list(self.parameters.values()), not self.model.is_plug_in
        self.gradients = Gradients(parameters, self.parameter_layout, updates_early)
        # A captured step cannot see Python's values change, so these two are on the device.
        self.step_tensor = torch.tensor(self.step, device=self.device)
        self.window_sums = loss_sums[:, -1:].sum(1)
        state = weights, *self.optimizer.buffers, self.step_tensor, self.window_sums
        graph = capture_cuda_graph if self.device.type == "cuda" else None
        self.captured_chunk = CapturedStep(graph, state, -(-_EAGER_STEPS // self.chunk_size))
        self.is_finite = torch.ones_like(self.window_sums)
        self.captured_check = CapturedStep(graph, [self.is_finite], 1)
        trace = trace_step if self._can_trace() else None
        self.captured_step = CapturedStep(trace, state, _EAGER_STEPS)

    def _can_trace(self) -> bool:
        floats = len(self.runs) * self.batch_size * self.model.activations(self.layout)
        # A plug-in may compute outside torch, where a trace would not notice.
        methods = self.task.loss, self.task.read
        is_built_in = all(method.__module__.startswith("trainables.") for method in methods)
        is_built_in &= self.runs[0].pack_key.has_built_in_fp32_model
        return self.is_cpu and is_built_in and floats < _MAX_FLOATS_FOR_CPU_CAPTURE

    def _draw_batches(self, task: Task, first_step: Tensor, step_count: int) -> Iterator[_Batch]:
        size = self.batch_size
        indices = torch.arange(step_count * size, device=self.device).add_(first_step, alpha=size)
        keys = self.data_keys.fork("train").at(indices)
        prompts = draw_from_pool(task, self.pool_keys, self.pool_sizes, keys)
        tokens, labels = (
            values.unflatten(1, (step_count, size)).movedim(1, 0).contiguous()
            for values in (prompts.tokens, prompts.labels)
        )
        return map(_Batch, tokens, labels, keys.bits[:, ::size].T)

    def _compute_batch_losses(self, task: Task, batch: _Batch) -> Tensor:
        keys = Keys(batch.keys).fork("dropout") if self.model.dropout else None
        with use_forward_precision(self.precision, self.device):
            outputs = self.model.forward(self.parameters, batch.tokens, self.layout, keys)
        predictions = task.read(outputs.float())
        if type(task).loss is Task.loss:
            return ops.mean_squared_error(predictions, batch.labels)
        return task.loss(predictions, batch.labels).mean((1, 2))

    def compute_losses(self) -> Tensor:
        """Return each run's loss on its batch for the current step."""
        task = self.task.during(self.step)
        with self.backend.activate(), use_fp32(self.device):
            (batch,) = self._draw_batches(task, self.step_tensor, 1)
            return self._compute_batch_losses(task, batch)

    def compute_gradients(self, losses: Tensor) -> Gradients:
        with use_backward_precision(self.precision, self.device):
            self.gradients.backpropagate(losses)
        return self.gradients

    def _run_step(self, task: Task, lr: Tensor, step: Tensor, *batch: Tensor) -> None:
        losses = self._compute_batch_losses(task, _Batch(*batch))
        self.optimizer.update_weights(self.weights, self.compute_gradients(losses), lr, step)
        self.window_sums += losses.detach()

    def _run_steps(self, task: Task, drawn_count: int, offsets: range) -> None:
        """Draw the data of `drawn_count` steps, and run those at `offsets`."""
        first_step = self.step_tensor - offsets.start
        steps = torch.arange(drawn_count, device=self.device).add_(first_step)
        rates = self.learning_rates.compute(steps)
        batches = self._draw_batches(task, first_step, drawn_count)
        inputs = list(zip(rates, steps, batches, strict=True))
        run_step = partial(self._run_step, task)
        for lr, step, batch in inputs[offsets.start : offsets.stop]:
            self.captured_step.run(run_step, lr, step, *batch)
        self.step_tensor += len(offsets)

    def _find_drawn_steps(self, task: Task) -> range:
        """Return the steps around the current one that share its chunk and its stage, `task`.

        All are drawn, so that the data's rounding does not depend on where a run paused.
        """
        start = self.step - self.step % self.chunk_size
        stop = start + self.chunk_size
        earlier, later = range(self.step - 1, start - 1, -1), range(self.step + 1, stop)
        return range(
            next((step + 1 for step in earlier if self.task.during(step) != task), start),
            next((step for step in later if self.task.during(step) != task), stop),
        )

    def train_chunk(self, max_steps: int = LOSS_WINDOW) -> int:
        """Train to the end of the chunk or of the curriculum's stage, and return the step count.

        It waits for the device only to tune kernels and to verify a new capture.
        """
        task = self.task.during(self.step)
        drawn_steps = self._find_drawn_steps(task)
        start, count = self.step - drawn_steps.start, min(max_steps, drawn_steps.stop - self.step)
        if self.step % LOSS_WINDOW == 0:
            self.loss_sums = torch.nn.functional.pad(self.loss_sums, (0, 1))
            self.window_sums.zero_()
        self.captured_chunk.set_stage(task)
        self.captured_step.set_stage(task)
        run_steps = partial(self._run_steps, task, len(drawn_steps), range(start, start + count))
        with self.backend.activate(), use_fp32(self.device):
            if count == self.chunk_size:
                self.captured_chunk.run(run_steps)
            else:
                run_steps()
        self.loss_sums[:, -1] = self.window_sums
        self.step += count
        return count

    def train_steps(self, step_count: int) -> None:
        while step_count > 0:
            step_count -= self.train_chunk(step_count)

    @torch.no_grad()
    def _check_finite(self) -> None:
        self.is_finite.copy_(self.weights.isfinite().all(1) & self.compute_losses().isfinite())

    def request_status(self) -> PackStatus:
        """Queue a check that each run's weights and next loss are finite."""
        if self.captured_chunk.replay is None:
            self._check_finite()
        else:
            self.captured_check.set_stage(self.task.during(self.step))
            self.captured_check.run(self._check_finite)
        return PackStatus(self.step, HostCopy(self.is_finite, self.window_sums))

    def retain_runs(self, rows: Sequence[int]) -> None:
        """Remove all other runs, so that they cost nothing more."""
        self._set_runs([self.runs[row] for row in rows], self.optimizer.get_run_states(rows))
        self._bind_state(self.loss_sums[list(rows)], self.weights[list(rows)])

    def copy_snapshot(self, row: int) -> Snapshot:
        weights = self.parameter_layout.split(HostCopy(self.weights[row]).wait()[0])
        return Snapshot(weights, self.step, self.step, self.backend.label)

    def copy_states(self, rows: Sequence[int]) -> list[TrainState]:
        all_weights = self.stored_layout.convert(self.weights, self.parameter_layout)
        copies = [
            (list(state), HostCopy(all_weights[row], self.loss_sums[row], *state.values()))
            for row, state in zip(rows, self.optimizer.get_run_states(rows), strict=True)
        ]
        states = []
        for keys, copy in copies:
            weights, loss_sums, *values = copy.wait()
            optimizer_state = dict(zip(keys, values, strict=True))
            states.append(TrainState(self.step, weights, loss_sums, optimizer_state))
        return states
