"""Opens the policy in a run's folder."""

import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distrl.config.bindings import own_gin_state
from distrl.config.gin_config import bind_part
from distrl.config.gin_files import read_statements
from distrl.config.policies import ALGORITHM_KEYS, build_policy
from distrl.config.python_objects import advising
from distrl.core import nests
from distrl.core.algorithm import Algorithm, Policy
from distrl.core.errors import ConfigError, did_you_mean, differences
from distrl.core.files import local_path
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.core.types import Weights
from distrl.envs.spaces import EnvError, conform_batch, stack, unstack
from distrl.envs.wrapping import wrap
from distrl.networks.actor import Actor, acting_spaces
from distrl.population.lineups import MAIN
from distrl.population.policies import best_match
from distrl.saving import checkpoints
from distrl.saving.checkpoints import Checkpoint, Checkpoints, default_policy, saved_policies
from distrl.saving.upgrades import upgraded_weights

REBUILDING = (
    "Pass the run's algorithm to distrl.load_policy(..., algorithm=...), or use the SavedModel in its policies/ "
    "folder. For commands to find your code, define it at the top level of a module in this folder. A script "
    'needs an if __name__ == "__main__": guard.'
)

log = logging.getLogger(__name__)

Wrappers = Callable[[], contextlib.AbstractContextManager[Sequence[Callable]]]


class TrainedPolicy:
    """A policy in the env's own observations and actions. `wrappers` gives those of its run."""

    def __init__(
        self, policy: Policy, weights: Weights, wrappers: Wrappers = lambda: contextlib.nullcontext(())
    ) -> None:
        self._policy, self._weights, self._wrappers = policy, weights, wrappers
        self._seen = acting_spaces(policy)
        self._actors: dict[bool, Actor] = {}
        self._state: Nest = None  # Until the first step, when the size of the batch shows.
        if policy.needs_tensorflow:
            # Stock agents are built on first use, from gin bindings that hold only now.
            self._actor(greedy=True).act(self._seen.zero_observation(1), policy.initial_state(1), 1)

    def reset(self, rows: Any = None) -> None:
        """Forgets the episode so far. Call it whenever the env is reset. `rows` is a mask or indices of a batch."""
        if rows is None or self._state is None:
            self._state = None
            return
        self._state = nests.map_leaves(np.array, self._state)
        for leaf in nests.leaves(self._state):
            try:
                leaf[np.asarray(rows) if np.size(rows) else []] = 0
            except IndexError:
                raise IndexError(
                    f"The policy remembers a batch of {len(leaf)}, and reset() got {rows!r}. Pass as many booleans, "
                    "or indices into that batch, or nothing to forget it all."
                ) from None

    def act(self, observation: Any, greedy: bool = True) -> Any:
        """The action to pass to `env.step`. Unless `greedy`, it is drawn as a collector would draw it."""
        return unstack(self._act(_checked(stack, self._seen, [observation]), greedy))[0]

    def act_batch(self, observations: Any, greedy: bool = True) -> Any:
        """As `act`, with a leading batch axis on every field, as a vector env has. Each row has a memory of its own."""
        return self._act(_checked(conform_batch, self._seen, observations), greedy)

    def value(self, observation: Any) -> float:
        """The discounted return that the policy expects from here. It leaves the policy's memory as it is."""
        batch = _checked(stack, self._policy.spaces, [observation])
        return float(self._actor(greedy=True).value(batch, self._state_for(1))[0])

    def wrap(self, env: Any) -> Any:
        """Puts the run's `Experiment.wrappers` around a bare env."""
        with self._wrappers() as wrappers:
            return wrap(wrappers, env)

    def _actor(self, greedy: bool) -> Actor:
        if greedy not in self._actors:
            self._actors[greedy] = Actor(self._policy, greedy, any_batch=True)
            self._actors[greedy].load(self._weights)
        return self._actors[greedy]

    def _act(self, batch: Nest, greedy: bool) -> Nest:
        sizes = {len(leaf) for leaf in nests.leaves(batch)}
        if len(sizes) > 1:
            raise ValueError(f"Every field needs the same batch size, but these have {sorted(sizes)}.")
        actor, size = self._actor(bool(greedy)), sizes.pop()
        step = actor.act(batch, self._state_for(size), size)
        self._state = step.state
        return actor.to_env(step.action)

    def _state_for(self, size: int) -> Nest:
        if self._state is None:
            return self._policy.initial_state(size)
        for leaf in nests.leaves(self._state):
            if len(leaf) != size:
                raise ValueError(f"The policy remembers a batch of {len(leaf)}, and got {size}. Call reset() first.")
        return self._state


def _checked(convert: Callable[[Nest, Any, str], Nest], spaces: Spaces, observations: Any) -> Nest:
    try:
        return convert(spaces.observation, observations, "observation")
    except EnvError as error:
        advice = "Pass an observation alone, without its info, from the wrapped env."
        if isinstance(spaces.observation, dict):
            advice += f" This call takes a dict with {', '.join(spaces.observation)}."
        raise ValueError(f"{error} {advice}") from None


def load_policy(
    root_dir: str | os.PathLike[str],
    policy: str | None = None,
    *,
    checkpoint: str | int = "latest",
    algorithm: Algorithm | None = None,
) -> TrainedPolicy:
    """Loads a policy from a checkpoint. It needs neither a server nor the env.

    Args:
        root_dir: The folder of a run, or of its learner.
        policy: Which policy, if the run has several. The default is the one that trained, or a population's best.
        checkpoint: `"latest"`, `"best"`, or a checkpoint's env steps.
        algorithm: The one that it was trained with. It is needed only if `config.gin` cannot say it.
    """
    root = local_path(root_dir, "root_dir")
    found = find_checkpoint(root, policy, str(checkpoint))[1]
    if not (found.clock.env_steps or found.frozen or found.origin):
        log.warning(f"This checkpoint of {root} is from before the first step, so the policy is untrained.")
    statements = read_statements([root / "config.gin"], [])

    @contextlib.contextmanager
    def wrappers() -> Iterator[Sequence[Callable]]:
        with own_gin_state(), advising("Apply the run's wrappers yourself."):
            yield bind_part(statements, "Experiment.wrappers")[0] or ()

    with rebuilt(root, found, algorithm) as networks:
        return TrainedPolicy(networks, fitted(found, networks, algorithm is not None).weights, wrappers)


def find_checkpoint(root: Path, policy: str | None = None, which: str = "latest") -> tuple[str, Checkpoint]:
    """A policy's name and its checkpoint. `which` is `latest`, `best` or a number of env steps."""
    names = saved_policies(root)
    if not names or not (root / "config.gin").is_file():
        if (root / "logs").is_dir() or (root / "train").is_dir():
            raise ConfigError(f"{root} holds no trained policy yet. Wait for the learner to start, or resume the run.")
        if (root / "best").is_symlink():
            raise ConfigError(f"{root} holds a sweep. Its best run is {root / 'best'}.")
        raise ConfigError(f"{root} holds no trained policy. Pass the --root_dir of `distrl run` or of distrl-train.")
    if policy is not None and policy not in names:
        raise ConfigError(f"{root} has no policy {policy!r}; it has {', '.join(names)}.{did_you_mean(policy, names)}")
    name = policy or default_policy(root, which)
    store = Checkpoints(root, name)
    checkpoint = store.latest() if which == "latest" else None
    if checkpoint:
        return name, checkpoint
    paths = {str(int(path.stem)): path for path in store.paths()} | {"best": store.best}
    path = paths.get(re.sub(r"^0+(?=\d)|[_,]", "", which))
    if not path or not path.is_file():
        choices = ", ".join(["latest", *(key for key, other in paths.items() if other.is_file())])
        raise ConfigError(f"{store.folder} has no checkpoint {which!r}. Choose from: {choices}.")
    return name, checkpoints.read(path)


@contextlib.contextmanager
def rebuilt(root: Path, checkpoint: Checkpoint, algorithm: Algorithm | None = None) -> Iterator[Policy]:
    """The checkpoint's networks, without the env. Their gin bindings hold inside the block."""
    spaces, base = Spaces.from_json(checkpoint.spaces), checkpoint.base or MAIN
    with own_gin_state():
        if algorithm:
            policy = build_policy(algorithm, spaces, base, None)
        else:
            statements = read_statements([root / "config.gin"], [])
            with advising(REBUILDING):
                default, by_policy = bind_part(statements, *ALGORITHM_KEYS)
            policy = build_policy(best_match(by_policy, base) or default, spaces, base, statements)
        yield policy


def fitted(checkpoint: Checkpoint, policy: Policy, is_passed: bool = False) -> Checkpoint:
    """The checkpoint with weights that `policy` takes. Its algorithm is from `config.gin`, unless it `is_passed`."""
    blank = policy.initial_weights(np.random.default_rng(0))
    weights = upgraded_weights(checkpoint, blank)
    ours, theirs = ({name: np.shape(x) for name, x in arrays.items()} for arrays in (blank, weights))
    found = "; ".join(differences(ours, theirs, "in the checkpoint")[:3])
    if found and is_passed:
        raise ConfigError(f"The algorithm does not fit: {found}. Pass the one that trained.")
    if found:
        raise ConfigError(
            f"The network that config.gin describes does not fit the checkpoint: {found}. "
            "Put back the settings and the code of the networks that it trained with."
        )
    return dataclasses.replace(checkpoint, weights=weights)
