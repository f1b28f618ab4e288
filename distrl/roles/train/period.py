"""Something that is done once in so many env steps."""

import dataclasses

from distrl.core.algorithm import Clock


@dataclasses.dataclass
class Period:
    steps: int | None  # None is never.
    done_at: int = -1

    def is_due(self, clock: Clock) -> bool:
        return self.steps is not None and clock.env_steps // self.steps > self.done_at // self.steps
