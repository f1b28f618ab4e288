"""What every role works from: the settings, and for each policy its networks and its tables."""

import dataclasses
import functools
import json
import re
from typing import Any

import numpy as np

from distrl.config.env_description import EnvDescription
from distrl.config.gin.resolve import GinConfig, defaults_used
from distrl.config.gin.statements import ENV_SOURCE_KEYS
from distrl.config.history import FlatSettings, arguments_of, flat_settings
from distrl.config.run_settings import backend_of
from distrl.config.weight_limits import first_weights
from distrl.core import nests
from distrl.core.algorithm import Algorithm, Policy, ReplaySpec, acting_weights
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.experiment import Experiment, Runtime
from distrl.core.settings import as_text
from distrl.core.specs import flat_spaces
from distrl.core.types import COSTS, PLAYER, Trajectory, Weights
from distrl.networks.actor import Actor
from distrl.population.policies import Entry, Lineup, Policies
from distrl.replay.items import Layout
from distrl.replay.registration import ITEM_OVERHEAD, PROTOCOL
from distrl.replay.windows import blank_item, no_goals

_SHARED_KEYS = ("Experiment.wrappers", "Experiment.algorithm", "Policies.algorithms")


@dataclasses.dataclass(frozen=True)
class PolicySpec:
    """One policy of a run: its algorithm, its networks and its tables."""

    name: str
    algorithm: Algorithm
    policy: Policy
    replay: ReplaySpec
    entry: Entry
    env_agents: tuple[str, ...]  # All of the env's, whoever plays them.
    by_field: bool = False  # Its tables are in the form that stock TF-Agents reads.

    @property
    def counts_rows(self) -> bool:
        """Whether env steps count as the learner takes them. Otherwise they count as collectors report them."""
        return self.replay.is_queue and len(self.env_agents) == 1

    @functools.cached_property
    def blank_weights(self) -> Weights:
        """Weights shaped like those that eval gets."""
        return first_weights(self.algorithm, self.policy)

    @property
    def blank_acting_weights(self) -> Weights:
        """Weights shaped like those that collectors get."""
        return acting_weights(self.blank_weights)

    @functools.cached_property
    def layout(self) -> Layout:
        """How the policy's items are stored. It acts once to learn what a step holds."""
        actor = Actor(self.policy, greedy=False)
        actor.load(self.blank_weights)
        observation = self.policy.spaces.zero_observation(1)
        step = actor.act(observation, self.policy.initial_state(1), 1)
        whole = np.zeros(1, np.int32)
        number = np.zeros(1, np.float32)
        info = step.info | ({PLAYER: whole} if len(self.env_agents) > 1 else {})
        if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
            # There, float32 times a NumPy scalar is float64. The learner's NumPy 1 keeps float32, and both must agree.
            info = nests.map_leaves(lambda leaf: leaf.astype(np.float32) if leaf.dtype == np.float64 else leaf, info)
        if self.replay.hindsight:
            info |= no_goals(observation, self.replay.hindsight, 1)
        if costs := self.policy.spaces.costs:
            info[COSTS] = {"amount": np.zeros((1, len(costs)), np.float32), "known": np.zeros(1, bool)}
        row = Trajectory(whole, observation, step.action, info, whole, number, number)
        return Layout(blank_item(row, self.replay.length), self.policy.spaces.stacked, self.by_field)

    @property
    def replay_bytes(self) -> int:
        """The memory that one server needs for full tables, if the items do not compress."""
        return self.replay.pools[0].capacity * (self.layout.item_bytes + ITEM_OVERHEAD)


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """A run's settings, with the policies and lineups that follow from its env's spaces."""

    experiment: Experiment
    runtime: Runtime
    policy_settings: Policies
    policies: dict[str, PolicySpec]
    lineups: list[Lineup]
    config: GinConfig
    env: EnvDescription
    has_eval_env: bool = False  # This is eval, and `env` describes an env of its own.

    @property
    def backend(self) -> str:
        """What the learners train with: `'tensorflow'` or `'torch'`."""
        return backend_of(self.runtime, self.experiment, self.policy_settings)

    @property
    def trained(self) -> dict[str, PolicySpec]:
        """The policies that learn, by name."""
        return {name: spec for name, spec in self.policies.items() if spec.entry.trains}

    @property
    def frozen(self) -> list[str]:
        """The policies that only act, past versions included."""
        return [name for name, spec in self.policies.items() if not spec.entry.trains]

    @property
    def members(self) -> list[str]:
        """The names of a population's members."""
        return [name for name, spec in self.policies.items() if spec.entry.kind == "member"]

    def config_text(self) -> str:
        """Returns the text of `config.gin`."""
        return self.full_config().text()

    def full_config(self) -> GinConfig:
        """Returns the config with the defaults that the run uses."""
        for spec in self.policies.values():
            spec.blank_weights  # noqa: B018 - a stock agent reads its bindings only when it is built.
        return self.config.with_defaults([*self.env.default_bindings(self.config), *defaults_used()])

    def host_of(self, frozen: str) -> str:
        """Returns the trained policy whose learner serves a frozen one, and whose clock that follows."""
        entry = self.policies[frozen].entry
        return entry.base if entry.kind == "past" else next(iter(self.trained))

    def share(self, choice: str | None) -> tuple[str, list[str]]:
        """Returns a learner's name and its trained policies, from the value of `--policies`."""
        names = list(self.trained)
        if not choice:
            return "train", names
        match = re.fullmatch(r"(\d+)/(\d+)", choice)
        if match:
            index, count = map(int, match.groups())
            if count > len(names):
                trains = f"this run trains only {len(names)}: {', '.join(names)}"
                raise ConfigError(f"--policies={choice} divides the policies among {count} learners, but {trains}.")
            if not 1 <= index <= count:
                raise ConfigError(f"--policies is {choice}, but shares run from 1/N to N/N.")
            return f"train-{index}", names[index - 1 :: count]
        chosen = [name.strip() for name in choice.split(",")]
        for name in chosen:
            if name in self.policies and name not in names:
                raise ConfigError(f"--policies names {name!r}, which is frozen and goes with {self.host_of(name)!r}.")
            if name not in names:
                hint = did_you_mean(name, names)
                raise ConfigError(f"--policies names {name!r}, but this run trains {', '.join(names)}.{hint}")
        return f"train-{chosen[0]}", [name for name in names if name in chosen]

    def fingerprint(self) -> dict[str, Any]:
        """Returns what all roles of a run must agree on, as flat JSON."""
        fields: dict[str, Any] = {"protocol": PROTOCOL, **self.env.settings, "Experiment.env": self.env.name}
        fields["Policies.population"] = self.policy_settings.to_json()["Policies.population"]
        fields["Runtime.table_format"] = self.runtime.table_format
        fields["Runtime.repeatable"] = self.runtime.repeatable
        fields["Experiment.constraints"] = as_text(self.experiment.constraints)
        fields["Policies.assignment"] = json.dumps(self.lineups[0])
        fields["Policies.frozen"] = str([name for name, spec in self.policies.items() if spec.entry.kind == "frozen"])
        bases = {spec.entry.base: spec for spec in self.policies.values()}
        for name, spec in bases.items():
            prefix = f"{name}/" if len(bases) > 1 else ""
            fields[f"{prefix}Experiment.algorithm"] = type(spec.algorithm).__name__
            fields |= {prefix + key: value for key, value in spec.algorithm.to_json().items()}
        return fields | self.flat_spaces()

    def arguments(self) -> FlatSettings:
        """Returns the arguments of wrappers and networks, which roles must agree on too. A default may go unsaid."""
        return arguments_of(self.config.bindings.values(), _SHARED_KEYS)

    def experience_source(self) -> FlatSettings:
        """Returns the settings that decide which steps the env gives. Any helper may, if the env is configurable."""
        return flat_settings(self.config.bindings.values(), ENV_SOURCE_KEYS, with_helpers=True)

    def flat_spaces(self) -> dict[str, Any]:
        """Returns the spaces by path, with each policy's name before its own if there are several."""
        bases = {spec.entry.base: spec.policy.spaces for spec in self.policies.values()}
        parts = [flat_spaces(spaces, f"{name}/" if len(bases) > 1 else "") for name, spaces in bases.items()]
        return {path: value for part in parts for path, value in part.items()}
