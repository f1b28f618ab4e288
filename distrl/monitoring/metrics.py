"""Writes a role's metrics as JSON lines and as TensorBoard events, and reads the lines back."""

import collections
import contextlib
import functools
import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import numpy as np

from distrl.config.env_description import EnvDescription
from distrl.core.algorithm import Clock
from distrl.core.errors import NotSaved
from distrl.core.protos import DTYPES, SESSION_START, STRING_DTYPE, Event, as_record, read_record
from distrl.core.settings import is_number
from distrl.monitoring.sinks import Row, tell_listeners
from distrl.system.files import append, briefly_locked, replacing, write_bytes

FORMAT = 1
ROLES = ("train", "eval")  # Those that write rows.
_BUCKETS = 30
# TensorBoard groups by what precedes the first slash. Bookkeeping is kept out of the groups that show learning.
_TAGS = {
    "generation": "progress/generation",
    "train/empty_batches": "progress/empty_batches",
    "collect/episodes": "progress/episodes",
    "collect/overflows": "progress/overflows",
    "collect/dropped_steps": "progress/dropped_steps",
    "collect/lost_episodes": "progress/lost_episodes",
    "collect/env_rebuilds": "progress/env_rebuilds",
    "eval/generation": "progress/generation",
    "eval/version": "progress/eval_version",
    "eval/episodes": "progress/eval_episodes",
}

log = logging.getLogger(__name__)
_with_backlog: set["Metrics"] = set()  # Those with writes that the disk has not taken yet.


def write_backlog() -> None:
    """Tries once more to write what the disk has refused, as the process ends. Raises `NotSaved` if that fails."""
    for metrics in tuple(_with_backlog):
        if error := metrics.flush():
            raise NotSaved(
                f"The last metrics could not be written to {metrics.folder}: {error.strerror}. Free some space."
            )


def read_rows(path: Path) -> list[Row]:
    """Returns the rows of a metrics file, or none if it is missing."""
    return parse_rows(path.read_bytes() if path.exists() else b"")


def parse_rows(data: bytes) -> list[Row]:
    """Returns the whole rows among JSON lines. A hard kill can tear the last one."""
    rows = []
    for line in data.splitlines():
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and "env_steps" in row]


def read_returns(root: Path, has_eval: bool) -> list[Row]:
    """Returns a run's rows of eval. Without eval, the collectors' returns stand in, with `from_collectors` set."""
    rows = read_rows(root / "eval" / "metrics.jsonl")
    env = EnvDescription.stored(root)
    has_eval_role = has_eval and not (env and env.is_external)
    has_greedy_clients = rows and rows[-1].get("from_clients")
    if not (has_eval_role or has_greedy_clients):
        rows = read_rows(root / "train" / "metrics.jsonl")
        rows = [
            {name.removeprefix("collect/"): x for name, x in row.items()} | {"from_collectors": True} for row in rows
        ]
    return [row for row in rows if "return_mean" in row]


def has_team_return(rows: list[Row]) -> bool:
    """Returns whether the team's return is worth showing, which it is not in a zero-sum game or against opponents."""
    return any("rating" not in row and abs(row.get("team_return_mean", 0)) > 1e-6 for row in rows)


def _histogram(values: np.ndarray) -> dict[str, Any]:
    """Returns the tensor that TensorBoard takes: each bucket's left edge, right edge and count."""
    if values.min() == values.max():
        buckets = np.array([[values[0], values[0], values.size]], np.float64)
    else:
        counts, edges = np.histogram(values.astype(np.float64), _BUCKETS)
        buckets = np.stack([edges[:-1], edges[1:], counts], 1)
    shape = {"dim": [{"size": size} for size in buckets.shape]}
    return {"dtype": DTYPES["float64"], "tensor_shape": shape, "double_val": buckets.ravel().tolist()}


def _as_lines(rows: Iterable[Row]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _append_event(path: Path, event: Any) -> None:
    """Adds an event to a TensorBoard file, after the file's header if it is new."""
    is_new = not (path.exists() and path.stat().st_size)
    events = [Event(wall_time=event.wall_time, file_version="brain.Event:2"), event] if is_new else [event]
    append(path, b"".join(as_record(one.SerializeToString()) for one in events))


def _new_events_name() -> str:
    return f"events.out.tfevents.{time.time_ns() // 1000}.{os.getpid()}"


class Averages:
    """Averages named values between one row and the next."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._counts: dict[str, float] = collections.defaultdict(float)

    def add(self, sums: Mapping[str, float], count: float = 1) -> None:
        """Adds values that are each a sum over `count` samples."""
        for name, value in sums.items():
            self._sums[name] += value
            self._counts[name] += count

    def take(self) -> dict[str, float]:
        """Returns the means, and starts afresh."""
        means = {name: value / self._counts[name] for name, value in self._sums.items() if self._counts[name]}
        self._sums.clear()
        self._counts.clear()
        return means


class Metrics:
    """Writes one role's rows. What a full disk refuses waits in memory, and is written in order once there is room."""

    def __init__(self, folder: Path, tag_prefix: str = "") -> None:
        self.folder = folder
        self._tag_prefix = tag_prefix
        self._path = folder / "metrics.jsonl"
        self._events: dict[str, str] = collections.defaultdict(_new_events_name)  # By policy.
        self._backlog: collections.deque[Callable[[], None]] = collections.deque()
        self._flushing = threading.Lock()

    def write(self, policy: str, clock: Clock, values: Mapping[str, Any]) -> None:
        """Writes a row to `metrics.jsonl`, to TensorBoard and to this process's listeners."""
        # JSON has no NaN.
        values = {name: x for name, x in values.items() if not isinstance(x, float) or math.isfinite(x)}
        row = {"time": time.time(), "policy": policy, "env_steps": clock.env_steps, "train_steps": clock.train_steps}
        row |= values | {"format": FORMAT}
        self._submit(append, self._path, _as_lines([row]))
        tagged = {self._tag(name): value for name, value in values.items() if is_number(value)}
        tagged["progress/updates"] = clock.train_steps
        scalars = [{"tag": tag, "simple_value": value} for tag, value in tagged.items()]
        self._event(policy, clock.env_steps, summary={"value": scalars})
        tell_listeners(self.folder.name, row)

    def write_histograms(self, policy: str, arrays: Mapping[str, np.ndarray], env_steps: int) -> None:
        """Writes a histogram of each array's finite values to TensorBoard."""
        metadata = {"plugin_data": {"plugin_name": "histograms"}}
        values = [
            {"tag": self._tag(name), "metadata": metadata, "tensor": _histogram(finite)}
            for name, array in arrays.items()
            if (finite := array[np.isfinite(array)]).size
        ]
        self._event(policy, env_steps, summary={"value": values})

    def write_text(self, policy: str, tag: str, text: str, env_steps: int) -> None:
        """Writes text to TensorBoard, as a code block."""
        block = "".join(f"    {line}\n" for line in text.splitlines())
        value = {
            "tag": tag,
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": STRING_DTYPE, "string_val": [block.encode()]},
        }
        self._event(policy, env_steps, summary={"value": [value]})

    def write_gif(self, policy: str, tag: str, gif: bytes, width: int, height: int, env_steps: int) -> None:
        """Writes a video to TensorBoard, and to the policy's `videos` folder."""
        image = {"width": width, "height": height, "colorspace": 3, "encoded_image_string": gif}
        self._event(policy, env_steps, summary={"value": [{"tag": self._tag_prefix + tag, "image": image}]})
        self._submit(write_bytes, self.folder / policy / "videos" / f"{env_steps}.{quote(tag, '')}.gif", gif)

    def last_generation(self, policy: str) -> int:
        """Returns the highest generation in a policy's rows, or 0."""
        return max((row.get("generation", 0) for row in read_rows(self._path) if row["policy"] == policy), default=0)

    def rewind(self, policy: str, env_steps: int, generation: int) -> None:
        """Moves what earlier generations logged beyond `env_steps` to `abandoned.jsonl`, as that work was lost."""
        self._events.pop(policy, None)
        self._submit(self._rewind, policy, env_steps, generation, self.folder / policy / self._events[policy])

    def flush(self) -> OSError | None:
        """Does the writes that wait. Returns the error that stopped it, if any."""
        with self._flushing:
            try:
                with briefly_locked(self.folder):
                    while self._backlog:
                        self._backlog[0]()
                        self._backlog.popleft()
            except OSError as error:
                if self not in _with_backlog:
                    log.warning(f"cannot write metrics to {self.folder}: {error.strerror}. They wait until it can.")
                _with_backlog.add(self)
                return error
            _with_backlog.discard(self)
            return None

    def _submit(self, write: Callable[..., None], *arguments: Any) -> None:
        """Calls `write`, now or once the disk has room. It must be safe to call again after an `OSError`."""
        self._backlog.append(functools.partial(write, *arguments))
        self.flush()

    def _rewind(self, policy: str, env_steps: int, generation: int, events: Path) -> None:
        kept: list[Row] = []
        lost: list[Row] = []
        for row in read_rows(self._path):
            is_beyond = row["policy"] == policy and row["env_steps"] > env_steps
            is_lost = is_beyond and row.get("generation", 0) < generation
            (lost if is_lost else kept).append(row)
        if lost:
            abandoned = self.folder / "abandoned.jsonl"
            earlier = read_rows(abandoned)
            append(abandoned, _as_lines(row for row in lost if row not in earlier))
            self._rewind_events(env_steps, events)
        write_bytes(self._path, _as_lines(kept))

    def _rewind_events(self, env_steps: int, events: Path) -> None:
        """Removes the events beyond `env_steps` from TensorBoard, in the two ways that it needs.

        One that is running drops what follows a second session start. Its faster loader needs the files rewritten.
        """
        for path in events.parent.glob("events.out.tfevents.*"):
            with replacing(path) as new, path.open("rb") as old, contextlib.suppress(ValueError):  # At its end.
                while True:
                    record = read_record(old)
                    if Event.FromString(record).step <= env_steps:
                        new.write(as_record(record))
        start = Event(wall_time=time.time(), step=env_steps + 1, session_log={"status": SESSION_START})
        for _ in range(2):
            _append_event(events, start)

    def _tag(self, name: str) -> str:
        """Returns a metric's name in TensorBoard."""
        tag = self._tag_prefix + name
        return _TAGS.get(tag, tag if "/" in tag else f"other/{tag}")

    def _event(self, policy: str, step: int, **content: Any) -> None:
        event = Event(wall_time=time.time(), step=step, **content)
        self._submit(_append_event, self.folder / policy / self._events[policy], event)


class Tail:
    """Follows the rows that a run's roles write, from another process.

    It gives each row once, although a role that restarts replaces its file.
    """

    def __init__(self, root: Path) -> None:
        self._paths = {role: root / role / "metrics.jsonl" for role in ROLES}
        self._files: dict[str, IO[bytes]] = {}
        self._seen: set[tuple[str, float, str]] = set()

    def read(self) -> list[tuple[str, Row]]:
        """Returns the new rows with their roles, oldest first."""
        found = []
        for role in ROLES:
            for row in parse_rows(self._new_lines(role)):
                if self.mark(role, row):
                    found.append((role, row))
        return sorted(found, key=lambda entry: entry[1]["time"])

    def mark(self, role: str, row: Row) -> bool:
        """Keeps `read` from giving this row again, and returns whether it was new."""
        key = role, row["time"], row["policy"]
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def close(self) -> None:
        """Closes the files."""
        for file in self._files.values():
            file.close()

    def _new_lines(self, role: str) -> bytes:
        """Returns the whole lines that a role's file has gained, or all of them if it has been replaced."""
        old = self._files.get(role)
        data = b""
        try:
            is_replaced = not (old and os.path.samestat(os.fstat(old.fileno()), self._paths[role].stat()))
            if is_replaced:
                self._files[role] = self._paths[role].open("rb")
        except FileNotFoundError:
            return b""
        if old and is_replaced:  # Its last rows may not be in the new one.
            with old:
                data = old.read() + b"\n"
        lines, _, unfinished = self._files[role].read().rpartition(b"\n")
        self._files[role].seek(-len(unfinished), os.SEEK_CUR)
        return data + lines
