"""What the workers of one learner know of each other, and what a backend provides to connect them.

The launcher imports this, so it imports nothing heavy.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from distrl.core.errors import RunError

STARTED_EARLY = (
    "One of your modules runs TensorFlow as it is imported. Move that into the function that builds the network."
)


class WorkerLost(RunError):
    """A worker has gone. A group cannot form again in the same processes, so every worker starts over in a new one."""


class WorkerLeft(WorkerLost):
    """A worker has said between two updates that it is leaving, so the learner's state is sound."""


@dataclasses.dataclass(frozen=True)
class WorkerPlace:
    """One worker's place among the others. The default is that of a learner in a single process."""

    index: int = 0
    addresses: tuple[str, ...] = ("",)  # HOST:PORT of every worker.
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
        """Returns how many of a batch's items this worker samples."""
        return items * (self.index + 1) // self.count - items * self.index // self.count


class Peers(Protocol):
    """One worker's connections to the others."""

    place: WorkerPlace

    def join(self, wait: Callable[[str, Callable[[], bool]], Any]) -> None:
        """Returns once every worker has joined. `wait(what, is_ready)` must poll until `is_ready()` is true."""

    def exchange(self, message: bytes = b"") -> list[bytes]:
        """Returns the message of each worker, in their order. Every worker must call it."""

    def detecting_loss(self) -> contextlib.AbstractContextManager[None]:
        """Raises `WorkerLost` in place of the backend's own error, if a collective in the block has lost a worker."""

    def close(self) -> None: ...


def worker_name(learner: str, index: int) -> str:
    """Returns the role's name for one of a learner's workers. The first has the learner's own."""
    return f"{learner}-worker-{index}" if index else learner
