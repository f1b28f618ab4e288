"""`distrl.load_policy`: finds a checkpoint in a run's folder, and rebuilds its policy without the env."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from distrl.acting.exports import FILE_FORMATS, write_file
from distrl.config.build import ALGORITHM_KEYS, build_policy
from distrl.config.gin.python_objects import advising, held_objects, hold
from distrl.config.gin.resolve import own_gin_state
from distrl.config.gin.statements import Import, Statement, read_statements, used_by
from distrl.config.python import changes, pickling
from distrl.config.run_settings import bind_part
from distrl.core import nests
from distrl.core.algorithm import Algorithm, Policy, acting_spaces, framework_of
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.lazy import is_whole_install
from distrl.core.nests import Nest
from distrl.core.specs import Spaces, Spec
from distrl.core.tensors import device_of, to_numpy, to_tensors
from distrl.core.types import Weights
from distrl.envs.overrides import checked_actions
from distrl.envs.spaces import EnvError, conform_batch, stack, to_gymnasium, unstack
from distrl.envs.tensors import with_arrays
from distrl.envs.wrappers.apply import wrap
from distrl.networks.actor import Actor
from distrl.population.policies import MAIN, best_match
from distrl.saving import checkpoints, records
from distrl.saving.checkpoints import Checkpoint, Checkpoints, default_policy, saved_policies
from distrl.saving.migrations import upgraded_weights
from distrl.system.files import local_path

REBUILDING = (
    "Pass the run's algorithm to distrl.load_policy(..., algorithm=...), whose policy can act and export, or use any "
    "SavedModel in its policies/ folder. For commands to find your code, define it at the top level of a module in "
    'this folder. A script needs an if __name__ == "__main__": guard.'
)

Wrappers = Callable[[], contextlib.AbstractContextManager[Sequence[Callable]]]  # Their gin bindings hold inside.


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """What makes a run's networks and wrappers, in any process and without the run's folder."""

    statements: Sequence[Statement]
    spaces: dict[str, Any]
    base: str  # The name under which the config sets the policy's algorithm.
    algorithm: Algorithm | None = None  # In place of the config's.

    @classmethod
    def of(cls, root: Path, checkpoint: Checkpoint, algorithm: Algorithm | None) -> "_Recipe":
        """Returns the recipe of a checkpoint in the run at `root`."""
        return cls(read_statements([root / "config.gin"], []), checkpoint.spaces, checkpoint.base or MAIN, algorithm)

    @contextlib.contextmanager
    def networks(self) -> Iterator[Policy]:
        """Yields the policy's networks. Their gin bindings hold inside the block."""
        spaces = Spaces.from_json(self.spaces)
        with own_gin_state():
            if self.algorithm:
                policy = build_policy(self.algorithm, spaces, self.base, None)
            else:
                with advising(REBUILDING):
                    default, by_policy = self._bound(*ALGORITHM_KEYS)
                policy = build_policy(best_match(by_policy, self.base) or default, spaces, self.base, self.statements)
            yield policy

    @contextlib.contextmanager
    def wrappers(self) -> Iterator[Sequence[Callable]]:
        """Yields the run's wrappers. Their gin bindings hold inside the block."""
        with own_gin_state(), advising("Apply the run's wrappers yourself."):
            yield self._bound("Experiment.wrappers")[0] or ()

    def _bound(self, *keys: str) -> list[Any]:
        """Returns the values that the config binds to `keys`."""
        # A config's own imports include the env's, whose changes do not matter here.
        has_imports = any(isinstance(statement, Import) for statement in self.statements)
        with changes.installed(changes.recorded(self.statements, with_digests=not has_imports)) as hook, hook.after():
            return bind_part(self.statements, *keys)

    def held(self) -> dict[str, Any]:
        """Returns the objects that the recipe needs, and that only this process has."""
        keys = ["Experiment.wrappers", *(() if self.algorithm else ALGORITHM_KEYS)]
        return held_objects(used_by(keys, self.statements))


class TrainedPolicy:
    """A policy in the env's own observations and actions. `wrappers` gives those of its run.

    For an observation of torch tensors, the action is tensors on the same device.
    A copy or a pickle has the same weights and memory, and draws its own random actions.
    """

    def __init__(
        self,
        policy: Policy,
        weights: Weights,
        wrappers: Wrappers = lambda: contextlib.nullcontext(()),
        recipe: _Recipe | None = None,
    ) -> None:
        self._weights = weights
        self._wrappers = wrappers
        self._recipe = recipe
        self._state: Nest = None  # Until the first step, when the size of the batch shows.
        self._use(policy)

    def _use(self, policy: Policy) -> None:
        self._networks = policy
        self._pid = os.getpid()
        self._acting_spaces = acting_spaces(policy)
        self._actors: dict[bool, Actor] = {}  # By whether they are greedy.
        if policy.needs_tensorflow:
            # Stock agents are built on first use, from gin bindings that hold only now.
            self._actor(greedy=True).act(self._acting_spaces.zero_observation(1), policy.initial_state(1), 1)

    @property
    def _policy(self) -> Policy:
        """The networks, which are built again after a fork.

        A fork can use neither its parent's TensorFlow nor its engine, and would repeat its random actions.
        """
        if self._pid != os.getpid():
            with self._recipe.networks() if self._recipe else contextlib.nullcontext(self._networks) as networks:
                self._use(networks)
        return self._networks

    def __reduce__(self) -> tuple[Any, ...]:
        source = (self._recipe, self._recipe.held()) if self._recipe else (self._networks, self._wrappers)
        return _copy_of, (pickling.dump(source)[0], self._weights), {"_state": self._state}

    @property
    def observation_space(self) -> gymnasium.Space:
        """The space of the observations that `act` takes."""
        return to_gymnasium(self._acting_spaces.observation)

    @property
    def action_space(self) -> gymnasium.Space:
        """The space of the actions that `act` returns."""
        return to_gymnasium(self._acting_spaces.action)

    def reset(self, rows: Any = None) -> None:
        """Forgets the episode so far. Call it whenever the env is reset. `rows` is a mask or indices of a batch."""
        if rows is None or self._state is None:
            self._state = None
            return
        if leaves := nests.leaves(self._state):
            size = len(leaves[0])
            chosen = _checked_rows(to_numpy(rows), size)
            initial = nests.map_leaves(np.asarray, self._policy.initial_state(size))
            self._state = nests.map_leaves(np.array, self._state)
            nests.put(self._state, chosen, nests.take(initial, chosen))

    def act(self, observation: Any, greedy: bool = True, executed: Any = None) -> Any:
        """Returns the action to pass to `env.step`. Unless `greedy`, it is drawn as a collector would draw it.

        `executed` is the action that was carried out in place of the last one, for a memory that holds that.
        """
        if executed is not None and self._state is not None:
            self._remember(executed)
        (action,) = unstack(self._act(_checked(stack, self._acting_spaces, [observation]), greedy))
        return _like(observation, action)

    def act_batch(self, observations: Any, greedy: bool = True) -> Any:
        """Returns actions for observations with a leading batch axis, as a vector env has. Each row has its memory."""
        return _like(observations, self._act(_checked(conform_batch, self._acting_spaces, observations), greedy))

    def value(self, observation: Any) -> float:
        """Returns the discounted return that the policy expects from here. It leaves the memory as it is."""
        batch = _checked(stack, self._policy.spaces, [observation])
        return float(self._actor(greedy=True).value(batch, self._state_for(1))[0])

    def value_batch(self, observations: Any) -> Any:
        """Returns the `value` of each of the observations, which are as for `act_batch`."""
        batch = _checked(conform_batch, self._policy.spaces, observations)
        return _like(observations, self._actor(greedy=True).value(batch, self._state_for(_batch_size(batch))))

    def probabilities(self, observation: Any) -> Any:
        """Returns the chance of each choice, as `act` draws them unless it is greedy. It leaves the memory as it is.

        The result is nested as the action is. Each array has a last axis of choices, and a continuous part is None.
        """
        spec = self._acting_spaces.action
        if not any(leaf.categorical for leaf in nests.leaves(spec)):
            raise ConfigError(
                "This policy's actions are continuous, so they have no probabilities. Draw some with act."
            )
        batch = _checked(stack, self._acting_spaces, [observation])
        chances = iter(self._actor(greedy=True).probabilities(batch, self._state_for(1)))
        return nests.map_leaves(lambda x: next(chances).reshape(*x.shape, -1) if x.categorical else None, spec)

    def wrap(self, env: Any) -> Any:
        """Puts the run's `Experiment.wrappers` around a bare env. One of tensors becomes one of NumPy arrays."""
        with self._wrappers() as wrappers:
            return wrap(wrappers, with_arrays(env))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the greedy policy to a file that ends in `.onnx`, or in `.pt2` for `torch.export`."""
        out, policy = local_path(path, "path"), self._policy
        if out.suffix not in FILE_FORMATS:
            raise ConfigError(f"path is {str(path)!r}. Name a file that ends in .onnx or .pt2.")
        backend = framework_of(policy) or ("tensorflow" if is_whole_install() else "torch")
        write_file(policy, self._weights, out, FILE_FORMATS[out.suffix], backend)

    def _actor(self, greedy: bool) -> Actor:
        policy = self._policy
        if greedy not in self._actors:
            self._actors[greedy] = Actor(policy, greedy, any_batch=True)
            self._actors[greedy].load(self._weights)
        return self._actors[greedy]

    def _act(self, batch: Nest, greedy: bool) -> Nest:
        size = _batch_size(batch)
        actor = self._actor(bool(greedy))
        step = actor.act(batch, self._state_for(size), size)
        self._state = step.state
        return actor.to_env(step.action)

    def _remember(self, executed: Any) -> None:
        """Takes the action that was carried out in place of the one that `act` last returned."""
        spec = self._acting_spaces.action
        try:
            action = nests.map_leaves(Spec.as_sampled, spec, checked_actions(spec, [executed], "executed action"))
        except EnvError as error:
            raise ValueError(error.about("The")) from None
        self._state = self._actor(greedy=True).after_action(self._state, action)

    def _state_for(self, size: int) -> Nest:
        if self._state is None:
            return self._policy.initial_state(size)
        for leaf in nests.leaves(self._state):
            if len(leaf) != size:
                raise ValueError(f"The policy remembers a batch of {len(leaf)}, and got {size}. Call reset() first.")
        return self._state


def _copy_of(pickled: bytes, weights: Weights) -> TrainedPolicy:
    """Unpickles a policy: from its networks and wrappers, or from its recipe and the objects that this holds."""
    source, more = pickling.load(pickled)
    if not isinstance(source, _Recipe):
        return TrainedPolicy(source, weights, more)
    hold(more)
    with source.networks() as networks:
        return TrainedPolicy(networks, weights, source.wrappers, source)


def _batch_size(batch: Nest) -> int:
    sizes = {len(leaf) for leaf in nests.leaves(batch)}
    if len(sizes) > 1:
        raise ValueError(f"Every field needs the same batch size, but these have {sorted(sizes)}.")
    return sizes.pop()


def _like(observation: Any, action: Nest) -> Any:
    """Returns the action as tensors on the observation's device, if that has tensors."""
    device = device_of(observation)
    return action if device is None else to_tensors(action, device)


def _checked_rows(rows: Any, size: int) -> np.ndarray:
    """Returns a mask or indices as an array. A mask of 0s and 1s would pass for indices, so none may repeat."""
    chosen = np.atleast_1d(list(rows) if isinstance(rows, set) else rows)
    if chosen.dtype == bool:
        fits = chosen.shape == (size,)
    elif chosen.size:
        is_in_range = chosen.dtype.kind in "iu" and chosen.ndim == 1 and -size <= chosen.min() <= chosen.max() < size
        fits = is_in_range and len(set(chosen)) == len(chosen)
    else:
        return np.zeros(0, int)
    if not fits:
        raise IndexError(
            f"The policy remembers a batch of {size}, and reset() got {rows!r}. Pass as many booleans, or distinct "
            f"indices from 0 to {size - 1}, or nothing to forget it all."
        )
    return chosen


def _checked(convert: Callable[[Nest, Any, str], Nest], spaces: Spaces, observations: Any) -> Nest:
    """Returns the caller's observations as a batch, or raises `ValueError` with advice."""
    if device_of(observations) is not None:
        observations = to_numpy(observations)
    try:
        return convert(spaces.observation, observations, "observation")
    except EnvError as error:
        advice = "Pass an observation alone, without its info, from the wrapped env."
        if isinstance(spaces.observation, dict):
            advice += f" This call takes a dict with {', '.join(spaces.observation)}."
        raise ValueError(f"{error.about('The')} {advice}") from None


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
    _, found = find_checkpoint(root, policy, str(checkpoint))
    recipe = _Recipe.of(root, found, algorithm)
    with recipe.networks() as networks:
        weights = fitted(found, networks, is_passed=algorithm is not None).weights
        return TrainedPolicy(networks, weights, recipe.wrappers, recipe)


def find_checkpoint(root: Path, policy: str | None = None, which: str = "latest") -> tuple[str, Checkpoint]:
    """Returns a policy's name and its checkpoint. `which` is `latest`, `best` or a number of env steps."""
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
        is_untrained = not (checkpoint.clock.env_steps or checkpoint.frozen or checkpoint.origin)
        if is_untrained and _is_unfinished(root):
            raise ConfigError(
                f"The latest checkpoint of {root} is from before the first step. Wait for the next save, or resume "
                "the run. For the untrained policy, ask for checkpoint 0."
            )
        return name, checkpoint
    paths = {str(int(path.stem)): path for path in store.paths()} | {"best": store.best}
    path = paths.get(re.sub(r"^0+(?=\d)|[_,]", "", which))  # A number may have leading zeros and separators.
    if not path or not path.is_file():
        choices = ", ".join(["latest", *(key for key, other in paths.items() if other.is_file())])
        raise ConfigError(f"{store.folder} has no checkpoint {which!r}. Choose from: {choices}.")
    return name, checkpoints.read(path)


def _is_unfinished(root: Path) -> bool:
    """Returns whether a run has started in `root` and not finished. One that meets its target at once has no step."""
    with contextlib.suppress(OSError, ValueError):
        return bool(json.loads((root / "summary.json").read_text())["status"] != "finished")
    return (root / records.STARTS_FILE).exists()


def rebuilt(root: Path, checkpoint: Checkpoint) -> contextlib.AbstractContextManager[Policy]:
    """Yields the checkpoint's networks, without the env. Their gin bindings hold inside the block."""
    return _Recipe.of(root, checkpoint, None).networks()


def backends_of(root: Path, checkpoint: Checkpoint) -> tuple[str, ...]:
    """Returns the backends that a run's algorithms do not rule out. The one that it trained with comes first."""
    with own_gin_state(), advising(REBUILDING):
        chosen, default, by_policy = _Recipe.of(root, checkpoint, None)._bound("Runtime.backend", *ALGORITHM_KEYS)
    if any(algorithm and algorithm.needs_torch for algorithm in (default, *(by_policy or {}).values())):
        return ("torch",)
    return ("torch", "tensorflow") if chosen == "torch" else ("tensorflow", "torch")


def fitted(checkpoint: Checkpoint, policy: Policy, is_passed: bool = False) -> Checkpoint:
    """Returns the checkpoint with its weights in the form that `policy` takes. Raises if their shapes do not fit.

    `is_passed` says that the caller has given the algorithm, and not `config.gin`, which changes the advice.
    """
    blank = policy.initial_weights(np.random.default_rng(0))
    weights = upgraded_weights(checkpoint, blank)
    ours = {name: np.shape(array) for name, array in blank.items()}
    theirs = {name: np.shape(array) for name, array in weights.items()}
    found = in_words(differences(ours, theirs), "in the checkpoint", most=3)
    if found and is_passed:
        raise ConfigError(f"The algorithm does not fit: {found}. Pass the one that trained.")
    if found:
        raise ConfigError(
            f"The network that config.gin describes does not fit the checkpoint: {found}. "
            "Put back the settings and the code of the networks that it trained with."
        )
    return dataclasses.replace(checkpoint, weights=weights)
