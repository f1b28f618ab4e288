"""Writes a role's metrics as JSON lines and as TensorBoard events."""

import collections
import contextlib
import errno
import io
import json
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from distrl.core.algorithm import Clock
from distrl.runtime.files import in_turn, write_text

FORMAT = 1

log = logging.getLogger(__name__)


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The whole rows of a metrics file. A hard kill can tear the last one."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return [row for row in rows if isinstance(row, dict) and "env_steps" in row]


class Averages:
    """Means of named values since the last row."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._counts: dict[str, float] = collections.defaultdict(float)

    def add(self, sums: Mapping[str, float], count: float = 1) -> None:
        for name, value in sums.items():
            self._sums[name] += value
            self._counts[name] += count

    def take(self) -> dict[str, float]:
        means = {name: value / self._counts[name] for name, value in self._sums.items() if self._counts[name]}
        self._sums.clear()
        self._counts.clear()
        return means


class Metrics:
    """A full disk costs rows, never the run."""

    def __init__(self, folder: Path, tag_prefix: str = "") -> None:
        self._folder, self._tag_prefix = folder, tag_prefix
        self._path = folder / "metrics.jsonl"
        self._events = f"events.out.tfevents.{time.time_ns() // 1000}.{os.getpid()}"
        self._failing = False

    def write(self, policy: str, clock: Clock, values: Mapping[str, Any]) -> None:
        # JSON has no NaN.
        values = {name: value for name, value in values.items() if math.isfinite(value)}
        row = {"time": time.time(), "policy": policy, "env_steps": clock.env_steps, "train_steps": clock.train_steps}
        with self._in_turn():
            self._append(self._path, json.dumps(row | values | {"format": FORMAT}).encode() + b"\n")
        scalars = [
            {"tag": self._tag_prefix + name, "simple_value": value}
            for name, value in values.items()
            if not isinstance(value, bool)
        ]
        self._event(policy, clock.env_steps, summary={"value": scalars})

    def write_text(self, policy: str, tag: str, text: str, env_steps: int) -> None:
        block = "".join(f"    {line}\n" for line in text.splitlines())
        value = {
            "tag": tag,
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": "DT_STRING", "string_val": [block.encode()]},
        }
        self._event(policy, env_steps, summary={"value": [value]})

    def write_gif(self, policy: str, tag: str, gif: bytes, width: int, height: int, env_steps: int) -> None:
        image = {"width": width, "height": height, "colorspace": 3, "encoded_image_string": gif}
        self._event(policy, env_steps, summary={"value": [{"tag": self._tag_prefix + tag, "image": image}]})

    def last_generation(self, policy: str) -> int:
        return max((row.get("generation", 0) for row in read_rows(self._path) if row["policy"] == policy), default=0)

    def rewind(self, policy: str, env_steps: int, generation: int) -> None:
        """Sets aside what earlier generations logged beyond `env_steps`: that work was lost, and will be done again."""
        kept: list[str] = []
        lost: list[str] = []
        with self._in_turn():
            for row in read_rows(self._path):
                beyond = row["policy"] == policy and row["env_steps"] > env_steps
                (lost if beyond and row.get("generation", 0) < generation else kept).append(json.dumps(row) + "\n")
            if lost:
                self._append(self._folder / "abandoned.jsonl", "".join(lost).encode())
                self._event(policy, env_steps + 1, session_log={"status": "START"})  # TensorBoard drops later steps.
            try:
                write_text(self._path, "".join(kept))
            except OSError as error:
                self._warn(error)

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # Writing will fail too, and say so.
                stack.enter_context(in_turn(self._folder))
            yield

    def _event(self, policy: str, step: int, **content: Any) -> None:
        path = self._folder / policy / self._events
        events = [event_pb2.Event(wall_time=time.time(), step=step, **content)]
        if not path.exists():
            events.insert(0, event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2"))
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        self._append(path, records.getvalue())

    def _append(self, path: Path, data: bytes) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab", buffering=0) as file:
                end = file.tell()
                if file.write(data) < len(data):
                    file.truncate(end)
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            self._warn(error)

    def _warn(self, error: OSError) -> None:
        if not self._failing:
            log.warning(f"cannot write metrics to {self._folder}: {error.strerror}. The run goes on without them.")
        self._failing = True
