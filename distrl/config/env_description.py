"""Describes an env's spaces and settings, for roles that do not have the env and for a run's `spaces.json`."""

import ast
import contextlib
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from distrl.config.gin.python_objects import PYTHON_OBJECT
from distrl.config.gin.registry import SETTINGS
from distrl.config.gin.resolve import GinConfig, defaults_used
from distrl.config.gin.statements import ENV_KEYS, Binding, is_literal, names_in, used_by
from distrl.core.errors import ConfigError
from distrl.core.experiment import Experiment
from distrl.core.settings import Settings, as_text
from distrl.core.specs import Spaces
from distrl.datasets.opening import open_dataset
from distrl.datasets.units import Starts, measure_starts
from distrl.envs.batch import AGENT, Envs
from distrl.envs.external import ClientEnvs, External
from distrl.envs.spaces import to_spaces
from distrl.population.policies import MAIN
from distrl.system import files

FORMAT = 1
_FILE = "spaces.json"
_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    SyntaxError,
    ArithmeticError,
    RecursionError,
    MemoryError,
)


def env_settings(config: GinConfig) -> dict[str, str]:
    """Returns the settings that make the env, as text that is the same whether or not its modules are imported."""
    values = {"Experiment.env": None, "Experiment.env_arguments": None, "Experiment.wrappers": ()}
    values |= {key: config.bindings[key].value for key in values.keys() & config.bindings.keys()}
    if (most := config.bindings.get("Experiment.max_items")) and most.value is not None:
        values[most.key] = most.value
    return {key: as_text(value) for key, value in values.items()}


@dataclasses.dataclass(frozen=True)
class EnvDescription(Settings):
    """An env's spaces, and the settings that it was made with."""

    name: str  # It tells the stored results of one env from those of another.
    spaces: dict[str, Spaces]  # By agent.
    settings: dict[str, str]  # From `env_settings`.
    defaults: tuple[tuple[str, str, str, str], ...] = ()  # Scope, owner, parameter and value, for `config.gin`.
    unknown: tuple[str, ...] = ()  # The names in the config that the env's process could not check.
    is_external: bool = False  # Its steps come from clients.
    starts: Starts = dataclasses.field(default_factory=dict, compare=False)  # Only for a run with logged data.

    @classmethod
    def of(cls, experiment: Experiment, config: GinConfig, envs: Envs) -> "EnvDescription":
        """Describes the envs that this process has made."""
        ours = {kind.__name__ for kind in SETTINGS}  # The learner knows their defaults itself.
        used = [b for b in defaults_used() if b.key not in config.bindings and b.owner not in ours]
        defaults = [(b.scope, b.owner, b.parameter, repr(b.value)) for b in used]
        return cls(
            name=as_text(getattr(experiment.env, "registered_id", None) or experiment.env),
            spaces=dict(envs.spaces),
            settings=env_settings(config),
            defaults=tuple(defaults),
            unknown=tuple(sorted(config.unknown)),
            is_external=isinstance(envs, ClientEnvs),
        )

    @classmethod
    def of_dataset(cls, experiment: Experiment, config: GinConfig) -> "EnvDescription":
        """Describes the dataset of a run that makes no env. It has no name, so that a resume can add one."""
        if isinstance(env := experiment.env, External):
            spaces: Spaces | None = to_spaces(env.observation_space, env.action_space, False, experiment.max_items)
        else:
            spaces = open_dataset(str(experiment.dataset), MAIN, **experiment.dataset_options).spaces
        if not spaces:
            raise ConfigError(f"Experiment.dataset: {experiment.dataset} does not say what its spaces are. Pass --env.")
        return cls("", {AGENT: spaces}, env_settings(config))

    def with_starts(self, experiment: Experiment, envs: Envs) -> "EnvDescription":
        """Adds how the env's episodes start, if the run has logged data to compare. Parameters can move the starts."""
        is_wanted = (experiment.dataset or experiment.prefill) and not (self.is_external or experiment.env_parameters)
        return dataclasses.replace(self, starts=measure_starts(envs)) if is_wanted else self

    def default_bindings(self, config: GinConfig) -> list[Binding]:
        """Returns `defaults` as bindings.

        They may have come over the network, so they can add only plain values, and only to the env's own names.
        """
        owners = _env_owners(config) | config.unknown
        bindings = []
        for scope, owner, parameter, text in self.defaults:
            with contextlib.suppress(*_MALFORMED):
                value = ast.literal_eval(text)
                if owner in owners and re.fullmatch(r"[\w/]* \w+", f"{scope} {parameter}") and is_literal(value):
                    bindings.append(Binding(scope, owner, parameter, value, origin=""))
        return bindings

    def encode(self) -> bytes:
        """Returns the description as JSON."""
        spaces = {agent: one.to_json() | {"stacked": one.stacked} for agent, one in self.spaces.items()}
        fields = {name: value for name, value in vars(self).items() if name != "starts" or value}
        return json.dumps({"format": FORMAT, **fields, "spaces": spaces}).encode()

    @classmethod
    def decode(cls, data: Any) -> "EnvDescription | None":
        """Returns the description that `encode` wrote, or None for any other data."""
        with contextlib.suppress(ConfigError, *_MALFORMED):
            fields = json.loads(bytes(data))
            spaces = {
                agent: dataclasses.replace(Spaces.from_json(one), stacked=bool(one["stacked"]))
                for agent, one in fields["spaces"].items()
            }
            if fields.pop("format") == FORMAT and spaces:
                return cls(**fields | {"spaces": spaces})
        return None

    def save(self, root: Path) -> None:
        """Writes `spaces.json`, without `starts`. Call it once `root` holds something that depends on these spaces."""
        files.write_text(root / _FILE, dataclasses.replace(self, starts={}).encode().decode() + "\n")

    @classmethod
    def stored(cls, root: Path) -> "EnvDescription | None":
        """Returns the description in a run's folder, or None."""
        with contextlib.suppress(OSError):
            return cls.decode((root / _FILE).read_bytes())
        return None

    @classmethod
    def load(cls, root: Path, config: GinConfig) -> "EnvDescription | None":
        """Returns the description in a run's folder, if it is of the env that `config` names."""
        stored = cls.stored(root)
        return stored if stored and stored.settings == env_settings(config) else None


def _env_owners(config: GinConfig) -> set[str]:
    """Returns the configurables that the env's settings refer to."""
    return names_in(used_by(ENV_KEYS, config.statements())) - {"Experiment", PYTHON_OBJECT}
