"""The schedule of the input dimension and the prompt length in training (Garg et al., A.2)."""

import math
from typing import Annotated, Any

from pydantic import Field

from trainables.settings import Count, Number, SettingError, Settings, Size


class Ramp(Settings):
    start: Size
    inc: Annotated[int, Field(ge=0), Number]
    interval: Count = 2000

    def get_value(self, step: int, end: int) -> int:
        return min(end, self.start + self.inc * (step // self.interval))

    def get_end_step(self, end: int) -> int:
        return math.ceil(max(0, end - self.start) / self.inc) * self.interval if self.inc else 0


class Curriculum(Settings):
    dims: Ramp
    points: Ramp

    def get_end_step(self, d: int, points: int) -> int:
        """Return the step at which both ramps have reached their end values, `d` and `points`."""
        return max(self.dims.get_end_step(d), self.points.get_end_step(points))

    def with_overrides(self, overrides: dict[str, Any]) -> "Curriculum":
        """Return a copy that is updated with a grid's `curriculum` mapping."""
        ramps = self.model_dump()
        for name, override in overrides.items():
            if name not in ramps or not isinstance(override, dict):
                usage = "use dims or points, each a mapping like {start: 5, inc: 1, interval: 2000}"
                raise SettingError(("curriculum", name), f"invalid ramp {override!r}; {usage}")
            ramps[name] = Ramp.parse(ramps[name] | override, at=("curriculum", name))
        return Curriculum(**ramps)
