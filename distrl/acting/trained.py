"""Opens the policy in a run's folder."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrl.config import gin_config
from distrl.config.bindings import own_gin_state, resolve_available, used_by
from distrl.config.gin_files import read_statements
from distrl.core import nests
from distrl.core.algorithm import Policy
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.specs import Spaces
from distrl.core.types import Weights
from distrl.envs.spaces import EnvError, stack, unstack
from distrl.networks.actor import Actor
from distrl.population.lineups import MAIN
from distrl.saving import checkpoints
from distrl.saving.checkpoints import Checkpoint, Checkpoints, default_policy, saved_policies


class TrainedPolicy:
    """A greedy policy for one env, in the env's own observations and actions."""

    def __init__(self, policy: Policy, weights: Weights) -> None:
        self._actor = Actor(policy, greedy=True)
        self._actor.load(weights)
        self.reset()
        if policy.needs_tensorflow:
            # Keras layers and stock agents are built on first use, from gin bindings that hold only now.
            self._actor.act(policy.spaces.zero_observation(1), self._state, 1)

    def reset(self) -> None:
        """Forgets the episode so far. Call it whenever the env is reset."""
        self._state = self._actor.policy.initial_state(1)

    def act(self, observation: Any) -> Any:
        """The action to pass to `env.step`."""
        step = self._actor.act(self._as_batch(observation), self._state, 1)
        self._state = step.state
        return unstack(self._actor.to_env(step.action))[0]

    def value(self, observation: Any) -> float:
        """The discounted return that the policy expects from here. It leaves the policy's memory as it is."""
        return float(self._actor.value(self._as_batch(observation), self._state)[0])

    def _as_batch(self, observation: Any) -> nests.Nest:
        try:
            return stack(self._actor.policy.spaces.observation, [observation], "observation")
        except EnvError as error:
            raise ValueError(str(error)) from None


def load_policy(root_dir: str | os.PathLike[str], policy: str | None = None) -> TrainedPolicy:
    """Loads a policy from its newest checkpoint. It needs neither a server nor the env.

    Args:
        root_dir: The folder of a run, or of its learner.
        policy: Which policy, if the run has several. The default is the one that trained, or a population's best.
    """
    root = Path(root_dir).expanduser()
    checkpoint = find_checkpoint(root, policy)[1]
    with rebuilt(root, checkpoint) as networks:
        return TrainedPolicy(networks, checkpoint.weights)


def find_checkpoint(root: Path, policy: str | None = None, which: str = "latest") -> tuple[str, Checkpoint]:
    """A policy's name and its checkpoint. `which` is `latest`, `best` or a number of env steps."""
    names = saved_policies(root)
    if not names or not (root / "config.gin").is_file():
        if (root / "logs").is_dir() or (root / "train").is_dir():
            raise ConfigError(f"{root} holds no trained policy yet. Wait for the learner to start, or resume the run.")
        raise ConfigError(f"{root} holds no trained policy. Pass the --root_dir of `distrl run` or of distrl-train.")
    if policy is not None and policy not in names:
        raise ConfigError(f"{root} has no policy {policy!r}; it has {', '.join(names)}.{did_you_mean(policy, names)}")
    store = Checkpoints(root, name := policy or default_policy(root, which))
    if which == "latest" and (checkpoint := store.latest()):
        return name, checkpoint
    paths = {str(int(path.stem)): path for path in store.paths()} | {"best": store.best}
    if not (path := paths.get(re.sub(r"^0+(?=\d)|[_,]", "", which))) or not path.is_file():
        choices = ", ".join(["latest", *(key for key, other in paths.items() if other.is_file())])
        raise ConfigError(f"{store.folder} has no checkpoint {which!r}. Choose from: {choices}.")
    return name, checkpoints.read(path)


@contextlib.contextmanager
def rebuilt(root: Path, checkpoint: Checkpoint) -> Iterator[Policy]:
    """The checkpoint's networks, without the env. Their gin bindings hold inside the block."""
    with own_gin_state():
        keys = ["Experiment.algorithm", "Policies.algorithms"]
        resolved = resolve_available(used_by(keys, read_statements([root / "config.gin"], [])))
        yield gin_config.bind_algorithm(resolved, checkpoint.base or MAIN).policy(Spaces.from_json(checkpoint.spaces))
