"""Finds the checkpoint that a policy begins from, and refuses one that is not compatible with it.

That is the policy's own newest checkpoint, or the one that `Policies.start_from` names. A `blank` checkpoint is that of
the untrained policy under the present settings, which the stored one is compared with.
"""

import dataclasses
import itertools
import re
from pathlib import Path
from typing import Any

from distrl.config.build import ALGORITHM_KEYS
from distrl.config.history import FlatSettings, arguments_of, setting_differences
from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.core import nests
from distrl.core.algorithm import framework_of
from distrl.core.compare import Difference, differences, in_words
from distrl.core.errors import ConfigError, OtherSetup
from distrl.core.fields import unsized
from distrl.core.settings import as_text, name_of
from distrl.core.specs import Spaces, flat_spaces
from distrl.core.types import FROZEN, NON_TRAINABLE, Weights
from distrl.learning import Neural, with_prefix
from distrl.networks.trunk import choose_encoders
from distrl.saving import checkpoints, migrations
from distrl.saving.checkpoints import Checkpoint, Checkpoints
from distrl.system.files import local_path

_MEANINGFUL_ARGUMENT = re.compile(r"\.\w*(activation|normali[sz]e_obs|preprocessing)\w*$")
_OF_COSTS = re.compile(r"^constraints/|^moments/costs?[/_]|/critic/costs/")  # The names of such arrays in the state.
_MEANINGFUL_IF_SET = ("critic_only", "bounded_mean", "normalize_critics")
_STORED_OFFLINE_ALGORITHMS = ("BC", "IQL")  # Values of `Checkpoint.algorithm` whose actor others can take.


def meaning_of(run_spec: RunSpec, spec: PolicySpec) -> FlatSettings:
    """Returns the settings that decide what a policy's weights mean. With other values, they would act differently."""
    algorithm = spec.algorithm
    meaning: FlatSettings = {}
    # What a stock agent or a user's layers do is up to their code, so only the names of their arguments can tell.
    if getattr(algorithm, "agent", None) or framework_of(spec.policy):
        arguments = arguments_of(run_spec.config.bindings.values(), ALGORITHM_KEYS)
        meaning = {key: text for key, text in arguments.items() if _MEANINGFUL_ARGUMENT.search(key)}
    if isinstance(algorithm, Neural):
        encoders = choose_encoders(spec.policy.spaces.observation, algorithm.encoders)
        values = {
            "activation": algorithm.activation,
            # Running statistics can be fixed later, or the other way round.
            "normalize_observations": "off" if algorithm.normalize_observations in ("off", False) else "on",
            "observation_statistics": algorithm.observation_statistics or None,
            **{f"encoders[{path!r}]": encoder for path, encoder in encoders.items()},
            **{name: value for name in _MEANINGFUL_IF_SET if (value := getattr(algorithm, name, None))},
        }
        meaning |= {f"{name_of(algorithm)}.{name}": as_text(value) for name, value in values.items()}
    return meaning


def checkpoint_to_resume(run_spec: RunSpec, store: Checkpoints, blank: Checkpoint) -> Checkpoint | None:
    """Returns the newest undamaged checkpoint, if there is any. Raises `OtherSetup` if it is not compatible."""
    damaged: list[Path] = []
    stored = store.latest(damaged.append)
    if not stored:
        return None
    stored = _with_novelty_of(blank, migrations.upgraded(stored, blank))
    # Two envs can have the same spaces, and a run on one must not pass for a run on the other.
    same_env = dataclasses.replace(stored, env=stored.env or blank.env)
    if found := _incompatibilities(run_spec, blank, same_env, store.folder):
        raise OtherSetup(
            f"The checkpoints in {store.folder} are from another setup: {in_words(found, 'in the checkpoint')}. "
            "Nothing was changed. Go back to the earlier settings, or choose another --root_dir.",
            keys=[one.key for one in found],
        )
    for path in damaged:
        path.rename(path.with_suffix(".damaged"))
    return stored


def checkpoint_to_start_from(run_spec: RunSpec, origin: str, name: str, blank: Checkpoint) -> Checkpoint | None:
    """Returns what `Policies.start_from` gives the policy `name`, or None for fresh weights.

    The checkpoint may be of another env, but not of other spaces.
    """
    if re.fullmatch(r"fresh(-\w+)?", origin):
        return None
    path = local_path(origin, "Policies.start_from")
    request = f"Policies.start_from gives {name!r} the checkpoint at {origin}"
    stored = _checkpoint_at(path, (name, blank.base), request)
    spec = run_spec.policies[name]
    has_offline_actor = stored.algorithm in _STORED_OFFLINE_ALGORITHMS and _spaces_of(stored) == _spaces_of(blank)
    if has_offline_actor and hasattr(spec.policy, "actor_from"):
        if needed := _bindings_for_actor(spec, blank, stored):
            raise ConfigError("\n".join([f"{request}, whose actor needs these settings here:", *needed]))
        stored = _with_actor(blank, spec.policy, stored)
    stored = _frozen_as_in(blank, _with_novelty_of(blank, migrations.upgraded(stored, blank)))
    if stored.spaces.get("costs") != blank.spaces.get("costs"):  # What it knew of other costs does not apply.
        state = {name: array for name, array in stored.state.items() if not _OF_COSTS.search(name)}
        state |= {name: array for name, array in blank.state.items() if _OF_COSTS.search(name)}
        stored = dataclasses.replace(stored, state=state, spaces=stored.spaces | {"costs": blank.spaces.get("costs")})
    if found := _incompatibilities(run_spec, blank, dataclasses.replace(stored, env=blank.env), path):
        raise ConfigError(
            f"{request}, which does not fit: {in_words(found, 'there')}. "
            "Give the policy that run's algorithm and networks, through Policies.algorithms."
        )
    return stored


def _with_novelty_of(blank: Checkpoint, stored: Checkpoint) -> Checkpoint:
    """Returns `stored` with the state of a novelty bonus if `blank` has one, and else without that."""
    state = {name: x for name, x in stored.state.items() if name in blank.state or not name.startswith("novelty/")}
    fresh = {name: x for name, x in blank.state.items() if name.startswith("novelty/")}
    return dataclasses.replace(stored, state=fresh | state)


def _frozen_as_in(blank: Checkpoint, stored: Checkpoint) -> Checkpoint:
    """Returns `stored` with those weights frozen that `blank` has frozen. One that now trains gets fresh slots."""

    def by_bare_name(arrays: Weights) -> dict[str, str]:
        return {name.removesuffix(FROZEN).removesuffix(NON_TRAINABLE): name for name in arrays}

    ours, theirs = by_bare_name(blank.weights), by_bare_name(stored.weights)
    changed = tuple(f"/{bare}" for bare in ours.keys() & theirs.keys() if ours[bare] != theirs[bare])
    ours, theirs = by_bare_name(blank.state), by_bare_name(stored.state)
    state = {name: stored.state[name] for bare, name in theirs.items() if not bare.endswith(changed)}
    for bare, name in ours.items():
        if bare.endswith(changed):
            state[name] = stored.state[theirs[bare]] if bare in theirs else blank.state[name]
    return dataclasses.replace(stored, state=state)


def _checkpoint_at(path: Path, names: tuple[str | None, ...], request: str) -> Checkpoint:
    """Reads a file, or the newest checkpoint in a policy's or a run's folder. In a run, it prefers `names`."""
    if path.is_file():
        return checkpoints.read(path)
    if saved := checkpoints.saved_policies(path):
        name = next((name for name in names if name in saved), None)
        try:
            stored = Checkpoints(path, name or checkpoints.default_policy(path)).latest()
        except ConfigError as error:
            raise ConfigError(f"{request}. {error} Add train/checkpoints/<policy> to the path.") from None
    else:
        stored = Checkpoints.at(path).latest()
    if stored is None:
        raise ConfigError(f"{request}, but the learner finds none there. Give a run's folder, a .npz file, or 'fresh'.")
    return stored


def _incompatibilities(run_spec: RunSpec, blank: Checkpoint, stored: Checkpoint, path: Path) -> list[Difference]:
    """Returns what keeps `stored`, which was found at `path`, from taking the place of `blank`."""
    # Another algorithm, env or spaces would explain every other difference.
    if setup := differences(_setup_of(blank), _setup_of(stored)):
        return setup
    if stored.meaning is None:
        meaning = migrations.changed_meaning_in_config(run_spec.full_config().bindings.values(), path)
    else:
        meaning = setting_differences(blank.meaning or {}, stored.meaning)
    return meaning + differences(_shapes_of(blank), _shapes_of(stored))


def _setup_of(checkpoint: Checkpoint) -> dict[str, Any]:
    setup = {"Experiment.algorithm": checkpoint.algorithm, "Experiment.env": checkpoint.env}
    return setup | {"the costs of Experiment.constraints": checkpoint.spaces.get("costs")} | _spaces_of(checkpoint)


def _spaces_of(checkpoint: Checkpoint) -> dict[str, Any]:
    spaces = Spaces.from_json(checkpoint.spaces | {"costs": ()})
    return flat_spaces(Spaces(unsized(spaces.observation), spaces.action))


def _shapes_of(checkpoint: Checkpoint) -> FlatSettings:
    # Fixed observation statistics are among the weights only.
    arrays = checkpoint.state | with_prefix(checkpoint.weights, "observation")
    return {f"the shape of {name}": str(array.shape) for name, array in arrays.items()}


def _with_actor(blank: Checkpoint, policy: Any, offline: Checkpoint) -> Checkpoint:
    """Returns `blank` with the actor and the observation statistics of a policy that learned from a dataset."""
    actor = policy.actor_from(with_prefix(offline.weights, "actor/"))
    state = blank.state | {f"weights/{name}": array for name, array in actor.items()}
    return dataclasses.replace(blank, state=state | with_prefix(offline.state, "moments/observation"))


def _bindings_for_actor(spec: PolicySpec, blank: Checkpoint, offline: Checkpoint) -> list[str]:
    """Returns the missing bindings without which the offline actor's weights would act in another way here."""
    ours = _actor_settings(blank)
    needed = {field: text for field, text in _actor_settings(offline).items() if ours.get(field, text) != text}
    if needed.get("normalize_observations") == "'on'":
        needed["normalize_observations"] = "'running'"
    is_continuous = not all(leaf.categorical for leaf in nests.leaves(spec.policy.spaces.action))
    if is_continuous and not getattr(spec.algorithm, "bounded_mean", True):
        needed["bounded_mean"] = "True"
    if getattr(spec.algorithm, "recurrent_core", None) or getattr(spec.algorithm, "lstm_size", None):
        needed["recurrent_core"] = "None"
    return [f"{blank.algorithm}.{field} = {text}" for field, text in needed.items()]


def _actor_settings(checkpoint: Checkpoint) -> FlatSettings:
    """Returns the checkpoint's meaning and its actor's layer sizes, by field, without the algorithm's name."""
    biases = (f"actor/{layer}/bias" for layer in itertools.count())
    sizes = [len(checkpoint.weights[name]) for name in itertools.takewhile(checkpoint.weights.__contains__, biases)]
    meaning = {key.partition(".")[2]: text for key, text in (checkpoint.meaning or {}).items()}
    return meaning | {"hidden_sizes": str(sizes)}
