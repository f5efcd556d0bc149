"""Detects a prior with so few functions that independent draws repeat them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import Tensor

from trainables.problem import Problem

_MIN_REPORTED_FRACTION = 0.01
"""Rare collisions, such as those of one float32 parameter, do not affect a result."""
_MAX_MEMBERS, _MAX_FLOATS, _PRIOR_SAMPLES = 2**16, 2**22, range(256)


def _encode_functions(functions: Tensor) -> list[bytes]:
    rows = functions.reshape(len(functions), -1).double() + 0.0  # The sum turns -0.0 into 0.0.
    return [row.tobytes() for row in rows.numpy()]


def describe_collisions(problem: Problem, pool_sizes: Iterable[int]) -> Iterator[str]:
    """Yield a line for each pool that repeats functions, or shares them with `prior`'s prompts."""
    fresh = _encode_functions(problem.test_prompts("prior", _PRIOR_SAMPLES).functions)
    parameter_count = next(replace(problem, k=1).pool(1)).numel()
    sizes = sorted(pool_sizes)
    count = min(sizes[-1], _MAX_MEMBERS, max(1, _MAX_FLOATS // parameter_count))
    members = _encode_functions(next(replace(problem, k=count).pool(count)))
    for k in sizes:  # A smaller pool is a prefix of a larger one.
        distinct, drawn_count = set(members[:k]), min(k, count)
        shared_fraction = sum(function in distinct for function in fresh) / len(fresh)
        if max(1 - len(distinct) / drawn_count, shared_fraction) >= _MIN_REPORTED_FRACTION:
            subject = "the pool has" if k <= count else f"the first {count:,} members have"
            yield (
                f"k = {k:,}: {subject} {len(distinct):,} distinct functions, and "
                f"{shared_fraction:.0%} of the prompts of `prior` use them"
            )
