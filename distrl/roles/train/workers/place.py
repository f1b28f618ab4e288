"""A worker's place among the others."""

import dataclasses
from typing import ClassVar


@dataclasses.dataclass(frozen=True)
class Place:
    STARTED_EARLY: ClassVar[str] = (
        "One of your modules runs TensorFlow as it is imported. Move that into the function that builds the network."
    )

    index: int = 0
    addresses: tuple[str, ...] = ("",)
    is_loopback: bool = True

    @property
    def count(self) -> int:
        return len(self.addresses)

    @property
    def hosts(self) -> list[str]:
        return [address.rpartition(":")[0] for address in self.addresses]

    @property
    def port(self) -> int:
        return int(self.addresses[self.index].rpartition(":")[2])

    @property
    def on_host(self) -> int:
        """How many workers share this one's host, as `addresses` spell it."""
        return self.hosts.count(self.hosts[self.index])

    @property
    def index_on_host(self) -> int:
        return self.hosts[: self.index].count(self.hosts[self.index])

    def share_of(self, items: int) -> int:
        return items * (self.index + 1) // self.count - items * self.index // self.count


def worker_name(learner: str, index: int) -> str:
    return f"{learner}-worker-{index}" if index else learner
