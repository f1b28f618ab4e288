"""`distrl.train` and `distrl.run`, which start a local run from Python."""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from distrl.config.build import RunSettings
from distrl.config.gin.registry import ALGORITHMS
from distrl.config.gin.statements import PRESETS, Binding, read_statements
from distrl.config.run_settings import from_python, with_script_state
from distrl.core import scripts
from distrl.core.algorithm import Algorithm
from distrl.core.errors import ConfigError, Diverged, Interrupted, did_you_mean
from distrl.core.experiment import Experiment, Runtime
from distrl.core.settings import name_of
from distrl.datasets.opening import about_setting
from distrl.datasets.tabular import import_dataset
from distrl.envs.external import External
from distrl.envs.instance import instances_in, is_instance, with_instances
from distrl.envs.make import resolve_env
from distrl.launch.callbacks import Callback
from distrl.launch.folders import default_folder
from distrl.launch.local.display import result_words
from distrl.launch.start import read_setup, run_setup
from distrl.population.policies import Policies
from distrl.system import files
from distrl.system.stop import passing_on_sigterm


def train(
    env: Any,
    algorithm: Algorithm,
    *,
    root_dir: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    seed: int = 0,
    num_collectors: int | Literal["auto"] = 1,
    num_learners: int = 1,
    runtime: Runtime | None = None,
    policies: Policies | None = None,
    callbacks: Sequence[Callback] = (),
    **experiment: Any,
) -> dict[str, Any]:
    """Trains as `run` does, with Python values in place of gin, and returns the content of `summary.json`.

    Args:
        env: A gymnasium id, or a class or function that makes a gymnasium env, a vector env or a PettingZoo env. Or a
            `distrl.External`. With `BC` or `IQL` it is only for eval, and can be None. With `Runtime.one_process`,
            it can be an env itself. Then there is no eval, unless `eval_env` is that env too, or another.
        algorithm: Such as `distrl.PPO()`.
        root_dir: The folder for results. An earlier run there is resumed. Default: `runs/<algorithm>_<env>`, with
            a suffix if a different call has used that.
        steps: Env steps to train for, counted across resumes. Default: as many as the algorithm's preset.
        seed: Seeds the weights and every env.
        num_collectors: Collector processes. `'auto'` adds them for as long as they help and fit.
        num_learners: Learner processes, which divide the trained policies among them.
        runtime: How the processes run.
        policies: For several agents, self-play or a population.
        callbacks: They get each row of metrics in this process. What one raises is raised here, once the run has saved.
        **experiment: Other fields of `Experiment`, such as `wrappers` or `num_envs`.

    Raises:
        ConfigError: The settings, the env's spaces or the folder cannot be used.
        RunError: A role kept failing. The message ends with its traceback.
    """
    scripts.halt_if_imported()
    setup = setup_of(env, algorithm, steps, seed, runtime, policies, experiment, root_dir)
    root = folder_of(setup, root_dir)
    with passing_on_sigterm(), contextlib.suppress(Interrupted, Diverged):
        run_setup(setup, root, num_collectors, num_learners, callbacks=callbacks)
    summary = _summary(root)
    print(result_words(root, summary), file=sys.stderr)
    return summary


def run(
    gin_files: Sequence[str | os.PathLike[str]] | str | os.PathLike[str],
    gin_bindings: Sequence[str] | str = (),
    root_dir: str | os.PathLike[str] | None = None,
    *,
    num_collectors: int | Literal["auto"] = 1,
    num_learners: int = 1,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Trains as `distrl run` does, and returns the content of `summary.json`.

    Its `status` is `finished`, `interrupted` or `diverged`.

    Args:
        gin_files: Paths or preset names.
        gin_bindings: Bindings such as `"PPO.gamma = 0.9"`, which override the files.
        root_dir: The folder for results. An earlier run there is resumed. Default: `runs/<name of the last gin file>`,
            with a suffix if a different call has used that.
        num_collectors: Collector processes. `'auto'` adds them for as long as they help and fit.
        num_learners: Learner processes, which divide the trained policies among them. At most one for each.
        callbacks: As for `train`.

    Raises:
        ConfigError: The config, the env's spaces or the folder cannot be used.
        RunError: A role kept failing.
    """
    scripts.halt_if_imported()
    names = [os.fspath(name) for name in ([gin_files] if isinstance(gin_files, str | os.PathLike) else gin_files or ())]
    bindings = [gin_bindings] if isinstance(gin_bindings, str) else list(gin_bindings or ())
    root = files.root_dir(root_dir, names)
    setup = with_script_state(read_setup(names, bindings), root_dir)
    root = root if root_dir else default_folder(root, setup)
    with passing_on_sigterm(), contextlib.suppress(Interrupted, Diverged):
        run_setup(setup, root, num_collectors, num_learners, callbacks=callbacks)
    return _summary(root)


def setup_of(
    env: Any,
    algorithm: Algorithm,
    steps: int | None,
    seed: int,
    runtime: Runtime | None,
    policies: Policies | None,
    experiment: dict[str, Any],
    root_dir: object = None,
) -> RunSettings:
    """Returns the settings that the arguments of `train` give."""
    _check_arguments(env, algorithm, experiment, {"runtime": (runtime, Runtime), "policies": (policies, Policies)})
    if isinstance(env, str) and env.startswith("__main__:"):  # A role's own __main__ is another.
        env = resolve_env(env)
    if steps is not None:
        experiment = {"max_env_steps": steps} | experiment
    experiment = _with_saved_tables(experiment, algorithm, root_dir)
    given = with_instances({"env": env, **experiment}, algorithm.replay(1).is_offline)
    fields = _preset_fields(algorithm) | ({"num_eval_envs": 0} if isinstance(env, External) else {}) | given
    made = Experiment(algorithm=algorithm, seed=seed, **fields)
    return from_python(made, runtime or Runtime(), policies or Policies(), root_dir)


def _with_saved_tables(experiment: dict[str, Any], algorithm: Algorithm, root_dir: Any) -> dict[str, Any]:
    """Returns the fields with a file in place of each DataFrame or dict of arrays, so that the roles can read it."""
    fields = [field for field in ("dataset", "prefill") if _is_table(experiment.get(field))]
    if not fields:
        return experiment
    save_table = import_dataset().save_table
    folder = files.local_path(root_dir or "runs", "root_dir") / "datasets"
    checked = Experiment("any", algorithm=algorithm, dataset="any", dataset_columns=experiment.get("dataset_columns"))
    options = checked.dataset_options
    saved = {}
    for field in fields:
        with about_setting(f"Experiment.{field}"):
            saved[field] = str(save_table(experiment[field], folder, options["columns"], options["needs_rewards"]))
    return experiment | saved


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "columns")


def folder_of(setup: RunSettings, root_dir: str | os.PathLike[str] | None, varied: object = None) -> Path:
    """Returns `root_dir`, or else the call's default folder. `varied` is the space of a sweep."""
    if root_dir:
        return files.local_path(root_dir, "root_dir")
    env = setup.experiment.env or Path(str(setup.experiment.dataset)).name
    name = f"{name_of(setup.experiment.algorithm).lower()}_{env if isinstance(env, str) else name_of(env)}"
    suffix = "" if varied is None else "_sweep"
    if instances_in(setup.experiment):  # Nothing tells whether it is the env of an earlier call.
        varied = secrets.token_hex()
    return default_folder(Path("runs", re.sub(r"[^\w.-]", "", name) + suffix), setup, varied)


def _summary(root: Path) -> dict[str, Any]:
    return dict(json.loads((root / "summary.json").read_text()))


def _check_arguments(env: Any, algorithm: Any, experiment: dict[str, Any], others: dict[str, tuple[Any, type]]) -> None:
    """Refuses the usual mistakes in a call of `train`. `others` has each argument's value and its type."""
    for name, given in {"env": env, "eval_env": experiment.get("eval_env")}.items():
        if is_instance(given) and not getattr(others["runtime"][0], "one_process", False):
            spec = getattr(given, "spec", None)
            making = f"gymnasium.make({spec.id!r})" if spec else f"{name_of(getattr(given, 'unwrapped', given))}(...)"
            raise ConfigError(
                f"{name} is an instance, but each process makes its own envs. Pass {name}=lambda: {making}, or "
                "runtime=distrl.Runtime(one_process=True)."
            )
    if not isinstance(algorithm, Algorithm):
        raise ConfigError(f"algorithm is {algorithm!r}, but must be an instance, such as distrl.PPO().")
    for name, (value, kind) in others.items():
        if not isinstance(value, kind | None):
            raise ConfigError(f"{name} is {value!r}, but must be a distrl.{kind.__name__}(...).")
    known = [field.name for field in dataclasses.fields(Experiment)]
    for name in experiment.keys() - set(known):
        kinds = (type(algorithm), Runtime, Policies)
        homes = [kind for kind in kinds if name in getattr(kind, "__dataclass_fields__", ())]
        hint = f" Pass it to {homes[0].__name__}(...)." if homes else did_you_mean(name, [*known, "steps", "root_dir"])
        raise ConfigError(f"distrl.train has no argument {name!r}.{hint}")


def _preset_fields(algorithm: Algorithm) -> dict[str, Any]:
    """Returns the fields of `Experiment` that the algorithm's preset, such as `ppo.gin`, binds."""
    presets = [PRESETS / f"{kind.__name__.lower()}.gin" for kind in ALGORITHMS if isinstance(algorithm, kind)]
    bindings = [s for s in read_statements([path for path in presets if path.exists()], []) if isinstance(s, Binding)]
    return {b.parameter: b.value for b in bindings if b.owner == "Experiment" and b.parameter != "algorithm"}
