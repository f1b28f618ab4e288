"""Checks a run that will start on a cluster, as far as that can be done on the machine that describes it."""

from typing import TYPE_CHECKING

from distrl.core.errors import ConfigError
from distrl.core.lazy import has_torch
from distrl.launch.plan import check_num_learners
from distrl.system.process import say

if TYPE_CHECKING:
    from distrl.config.gin.resolve import GinConfig
    from distrl.config.run_spec import RunSpec


def check_env(config: "GinConfig", num_learners: int, until: str) -> "RunSpec | None":
    """Makes the env to check the config against it. Where that cannot be done here, it warns and returns None."""
    from distrl.config.build import make_run_spec
    from distrl.config.run_settings import algorithms_of, bind

    settings = bind(config)
    if not settings.experiment.has_envs:  # The dataset is where the learner runs.
        return None
    algorithms = algorithms_of(settings.experiment, settings.policies)
    if not has_torch() and any(algorithm.needs_torch for algorithm in algorithms):
        warn(f"the env and the networks are not checked until {until}, since there is no torch here.")
        return None
    try:
        run_spec = make_run_spec(config)
    except Exception as error:
        # An env that fails in its own way may only lack the cluster's files or devices.
        if isinstance(error, ConfigError) and not _lacks_a_module(error):
            raise
        unchecked = "the env and --num_learners are" if num_learners > 1 else "the env is"
        warn(f"{unchecked} not checked until {until}, since the env cannot be made here: {error}")
        return None
    check_num_learners(num_learners, run_spec.trained)
    return run_spec


def _lacks_a_module(error: BaseException | None) -> bool:
    """Returns whether `error`, or one that led to it, is about a missing module."""
    from gymnasium.error import DependencyNotInstalled

    while error and not isinstance(error, ImportError | DependencyNotInstalled):
        error = error.__context__
    return error is not None


def warn(message: str) -> None:
    say(f"distrl: {message}")
