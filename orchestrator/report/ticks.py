"""Choose non-overlapping ticks, at round numbers or the grid's values, with plain-text labels."""

import math
from collections.abc import Sequence

from matplotlib.axis import Axis, XAxis
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from orchestrator.report.chart import Scale

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_CHAR_WIDTH, _LINE_HEIGHT = 0.065, 0.2
"""The inches needed per character on an x axis, and per label on a y axis."""
_MAX_Y_LABEL_LENGTH = 5


def set_ticks(axis: Axis, scale: Scale, inches: float) -> None:
    """Set the ticks of `axis`, whose length is `inches`."""
    axis.set_minor_locator(NullLocator())
    if scale.categories:
        axis.set_ticks(range(len(scale.categories)), scale.categories)
        axis.set_tick_params(length=0)
        return
    if not scale.log and 0 < len(scale.values) <= inches / 0.25 and scale.is_integer:
        axis.set_ticks(sorted(scale.values))
        return
    if not scale.log:
        nbins = max(2, int(inches / 0.3))
        axis.set_major_locator(MaxNLocator(nbins, steps=[1, 2, 5, 10], integer=scale.is_integer))
        axis.set_major_formatter(FuncFormatter(lambda value, _: _format_tick(value)))
        return
    low, high = sorted(axis.get_view_interval())
    is_x_axis = isinstance(axis, XAxis)
    for ticks in _list_log_candidates(scale, low, high):
        labels = _format_log_ticks(ticks)
        sizes = [_CHAR_WIDTH * (len(label) + 1) if is_x_axis else _LINE_HEIGHT for label in labels]
        positions = [inches * math.log(tick / low) / math.log(high / low) for tick in ticks]
        gaps = zip(positions, positions[1:], sizes, sizes[1:], strict=False)
        fits_margin = is_x_axis or max(map(len, labels)) <= _MAX_Y_LABEL_LENGTH
        if fits_margin and all(right - left >= (a + b) / 2 for left, right, a, b in gaps):
            break
    labels_by_tick = dict(zip(ticks, labels, strict=True))
    axis.set_major_locator(FixedLocator(ticks))
    axis.set_major_formatter(FuncFormatter(lambda x, _: labels_by_tick.get(x) or _format_tick(x)))


def _list_log_candidates(scale: Scale, low: float, high: float) -> list[Sequence[float]]:
    """Return candidate tick sets between `low` and `high`, in order of preference."""
    grid_values = sorted(value for value in set(scale.values) if low <= value <= high)
    octaves = [value for value in grid_values if math.log2(value).is_integer()]
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)

    def list_ticks(*mantissas: float) -> list[float]:
        values = (float(f"{mantissa}e{power}") for power in decades for mantissa in mantissas)
        return [value for value in values if low <= value <= high]

    candidates: list[Sequence[float]] = [grid_values] if grid_values else []
    if len(octaves) > 2 and octaves[-1] / octaves[0] >= math.sqrt(grid_values[-1] / grid_values[0]):
        candidates += [octaves[::step] for step in range(1, len(octaves))]
    decimal_candidates = [list_ticks(*range(1, 10)), list_ticks(1, 2, 5), list_ticks(1, 3)]
    decimal_candidates += [list_ticks(1)[::step] for step in range(1, len(decades))]
    candidates += [ticks for ticks in decimal_candidates if len(ticks) > 1]
    for nbins in (4, 3, 2):  # A narrow range falls back to linear spacing.
        linear_ticks = MaxNLocator(nbins, steps=[1, 2, 5, 10]).tick_values(low, high)
        candidates.append([float(tick) for tick in linear_ticks if low <= tick <= high] or [low])
    return candidates


def _format_log_ticks(ticks: Sequence[float]) -> list[str]:
    if ticks[-1] >= 10_000 or ticks[0] < 0.01:
        for base in (10, 2):
            powers = [round(math.log(tick, base)) for tick in ticks]
            if all(math.isclose(base**p, tick) for p, tick in zip(powers, ticks, strict=True)):
                return [f"{base}{str(power).translate(_SUPERSCRIPTS)}" for power in powers]
    return list(map(_format_tick, ticks))


def _format_tick(value: float) -> str:
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if max(unit, 10_000) <= abs(value) < 1000 * unit:
            return f"{value / unit:.4g}{suffix}"
    return f"{round(value, 14) + 0:.4g}".replace("-", "\N{MINUS SIGN}")
