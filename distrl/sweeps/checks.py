"""Finds the mistakes in any trial's settings that can show before the first run."""

import contextlib
from collections.abc import Iterator

import gin

from distrl.config import limits
from distrl.config.bindings import own_gin_state
from distrl.config.env_description import EnvDescription
from distrl.config.flat import flat_settings
from distrl.config.run_spec import ENV_SOURCE_KEYS
from distrl.config.setup import Setup, build_run_spec
from distrl.core.errors import ConfigError
from distrl.core.settings import as_text
from distrl.core.tenancy import folder_kept
from distrl.envs.make import make_plain
from distrl.sweeps.space import MakeSetup, Space, Values, corners, labels


def check_trials(space: Space, make_setup: MakeSetup) -> None:
    """It makes each env once, in this process."""
    described: dict[str, EnvDescription | None] = {}
    for values in corners(space):
        with _naming(values):
            setup = make_setup(values)
            if setup.experiment.is_offline and not setup.experiment.has_eval:
                raise ConfigError("a sweep ranks trials by their return, and needs an env for that. Pass --env.")
            source = flat_settings(setup.config.bindings.values(), (*ENV_SOURCE_KEYS, "Experiment.max_items"), True)
            key = as_text(source) + repr(setup.experiment.env if setup.is_from_python else "")
            with own_gin_state(), folder_kept():
                if not setup.is_from_python:
                    gin.parse_config(setup.config.known_text())
                if key not in described:
                    described[key] = _description(setup)
                if env := described[key]:
                    limits.check_collector(build_run_spec(setup, env))


def _description(setup: Setup) -> EnvDescription | None:
    """None if the env fails in a way of its own, which its trials will then record."""
    try:
        with contextlib.closing(make_plain(setup.experiment, 1)) as envs:
            return EnvDescription.of(setup.experiment, setup.config, envs)
    except ConfigError:
        raise
    except Exception:
        return None


@contextlib.contextmanager
def _naming(values: Values) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if not values:
            raise
        trial = ", ".join(f"{name} = {labels([value])[0]}" for name, value in values.items())
        raise ConfigError(f"With {trial}: {error} Nothing has run.") from error.__cause__
