"""The process in the engine that computes the steps of a light install's `EnginePolicy`."""

import contextlib
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from distrl.cli import environment
from distrl.config.build import algorithm_from
from distrl.core.algorithm import Policy
from distrl.core.errors import ConfigError, RunError
from distrl.core.lazy import set_role_threads
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.core.types import Weights
from distrl.engine.policy import send
from distrl.networks.actor import Actor


class _Policies:
    """The methods that the parent calls. It names each policy by the number that `build` has returned."""

    def __init__(self) -> None:
        self._policies: list[Policy] = []
        self._recipes: list[bytes] = []
        self._actors: dict[tuple[int, bool], Actor] = {}

    def build(self, recipe: bytes, spaces: dict[str, Any]) -> int:
        self._policies.append(algorithm_from(recipe).policy(Spaces.from_json(spaces)))
        self._recipes.append(recipe)
        self._policies[-1].initial_weights(np.random.default_rng(0))  # A stock agent reads its bindings only now.
        return len(self._policies) - 1

    def initial_weights(self, number: int, seed: int) -> Weights:
        algorithm_from(self._recipes[number])  # A Keras layer is made anew, from its own run's bindings.
        return self._policies[number].initial_weights(np.random.default_rng(seed))

    def initial_state(self, number: int, batch: int) -> Nest:
        return self._policies[number].initial_state(batch)

    def start(self, number: int, greedy: bool, seed: int) -> None:
        self._actors[number, greedy] = Actor(self._policies[number], greedy, seed, any_batch=True)

    def load(self, number: int, greedy: bool, weights: Weights) -> None:
        self._actors[number, greedy].load(weights)

    def act(self, number: int, greedy: bool, observation: Nest, state: Nest, batch: int) -> tuple[Any, ...]:
        return tuple(self._actors[number, greedy].act(observation, state, batch))

    def value(self, number: int, observation: Nest, state: Nest) -> np.ndarray:
        return self._actors[number, True].value(observation, state)

    def probabilities(self, number: int, observation: Nest, state: Nest) -> list[np.ndarray]:
        return self._actors[number, True].probabilities(observation, state)

    def after_action(self, number: int, state: Nest, action: Nest) -> Nest:
        actor = self._actors.get((number, False)) or self._actors[number, True]
        return actor.after_action(state, action)


def main() -> None:
    """Answers the parent's calls until it closes the pipe."""
    for number in (signal.SIGINT, signal.SIGTERM):  # The parent may need a last step or two.
        signal.signal(number, signal.SIG_IGN)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    environment.prepare("policy")
    set_role_threads(1, 1)
    pipe = Connection(int(sys.argv[1]))
    policies = _Policies()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, *arguments = pipe.recv()
            try:
                reply = getattr(policies, method)(*arguments)
            except ConfigError as error:
                reply = ConfigError(str(error))
            except Exception:
                reply = RunError(f"The policy failed in the engine:\n{traceback.format_exc()}")
            send(pipe, reply)
    os._exit(0)
