"""GELU and its derivative, computed in one pass because they share the exponential."""

import functools
import math
from typing import Any

from trainables.ops.cpu.jit import Routine
from trainables.ops.cpu.memory import STRIP, Matrix, load, prefetch, store
from trainables.ops.cpu.program import Program, View
from trainables.ops.cpu.simd import LOG2_E, exp2, fma, inlined, maximum, select_less

CUBIC = 0.044715
LOGIT_SCALE = 2 * math.sqrt(2 / math.pi)


@inlined
def _gelu_exact(x: Any) -> Any:
    gaussian = exp2(x * x * (-0.5 * LOG2_E))
    # A minimax fit of the normal tail as gaussian * polynomial(t), with error below 2e-8.
    t = 1.0 / fma(maximum(0.0 - x, x), 0.28, 1.0)
    polynomial = fma(t, -0.106551067, 0.392954936)
    polynomial = fma(polynomial, t, -0.242073732)
    polynomial = fma(polynomial, t, 0.273072085)
    polynomial = fma(polynomial, t, 0.0658032454)
    tail = fma(polynomial, t, 0.116794518) * t * gaussian
    cdf = select_less(x, 0.0, tail, 1.0 - tail)
    return x * cdf, fma(x * gaussian, 1 / math.sqrt(2 * math.pi), cdf)


@inlined
def _gelu_tanh(x: Any) -> Any:
    # (1 + tanh u) / 2 is the logistic function of 2u.
    exponent = x * fma(x * x, -CUBIC * LOGIT_SCALE * LOG2_E, -LOGIT_SCALE * LOG2_E)
    odds = exp2(select_less(60.0, exponent, 60.0, exponent))
    sigmoid = 1.0 / (odds + 1.0)
    d_logit = fma(x * x, 3 * CUBIC * LOGIT_SCALE, LOGIT_SCALE)
    return x * sigmoid, fma(x * sigmoid * d_logit, odds * sigmoid, sigmoid)


@functools.cache
def _make_gelu(tanh: bool) -> Routine:
    def apply_gelu(
        out: Matrix, derivatives: Matrix, x: Matrix, row_count: int, column_count: int
    ) -> None:
        for row in range(row_count):
            for column in range(0, column_count, STRIP):
                prefetch(out, row + 2, column, 1)
                prefetch(derivatives, row + 2, column, 1)
                values = load(x, row, column, 1, 2)
                values, derivative = _gelu_tanh(values) if tanh else _gelu_exact(values)
                store(out, row, column, values)
                store(derivatives, row, column, derivative)

    return Routine(apply_gelu)


def record_gelu(program: Program, x: View, tanh: bool) -> tuple[View, View]:
    """Return gelu(x) and gelu'(x). Without a backward pass, gelu(x) overwrites `x`."""
    if program.has_backward:
        out, derivatives = (program.allocate(x.row_count, is_saved=True) for _ in range(2))
    else:
        out, derivatives = x, program.allocate(1)._replace(stride=0)
    program.call(_make_gelu(tanh), out, derivatives, x, x.row_count, program.column_count)
    return out, derivatives
