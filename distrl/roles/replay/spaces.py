"""How the server learns the env's spaces: from the first role that brings them, or else from the run's folder."""

import logging
import threading
import time
from pathlib import Path
from typing import Any

from distrl.config.bindings import Resolved
from distrl.config.env_description import EnvDescription, env_settings
from distrl.core.notices import Topic
from distrl.core.stop import Stop

_POLL_SECONDS, _FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS = 0.1, 3.0, 10.0
_START_COLLECTOR = "no collector is connected. Start distrl-collect or distrl-eval"
_NO_SPACES = (
    "it needs the env's spaces, and no collector or eval has brought them. "
    "Start distrl-collect with the same --server and gin flags"
)

log = logging.getLogger(__name__)


class Reception:
    def __init__(self, config: Resolved, has_envs: bool = True) -> None:
        self._advice = _START_COLLECTOR if has_envs else "they come from the dataset. Start distrl-train"
        self._config, self._settings = config, env_settings(config)
        self._offers: list[EnvDescription] = []
        self._arrived = threading.Event()

    def about(self) -> dict[str, Any]:
        """Returns the arguments of a caller's `NotStarted`. A role with another env learns so from them, and leaves."""
        return {"settings": self._settings} | ({} if self._offers else {"waiting": _NO_SPACES})

    def receive(self, data: bytes) -> None:
        """Takes a role's description of its env, if it is the first that fits the config."""
        offer = None if self._offers else EnvDescription.decode(data)
        if offer and offer.settings == self._settings:
            self._take(offer)

    def wait(self, root: Path, stop: Stop) -> EnvDescription:
        for folder in (root, root / "replay"):
            stored = EnvDescription.load(folder, self._config)
            if stored:
                self._take(stored)
        word_due = time.monotonic() + _FIRST_WORD_SECONDS
        while not self._arrived.wait(_POLL_SECONDS):
            stop.check()
            if time.monotonic() > word_due:
                word_due = time.monotonic() + _NEXT_WORD_SECONDS
                advice = f"{self._advice} with the same gin flags"
                words = f"waiting for the env's spaces, which the tables are made from; {advice}."
                log.warning(words, extra={"topic": Topic.WAIT})
        return self._offers[0]

    def _take(self, offer: EnvDescription) -> None:
        self._offers.append(offer)
        self._arrived.set()
