"""How much less often a role speaks and asks when a run has many, so that no server's load grows with their square."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Crowd:
    roles: int = 0

    @property
    def home_period(self) -> float:
        """Seconds between a collector's heartbeats to its own shard, and between statuses. 0 is as often as usual."""
        return min(5.0, self.roles / 150) if self.roles > 75 else 0.0

    @property
    def away_period(self) -> float:
        """The same, to the other shards."""
        return min(20.0, self.roles / 32) if self.roles > 32 else 0.0

    @property
    def patience(self) -> float:
        """How many times longer a collector waits before it reads the status again, to join or to explain a wait."""
        return max(1.0, self.roles / 32)
