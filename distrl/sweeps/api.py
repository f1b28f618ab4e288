"""`distrl.sweep`."""

import functools
import os
import signal
from collections.abc import Callable, Mapping
from typing import Any

from distrl.core import scripts
from distrl.core.algorithm import Algorithm
from distrl.core.errors import ConfigError, Interrupted
from distrl.core.experiment import Runtime
from distrl.core.stop import passing_on_sigterm
from distrl.launch import folders
from distrl.launch.api import folder_of, setup_of
from distrl.population.policies import Policies
from distrl.sweeps.runner import Runner, Sweep
from distrl.sweeps.space import checked_space, with_values


def sweep(
    env: str | Callable[..., Any],
    algorithm: Algorithm,
    *,
    vary: Mapping[str, Any] | None = None,
    seeds: int = 1,
    trials: int | None = None,
    jobs: int | None = None,
    prune: bool | None = None,
    metric: str = "return_mean",
    storage: str | None = None,
    root_dir: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    seed: int = 0,
    num_collectors: int = 1,
    num_learners: int = 1,
    runtime: Runtime | None = None,
    policies: Policies | None = None,
    **experiment: Any,
) -> list[dict[str, Any]]:
    """Trains with many settings, and returns the rows of `results.csv`, best first. The same call resumes.

    The other arguments are those of `distrl.train`.

    Args:
        vary: By setting, such as `"PPO.gamma"`: a list, or `"uniform(LOW, HIGH)"` or `"log(LOW, HIGH)"`.
            None makes one trial, which runs on each of the `seeds`.
        seeds: Runs in each trial, with seeds that count up from `seed`.
        trials: How many to search through. None takes the whole grid, or 20 if there is a range.
        jobs: Runs at a time. None takes as many as the cores and the memory allow.
        prune: End the trials whose evals fall below the median. None does so in a search, and not in a grid.
        metric: The field of the final eval's row to maximise.
        storage: The URL of an Optuna database, through which several machines share the sweep.

    Raises:
        ConfigError: Some trial's settings cannot be used, no trial has the `metric`, or the folder holds
            another sweep.
        RunError: No trial has finished.
        KeyboardInterrupt: After Ctrl-C, once the runs have saved.
    """
    scripts.halt_if_imported()
    if "callbacks" in experiment:
        raise ConfigError("distrl.sweep takes no callbacks. Leave them out; a trial's rows are in its folder.")
    setup = setup_of(env, algorithm, steps, seed, runtime, policies, experiment)
    settings = Sweep(seeds, trials, jobs, prune, metric, storage, num_collectors, num_learners)
    space = checked_space({} if vary is None else vary)
    root = folder_of(setup, root_dir, space)
    runner = Runner(settings, space, functools.partial(with_values, setup), root, folders.call_of(setup, space))
    try:
        with passing_on_sigterm():
            return runner.run()
    except Interrupted as error:
        if error.exit_code == 128 + signal.SIGINT:
            signal.raise_signal(signal.SIGINT)
        raise
