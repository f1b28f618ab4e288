"""The messages that roles exchange through the server: JSON and raw arrays, so nothing received is ever executed."""

import dataclasses
import json
import math
from typing import Any, Literal, NamedTuple

import numpy as np

from distrl.core.algorithm import Clock
from distrl.core.curriculum import as_json
from distrl.core.settings import NonNegative, SettingError, Settings, Whole
from distrl.core.types import Weights, are_finite

# What reading JSON or a literal of the wrong form can raise.
MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    SyntaxError,
    RecursionError,
    MemoryError,
)


@dataclasses.dataclass(frozen=True)
class Heartbeat(Settings):
    """What a role tells each server about itself, about twice a second."""

    name: str
    role: Literal["collect", "train", "eval"]
    instance: str  # New each time that the process starts.
    pid: Whole
    activity: str  # An `Activity`.
    stalled: NonNegative  # Seconds since the role last made progress.
    seconds: dict[str, NonNegative]  # Spent on each activity.
    env_steps: Whole
    train_steps: Whole
    policies: dict[str, dict[str, float]]  # Each one's version, and what else the role knows of it.
    outcome: Literal["finished", "diverged"] | None  # Of training, from the learner.
    left: bool
    resources: dict[str, NonNegative] | None = None  # The latest measure of CPU, memory and GPU use.
    shard: Whole = 0  # Which of the role's servers this goes to.
    device: str | None = None  # What a learner trains on.
    period: NonNegative = 0.0  # Seconds until the next heartbeat to this server, if that is longer than usual.
    updates: Whole = 0  # Calls of its update that a learner has begun since it started.


@dataclasses.dataclass(frozen=True)
class CollectReport(Settings):
    """What a collector has done for one policy since its last report."""

    env_steps: Whole
    episodes: Whole
    episode_sums: dict[str, float]
    totals: dict[str, NonNegative]
    counts: dict[str, Whole] | None = None  # For the sums that do not have one value for each episode.
    generation: Whole = 0
    own_episodes: Whole = 0  # Those that this generation has played from start to end.
    own_returns: float = 0.0  # The sum of their returns.
    greedy_returns: tuple[float, ...] = ()  # Of the episodes that greedy clients have played.
    greedy_info: dict[str, tuple[float, ...]] | None = None  # Their metrics from `info`, by name.
    peaks: dict[str, NonNegative] | None = None  # Metrics of which a row has the highest value.


@dataclasses.dataclass(frozen=True)
class EvalReport(Settings):
    """Eval's result for one version of the weights.

    With no `result`, eval has begun on them, and the learner should keep the state that they came from.
    """

    generation: Whole
    version: Whole
    result: dict[str, float] | None
    env_parameters: dict[str, Any] | None = None  # If eval's env follows them.
    episode_limit: Whole = 0  # At which eval now cuts episodes, if it has chosen that itself.

    def check(self) -> None:
        if self.result is not None and "return_mean" not in self.result:
            raise SettingError(self, "result", "has no return_mean.")


@dataclasses.dataclass(frozen=True)
class Standing(Settings):
    """Where a member of a population stood at the end of its latest period."""

    period: Whole
    score: float | None
    done: bool
    solved: bool  # It has reached `stop_at_return`.


@dataclasses.dataclass(frozen=True)
class Request(Settings):
    """All that the caller's callbacks have asked of the learner so far. It may come any number of times."""

    finish: bool
    env_parameters: dict[str, Any]


_KINDS = {kind.__name__: kind for kind in (Heartbeat, CollectReport, EvalReport, Standing, Request)}


def encode(message: Settings) -> bytes:
    """Returns a message as JSON, under the name of its kind."""
    return json.dumps({type(message).__name__: vars(message)}).encode()


def decode(data: Any) -> Any:
    """Returns the message in a buffer. Raises `ValueError` for anything else."""
    try:
        ((kind, fields),) = json.loads(bytes(data)).items()
        return _KINDS[kind](**fields)
    except MALFORMED:
        raise ValueError("it is not a message from a distrl role") from None


def decode_document(data: Any) -> dict[str, Any] | None:
    """Returns the JSON object in a buffer, or None for anything else."""
    try:
        document = json.loads(bytes(data))
    except MALFORMED:
        return None
    return document if isinstance(document, dict) else None


class Publication(NamedTuple):
    """One version of a policy's weights."""

    clock: Clock
    weights: Weights
    final: bool = False  # Training has ended with these weights.
    resumed_at: int = 0  # The env step that this generation started from.
    servers: int = 0  # How many servers the learner has published to, which tells a collector's starts apart.
    priority: float = 1.0  # For new items: the highest that the learner has given lately.
    most_envs: int = 0  # That each collector should step, if it can leave the others idle. 0 is all.
    env_parameters: dict[str, Any] = {}  # noqa: RUF012
    frozen: str = ""  # The digest of the frozen weights, which travel apart, if the policy has any.

    def encode(self) -> bytes:
        """Returns the length of a JSON header, that header, and the raw arrays."""
        arrays = {name: [array.dtype.str, array.shape] for name, array in self.weights.items()}
        header = json.dumps(self._asdict() | {"clock": vars(self.clock), "weights": arrays}).encode()
        # Padding keeps the arrays aligned, without which NumPy's matrix products copy them on each call.
        header += b" " * (-len(header) % 8)
        return b"".join([len(header).to_bytes(8, "little"), header, *(x.tobytes() for x in self.weights.values())])

    @classmethod
    def decode(cls, data: Any) -> "Publication":
        """Returns the publication in a buffer. Raises `ValueError` for anything else, or for impossible values."""
        data = bytes(data)
        try:
            offset = 8 + int.from_bytes(data[:8], "little")
            header = json.loads(data[8:offset])
            weights = {}
            for name, (dtype, shape) in header["weights"].items():
                weights[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
                offset += weights[name].nbytes
            publication = cls(**header | {"clock": Clock(**header["clock"]), "weights": weights})
            publication._check()
            return publication
        except MALFORMED:
            raise ValueError("it does not hold weights from a distrl learner") from None

    def _check(self) -> None:
        counts = (*vars(self.clock).values(), self.resumed_at, self.servers, self.most_envs)
        if not (isinstance(self.final, bool) and all(isinstance(n, int) and 0 <= n < 2**63 for n in counts)):
            raise ValueError("impossible counters")
        as_json({**self.env_parameters})
        if not 0 < self.priority < math.inf:
            raise ValueError("impossible priority")
        if not (all(array.dtype.kind in "biuf" for array in self.weights.values()) and are_finite(self.weights)):
            raise ValueError("impossible weights")
