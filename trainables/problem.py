"""A task with its pool of k functions, and the sampling of training and test prompts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainables.keys import Keys
from trainables.ops.precision import use_fp32
from trainables.ops.torch_state import use_default_numerics
from trainables.settings import VALIDATION
from trainables.tasks.base import Prompts, Task
from trainables.tasks.pool import Pool

__all__ = ["Problem"]


def split_distribution(distribution: str) -> tuple[str, float | None]:
    """Return the name and value: ("noise", 0.5) for `noise=0.5`, ("prior", None) for `prior`."""
    name, has_value, value = distribution.partition("=")
    return name, float(value) if has_value else None


def get_pool_size(k: float) -> int:
    """Return `k` as an integer that a tensor can store, or 0 if it is infinite (no pool)."""
    return 0 if math.isinf(k) else int(k)


def draw_from_pool(task: Task, seeds: Keys, pool_sizes: Tensor, keys: Keys) -> Prompts:
    """Draw training prompts. `keys` has one more axis than the pool's `seeds` and `pool_sizes`."""
    if task.prompts is not None:
        keys = seeds.fork("prompt pool").at(keys.fork("which prompt").integers(task.prompts))
    return _draw_prompts(task, Pool(seeds.fork("pool"), pool_sizes), keys, "train")


@contextmanager
def _use_defaults(device: torch.device | str = "cpu") -> Iterator[None]:
    """Make a draw independent of the caller's torch state. A generator exits it before a yield."""
    with use_default_numerics(), use_fp32(torch.device(device)):
        yield


def _draw_prompts(task: Task, pool: Pool, keys: Keys, distribution: str) -> Prompts:
    functions = task.select_functions(pool, keys, distribution, None)
    return task.draw_prompts(functions, keys.fork("prompt"))


@dataclass(frozen=True)
class Problem:
    """A task, a pool size and a seed. Its models and baselines all get the same test prompts."""

    task: Task
    k: float
    """The number of functions in the training pool, or `inf` for no pool."""
    seed: int
    pool_seed: int | None = None
    """The seed of the pool and of a fixed pool of prompts. None means `seed`."""

    @property
    def _pool_seed(self) -> int:
        return self.seed if self.pool_seed is None else self.pool_seed

    def _get_pool_size(self, distribution: str) -> int:
        """Return the size of the pool that `distribution` draws from, or 0 for fresh functions."""
        form = "".join(distribution.partition("=")[:2])
        return get_pool_size(self.k) if form in ("train", VALIDATION, *self.task.pool_shifts) else 0

    def _build_pool(self, distribution: str, device: torch.device | str = "cpu") -> Pool:
        size = torch.full((), self._get_pool_size(distribution), device=device)
        return Pool(Keys.from_seeds(self._pool_seed, device).fork("pool"), size)

    def pool(self, chunk: int) -> Iterator[Tensor]:
        """Generate the training pool in chunks.

        Args:
            chunk: The maximum number of functions per chunk.

        Returns:
            An iterator of CPU tensors, (members, parameters). It is empty if `k` is infinite.
        """
        keys, size = self._build_pool("train").keys, get_pool_size(self.k)
        for start in range(0, size, chunk):
            with _use_defaults():
                functions = self.task.draw_functions(keys.numbered(start, min(start + chunk, size)))
            yield functions

    def generate_training_prompts(self, chunk: int) -> Iterator[Prompts]:
        """Generate the fixed pool of training prompts in chunks.

        Args:
            chunk: The maximum number of prompts per chunk.

        Returns:
            An iterator of prompts on the CPU. It is empty if the task does not set `prompts`.
        """
        keys, size = Keys.from_seeds(self._pool_seed).fork("prompt pool"), self.task.prompts or 0
        for start in range(0, size, chunk):
            chunk_keys = keys.numbered(start, min(start + chunk, size))
            with _use_defaults():
                prompts = _draw_prompts(self.task, self._build_pool("train"), chunk_keys, "train")
            yield prompts

    def test_prompts(
        self, distribution: str, samples: range, device: torch.device | str = "cpu"
    ) -> Prompts:
        """Draw test prompts. A prompt does not depend on the other indices in `samples`.

        Args:
            distribution: `train`, `validation`, `prior`, or one of the task's `shifts` with its
                value, such as `noise=0.5`.
            samples: The indices of the prompts, with step 1.
            device: The device of the returned tensors.

        Returns:
            Prompts whose tensors have the leading axis (len(samples),).
        """
        with _use_defaults(device):
            return self._draw_test_prompts(distribution, samples, device)

    def _draw_test_prompts(
        self, distribution: str, samples: range, device: torch.device | str
    ) -> Prompts:
        seed_key = Keys.from_seeds(self.seed, device)
        purpose = VALIDATION if distribution == VALIDATION else "test"
        keys = seed_key.fork(purpose).numbered(samples.start, samples.stop)
        pool = self._build_pool(distribution, device)
        if distribution == "train":
            pool_key = Keys.from_seeds(self._pool_seed, device)
            return draw_from_pool(self.task, pool_key, pool.sizes, keys)
        if distribution == VALIDATION:  # Held out from a fixed pool of prompts.
            return _draw_prompts(self.task, pool, keys, "train")
        if distribution == "prior":
            return _draw_prompts(self.task, pool, keys, "prior")
        shift, value = split_distribution(distribution)
        functions = self.task.select_functions(pool, keys, shift, value)
        shared_key = seed_key.fork(shift)
        return self.task.draw_shifted(functions, keys.fork("prompt"), shared_key, shift, value)

    def sample_identity(self, distribution: str) -> dict[str, Any]:
        """Return a mapping that differs if the test prompts or the pool's seed differ."""
        task, pool_size = self.task, self._get_pool_size(distribution)
        identity: dict[str, Any] = {"task": task.identity(), "seed": self.seed}
        if self._pool_seed != self.seed:
            # On every distribution, because a baseline may read the pool.
            identity["pool_seed"] = self._pool_seed
        settings = identity["task"]["settings"]
        for key in task.training_only:
            settings.pop(key, None)
        if distribution != "train":
            settings["prompts"] = None
        if pool_size or settings["prompts"]:
            return identity | {distribution: pool_size}
        del settings["prompts"]
        return identity | {"distribution": "prior" if distribution == "train" else distribution}
