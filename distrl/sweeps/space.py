"""What a sweep varies, each trial's settings, and their check before the first run."""

import ast
import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gin
import numpy as np

from distrl.config import limits
from distrl.config.build import RunSettings, build_run_spec
from distrl.config.env_description import EnvDescription
from distrl.config.gin.resolve import own_gin_state
from distrl.config.gin.statements import Binding, read_statements
from distrl.config.history import flat_settings
from distrl.config.python.describe import describe
from distrl.config.python.script_state import ScriptState
from distrl.config.run_spec import ENV_SOURCE_KEYS
from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.settings import Settings, as_text, name_of
from distrl.envs.make import make_plain
from distrl.system.env_isolation import folder_kept

MOST_TRIALS = 10_000
_MOST_CORNERS = 500

Values = dict[str, Any]  # By setting.
MakeSetup = Callable[[Values], RunSettings]


class Between(NamedTuple):
    """A range of values. They are whole numbers if both ends are."""

    low: float
    high: float
    is_log: bool


Space = dict[str, Sequence[Any] | Between]


def checked_space(vary: Mapping[str, Any]) -> Space:
    """Returns the space that `vary` describes. Each of its values is a list, or text such as `log(1e-4, 1e-2)`."""
    if not isinstance(vary, Mapping):
        raise ConfigError(f"vary is {vary!r}, but must be a dict, as in {{'PPO.gamma': [0.9, 0.99]}}.")
    space: Space = {}
    for name, given in vary.items():
        if name.rpartition(".")[2] == "seed" and name.partition(".")[0] in ("Experiment", "seed"):
            raise ConfigError(f"{name} cannot be varied. Set seeds to the number that each trial should have.")
        is_list = isinstance(given, list | tuple | range) or np.ndim(given) > 0
        if not is_list:
            space[name] = _range(name, given)
        elif 0 < len(given) <= MOST_TRIALS:
            space[name] = given.tolist() if hasattr(given, "tolist") else list(given)
        else:
            raise ConfigError(f"{name} has {len(given):,} values, but needs from 1 to {MOST_TRIALS:,}.")
    return space


def _range(name: str, text: Any) -> Between:
    """Parses `uniform(LOW, HIGH)` or `log(LOW, HIGH)`."""
    match = re.fullmatch(r"\s*(uniform|log)\s*(\(.*\))\s*", text) if isinstance(text, str) else None
    with contextlib.suppress(SyntaxError, ValueError, TypeError):
        low, high = ast.literal_eval(match[2] if match else "")
        is_log = bool(match and match[1] == "log")
        floor = 0 if is_log else -math.inf
        if {type(low), type(high)} <= {int, float} and floor < low < high < math.inf:
            return Between(low, high, is_log)
    raise ConfigError(
        f"{name} varies over {text!r}, but needs a list, uniform(LOW, HIGH) or log(LOW, HIGH), with LOW below HIGH, "
        "and for log above 0."
    )


def read_flags(flags: Sequence[str]) -> Space:
    """Returns the space that `--vary` flags describe. Each is `NAME=VALUES`, and a list is in gin's syntax."""
    vary = {}
    for flag in flags:
        name, _, text = (part.strip() for part in flag.partition("="))
        if name in vary:
            raise ConfigError(f"--vary names {name} twice. Give it all of its values at once.")
        statement = read_statements([], [flag])[0] if text.startswith(("[", "(")) else None
        vary[name] = statement.value if isinstance(statement, Binding) else text
    return checked_space(vary)


def labels(choices: Sequence[Any]) -> list[str]:
    """Returns a distinct text for each choice, which is the same in every process. Optuna stores these."""
    texts = [repr(x) if _has_stable_repr(x) else as_text(x) for x in choices]
    return [f"{text} #{place + 1}" if text in texts[:place] else text for place, text in enumerate(texts)]


def _has_stable_repr(value: Any) -> bool:
    return not isinstance(value, Settings) and " at 0x" not in repr(value) and not isinstance(value, type)


def grid_size(space: Space) -> float:
    """Returns the number of combinations, which is infinite if the space has a range."""
    return math.prod(math.inf if isinstance(part, Between) else len(part) for part in space.values())


def corners(space: Space) -> Iterator[Values]:
    """Yields every choice and each end of a range: in all combinations if those are few, or else one at a time."""
    ends = {name: part[:2] if isinstance(part, Between) else part for name, part in space.items()}
    if math.prod(map(len, ends.values())) <= _MOST_CORNERS:
        return (dict(zip(ends, values, strict=True)) for values in itertools.product(*ends.values()))
    first = {name: values[0] for name, values in ends.items()}
    return (first | {name: value} for name, values in ends.items() for value in values)


def with_values(setup: RunSettings, values: Values) -> RunSettings:
    """Returns settings from Python with `values` put in.

    `Class.field` changes every instance of the class. A bare field is that of the first class that has it.
    """
    experiment = setup.experiment
    found = list(_settings_in((experiment.algorithm, *setup[:3])))
    known = [f"{name_of(part)}.{field.name}" for part in found for field in dataclasses.fields(part)]
    changes = {}
    for name, value in values.items():
        full = next((key for key in known if name in (key, key.partition(".")[2])), "")
        if not full:
            raise ConfigError(f"vary names {name!r}, which is no setting of this run.{did_you_mean(name, known)}")
        changes[full] = value

    def changed(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: changed(inner) for key, inner in part.items()}
        if not isinstance(part, Settings):
            return part
        fields = {field.name: getattr(part, field.name) for field in dataclasses.fields(part) if field.init}
        return type(part)(**{name: changed(changes.get(f"{name_of(part)}.{name}", x)) for name, x in fields.items()})

    settings = [changed(part) for part in setup[:3]]
    state = setup.state or ScriptState()
    config = describe(*settings, free=state.free).with_statements(state.statements)
    return setup._replace(experiment=settings[0], runtime=settings[1], policies=settings[2], config=config)


def _settings_in(parts: Any) -> Iterator[Settings]:
    """Yields every `Settings` object among `parts`, and those nested in them."""
    for part in parts:
        if isinstance(part, Settings):
            yield part
        if isinstance(part, Settings | dict):
            yield from _settings_in((part if isinstance(part, dict) else vars(part)).values())


def check_trials(space: Space, make_setup: MakeSetup) -> None:
    """Raises any mistake in the trials' settings that can show without a run. It makes each env once, here."""
    described: dict[str, EnvDescription | None] = {}
    may_make_more = True
    for values in corners(space):
        with _naming_the_trial(values):
            setup = make_setup(values)
            if setup.experiment.is_offline and not setup.experiment.has_eval:
                raise ConfigError("a sweep ranks trials by their return, and needs an env for that. Pass --env.")
            source = flat_settings(setup.config.bindings.values(), (*ENV_SOURCE_KEYS, "Experiment.max_items"), True)
            key = as_text(source) + repr(setup.experiment.env if setup.is_from_python else "")
            with own_gin_state(), folder_kept():
                if not setup.is_from_python:
                    gin.parse_config(setup.config.known_text())
                if key not in described and may_make_more:
                    described[key], may_make_more = _description(setup)
                if env := described.get(key):
                    limits.check_collector(build_run_spec(setup, env))


def _description(setup: RunSettings) -> tuple[EnvDescription | None, bool]:
    """Returns the env's description, and whether this process can make another env.

    The first is None if the env fails in a way of its own, which its trials will then record.
    """
    try:
        with contextlib.closing(make_plain(setup.experiment, 1)) as envs:
            return EnvDescription.of(setup.experiment, setup.config, envs), not envs.is_made_once
    except ConfigError:
        raise
    except Exception:
        return None, True


@contextlib.contextmanager
def _naming_the_trial(values: Values) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if not values:
            raise
        trial = ", ".join(f"{name} = {labels([value])[0]}" for name, value in values.items())
        raise ConfigError(f"With {trial}: {error} Nothing has run.") from error.__cause__
