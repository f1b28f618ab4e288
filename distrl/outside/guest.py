"""One client, from the collector's side: its requests are checked here, so that a bad one harms nobody else."""

import math
import threading
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.types import FIRST, LAST, MID
from distrl.envs.batch import AGENT
from distrl.envs.external import ClientEnvs, Rows
from distrl.envs.spaces import EnvError, conform
from distrl.outside.protocol import START, STEP, TERMINATED, TRUNCATED, Reply, Request, as_array, fields_of, welcome
from distrl.outside.streams import Stream

_STEP_TYPES = {START: FIRST, STEP: MID, TERMINATED: LAST, TRUNCATED: LAST}


class Guest:
    def __init__(self, stream: Stream, batch: ClientEnvs, envs: list[int]) -> None:
        self._stream, self._batch, self._envs = stream, batch, envs
        self._observation, self._action = fields_of(batch.spaces[AGENT])
        self._latest: list[int | None] = [None] * len(envs)  # The step type of each env's latest row.
        self._looks: int | None = None  # How often its request has been found unanswered.
        self._lock = threading.Lock()
        stream.on_message = self._hear
        self._reply(welcome(batch.spaces[AGENT]))

    def say_if_late(self, word: bytes) -> None:
        with self._lock:
            if self._looks is not None:
                self._looks += 1
                if self._looks > 1:
                    self._stream.send(word, then_read=False)

    def leave(self) -> None:
        self._batch.lose(self._envs, are_free=True)

    def _hear(self, data: bytes) -> None:
        self._looks = 0
        try:
            self._take(Request.FromString(data))
        except (EnvError, ConfigError, DecodeError) as error:
            self._reply(Reply(error=f"{error!s:.2000}"))

    def _take(self, request: Any) -> None:
        places, kinds, rewards = self._steps(request)
        observation, info = self._arrays(request, len(places)), self._info(request, len(places))
        abandoned, step_types = [], []
        resumed: list[int] = []
        only_ends: list[int] = []
        own_rewards = list(request.own_rewards)
        for row, (place, kind) in enumerate(zip(places, kinds, strict=True)):
            step_type, latest = _STEP_TYPES[kind], self._latest[place]
            self._latest[place] = step_type
            if step_type == FIRST and latest in (FIRST, MID):
                abandoned.append(self._envs[place])
            elif step_type != FIRST and latest is None:  # Its episode began with an earlier collector.
                (resumed if step_type == MID else only_ends).append(self._envs[place])
                step_type = FIRST
            if step_type == FIRST:
                rewards[row], kinds[row] = 0.0, START
                if own_rewards:
                    own_rewards[row] = 0.0
            step_types.append(step_type)
        if abandoned:
            self._batch.lose(abandoned)
        envs, discounts = [self._envs[place] for place in places], [float(kind != TERMINATED) for kind in kinds]
        rows = Rows(envs, step_types, rewards, discounts, observation, info, own_rewards, resumed, self._answer)
        self._batch.submit(rows)
        if only_ends:
            self._batch.lose(only_ends)

    def _steps(self, request: Any) -> tuple[list[int], list[int], list[float]]:
        places = list(request.envs) or list(range(len(self._envs)))
        kinds, rewards, count = list(request.kinds), list(request.rewards), len(places)
        if max(places) >= len(self._envs) or len(set(places)) < count:
            raise EnvError(f"envs must name each env once at most, from 0 to {len(self._envs) - 1}: {places!s:.200}.")
        if len(kinds) != count or len(rewards) != count or len(request.own_rewards) not in (0, count):
            raise EnvError(
                f"kinds has {len(kinds)} values and rewards has {len(rewards)}. Give one for each env: {count}."
            )
        if not all(map(math.isfinite, (*rewards, *request.own_rewards))):
            raise EnvError("The reward is NaN or infinite, or too large for float32.")
        for place, kind in zip(places, kinds, strict=True):
            if kind not in _STEP_TYPES:
                raise EnvError(f"kinds has {kind}, which is no Kind.")
            if kind != START and self._latest[place] == LAST:
                raise EnvError(f"The episode of env {place} has ended. Start another.")
        return places, kinds, rewards

    def _arrays(self, request: Any, count: int) -> list[np.ndarray]:
        given, specs, arrays = {field.name: field.data for field in request.observation}, self._observation.specs, []
        for name in given.keys() - specs.keys():
            raise EnvError(f"The observation has no field {name!r:.200}.{did_you_mean(name[:200], specs)}")
        for name, spec in specs.items():
            size = count * spec.size * spec.dtype.itemsize
            if len(given.get(name, b"")) != size:
                found = f"has {len(given[name])} bytes" if name in given else "is missing"
                raise EnvError(f"{name} {found}, but needs {size} bytes: {spec.dtype} of shape {(count, *spec.shape)}.")
            arrays.append(conform(spec, as_array(spec, given[name]), count, name))
        return arrays

    def _info(self, request: Any, count: int) -> dict[str, np.ndarray]:
        info = {name: np.full(count, np.nan) for name in self._batch.info_names}
        for field in request.info if info else ():
            if len(field.data) != 8 * count:
                raise EnvError(
                    f"info {field.name!r:.200} has {len(field.data)} bytes, but needs a float64 for each env."
                )
            if field.name in info:
                info[field.name] = np.frombuffer(field.data)
        return info

    def _answer(self, actions: list[np.ndarray]) -> None:
        self._reply(Reply(action=self._action.encode(actions)))

    def _reply(self, reply: Any) -> None:
        with self._lock:
            self._looks = None
            self._stream.send(reply.SerializeToString(), then_read=True)
