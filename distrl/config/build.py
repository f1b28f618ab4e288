"""Builds the `RunSpec` and its policies from a run's settings, in the same way for gin and for Python."""

import contextlib
import dataclasses
from collections.abc import Sequence

from distrl.config.env_description import EnvDescription
from distrl.config.gin.python_objects import held_objects, hold
from distrl.config.gin.registry import find_configurable, import_without_env, modules_named
from distrl.config.gin.resolve import GinConfig, clear_gin, resolve
from distrl.config.gin.statements import Statement, helpers_in, names_in, used_by
from distrl.config.python import changes, pickling
from distrl.config.run_settings import RunSettings, bind, env_errors_located, errors_at, errors_located
from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.config.weight_limits import refusing_large_networks
from distrl.core import nests
from distrl.core.algorithm import Algorithm, Policy, framework_of
from distrl.core.errors import NeedsTensorFlow, did_you_mean
from distrl.core.lazy import is_forked_from_tensorflow, is_whole_install
from distrl.core.settings import SettingError, name_of
from distrl.core.specs import Spaces
from distrl.core.types import ACHIEVED_GOAL, DESIRED_GOAL
from distrl.engine.policy import EnginePolicy
from distrl.envs.batch import Envs
from distrl.envs.make import make_plain
from distrl.population.pbt import PBT
from distrl.population.policies import Entry, Lineup, agents_by_policy, best_match, make_lineups

ALGORITHM_KEYS = ("Experiment.algorithm", "Policies.algorithms")


def build_run_spec(settings: RunSettings, env: EnvDescription) -> RunSpec:
    """Builds each policy for the env's spaces, and refuses settings that do not go with the env or with each other."""
    experiment, runtime, policy_settings, config = settings[:4]
    with errors_located(config):
        if env.is_external or runtime.env_hosts:
            _check_clients(settings, env)
        if env.is_external:  # Greedy clients are its eval.
            experiment = dataclasses.replace(experiment, num_eval_envs=0)
        entries, lineups = make_lineups(policy_settings, env.spaces)
    policies = {name: _policy_spec(settings, env, name, entry, lineups) for name, entry in entries.items()}
    run_spec = RunSpec(experiment, runtime, policy_settings, policies, lineups, config, env)
    with errors_located(config):
        _check_data(run_spec)
        if experiment.constraints and (len(env.spaces) > 1 or policy_settings.population or policy_settings.algorithms):
            problem = "needs one agent and one policy. Remove it, or any population and Policies.algorithms."
            raise SettingError(experiment, "constraints", problem)
        if runtime.repeatable:
            _check_repeatable(run_spec)
    return run_spec


def _policy_spec(
    settings: RunSettings, env: EnvDescription, name: str, entry: Entry, lineups: list[Lineup]
) -> PolicySpec:
    """Builds one policy, with tables for the lineup in which it plays the most agents."""
    experiment, runtime, policies, config = settings[:4]
    agents = max((agents_by_policy(lineup).get(name, []) for lineup in lineups), key=len)
    algorithm = best_match(policies.algorithms, entry.base) or experiment.algorithm
    assert algorithm is not None
    statements = None if settings.is_from_python else config.statements()
    with errors_at(config.origin("Experiment.env"), f"policy {name!r}" if len(env.spaces) > 1 else None):
        spaces = dataclasses.replace(env.spaces[agents[0]], costs=tuple(sorted(experiment.constraints or ())))
        policy = build_policy(algorithm, spaces, entry.base, statements)
    with errors_located(config):
        _check_backend(settings, algorithm, policy)
    replay = algorithm.replay(experiment.num_envs * max(1, runtime.env_hosts) * len(agents))
    if isinstance(policies.population, PBT) and entry.kind == "member":
        with errors_located(config):
            _check_ranges(policies.population, algorithm)
    by_field = runtime.table_format == "columns"
    return PolicySpec(name, algorithm, policy, replay, entry, tuple(env.spaces), by_field)


def run_spec_for(settings: RunSettings, envs: Envs) -> RunSpec:
    """Returns the run spec of a process that has made its envs."""
    return build_run_spec(settings, EnvDescription.of(settings.experiment, settings.config, envs))


def run_spec_without_env(settings: RunSettings, env: EnvDescription) -> RunSpec:
    """Returns the run spec of a process without the env. It refuses a name that no role knows."""
    for binding in settings.config.bindings.values():
        for name in names_in([binding]) & settings.config.unknown & set(env.unknown):
            find_configurable(name, binding.origin)
    return build_run_spec(settings, env)


def make_run_spec(config: GinConfig) -> RunSpec:
    """Binds a config and returns its run spec, for a check from outside any run. It makes one env, for its spaces."""
    settings = bind(config)
    with env_errors_located(settings):
        envs = make_plain(settings.experiment, 1)
    with contextlib.closing(envs):
        return run_spec_for(settings, envs)


def _check_clients(settings: RunSettings, env: EnvDescription) -> None:
    """Refuses what needs envs in the collector, in a run whose steps come from clients."""
    experiment, runtime, policies = settings[:3]
    if env.is_external and runtime.env_hosts:
        raise SettingError(runtime, "env_hosts", "is set, but a distrl.External has nothing to step. Set it to 0.")
    if runtime.one_process:
        raise SettingError(runtime, "one_process", "is set, but clients need a collector that never pauses. Remove it.")
    if policies.population:
        raise SettingError(policies, "population", "needs envs in each collector, and these are in clients. Remove it.")
    if experiment.env_parameters:
        raise SettingError(experiment, "env_parameters", "needs envs in each collector, and these are in clients.")
    needs_eval = experiment.eval_env or experiment.held_out_steps or experiment.eval_callback
    if env.is_external and (needs_eval or "eval" in experiment.record):
        problem = "is a distrl.External, which has no eval role. Remove eval_env, held_out_steps, eval_callback and "
        problem += "record='eval'."
        raise SettingError(experiment, "env", problem)


def _check_backend(settings: RunSettings, algorithm: Algorithm, policy: Policy) -> None:
    """Refuses a policy that needs another backend than the run's."""
    needs = {"tensorflow" if isinstance(policy, EnginePolicy) else framework_of(policy)}
    needs |= {"torch"} if algorithm.needs_torch or getattr(policy, "needs_torch", False) else set()
    name, runtime = name_of(algorithm), settings.runtime
    if settings.backend == "torch" and "tensorflow" in needs:
        cause = "is 'torch'" if runtime.backend == "torch" else "must be torch for some of this run's networks"
        fix = "Replace any KerasEncoder with a TorchEncoder, or train it without torch."
        raise SettingError(runtime, "backend", f"{cause}, but {name}'s networks need TensorFlow. {fix}")
    if settings.backend == "tensorflow" and "torch" in needs:
        other_fix = f", or give the class {name} the line needs_torch = True" if runtime.backend == "auto" else ""
        problem = f"is {runtime.backend!r}, but {name} or one of its networks needs torch."
        raise SettingError(runtime, "backend", f"{problem} Set it to 'torch'{other_fix}.")


def _check_ranges(pbt: PBT, algorithm: Algorithm) -> None:
    """Refuses PBT ranges for anything but the inputs of an update, which would need a new graph or new tables."""
    changeable = algorithm.hyperparameters(0, None)
    kind = name_of(algorithm)
    for name, ends in (pbt.ranges or {}).items():
        if name not in changeable:
            choices = f"It can change {', '.join(changeable) or 'nothing'}.{did_you_mean(name, changeable)}"
            raise SettingError(pbt, "ranges", f"names {name!r}, which {kind} cannot change during a run. {choices}")
        for value in (*ends, *(pbt.initial or {}).get(name, ())):
            try:
                algorithm.with_values({name: value})
            except SettingError as error:
                raise SettingError(pbt, "ranges", f"or PBT.initial goes too far: {error}", "initial") from None


def _check_data(run_spec: RunSpec) -> None:
    """Refuses a run that lacks what its datasets or its hindsight need."""
    experiment = run_spec.experiment
    specs = run_spec.trained.values()
    has_clients = run_spec.env.is_external or run_spec.runtime.env_hosts > 0
    readers = [spec for spec in specs if spec.replay.from_dataset]
    if experiment.dataset and not readers:
        name = name_of(experiment.algorithm)
        fix = f"Set {name}.demonstrations" if hasattr(experiment.algorithm, "demonstrations") else "Use BC or IQL"
        raise SettingError(experiment, "dataset", f"is set, but {name} would not read it. {fix}, or remove it.")
    if any(spec.replay.is_offline != experiment.is_offline for spec in specs):
        problem = "mixes offline algorithms with others. Train them in runs of their own, and use Policies.start_from."
        raise SettingError(run_spec.policy_settings, "algorithms", problem)
    if experiment.is_offline and (has_clients or run_spec.policy_settings.population or "collect" in experiment.record):
        problem = "has no collectors. Remove any distrl.External, env_hosts, population and record='collect'."
        raise SettingError(experiment, "algorithm", f"is {name_of(experiment.algorithm)}, which {problem}")
    for spec in specs:
        if spec.replay.hindsight:
            _check_goals(spec, has_clients)


def _check_repeatable(run_spec: RunSpec) -> None:
    """Refuses whatever would make two runs of one seed differ."""
    runtime = run_spec.runtime
    replayed = [spec.algorithm for spec in run_spec.trained.values() if spec.replay.limiter.kind == "ratio"]
    problem = ""
    if run_spec.env.is_external or runtime.env_hosts:
        problem = "clients, of a distrl.External or of Runtime.env_hosts, send steps at their own pace. Give the "
        problem += "collectors the env itself"
    elif run_spec.experiment.max_seconds is not None:
        problem = "Experiment.max_seconds ends each run at another step. Use Experiment.max_env_steps in its place"
    elif runtime.one_process:
        return
    elif replayed:
        problem = f"{name_of(replayed[0])} samples from replay, and Reverb's samplers take no seed. Set "
        problem += "Runtime.one_process, whose samplers do"
    elif runtime.learner_workers > 1:
        problem = "each of Runtime.learner_workers takes whichever steps come first. Use one worker"
    elif runtime.table_format == "columns":
        problem = "Runtime.table_format = 'columns' is for outside programs, which go at their own pace. Remove it"
    if problem:
        raise SettingError(runtime, "repeatable", f"is set, but {problem}.")


def _check_goals(spec: PolicySpec, has_clients: bool) -> None:
    """Refuses hindsight unless the collector has one agent's env, with goals in its observation."""
    if has_clients or len(spec.env_agents) > 1:
        problem = "needs an env with one agent, in the collector itself. Turn it off."
        raise SettingError(spec.algorithm, "hindsight", problem)
    observation = spec.policy.spaces.observation
    fields = observation if isinstance(observation, dict) else {}
    shapes = [
        nests.map_leaves(lambda leaf: leaf.shape, fields[key]) for key in (ACHIEVED_GOAL, DESIRED_GOAL) if key in fields
    ]
    if len(shapes) < 2 or shapes[0] != shapes[1]:
        found = ", ".join(f"{path} {leaf.shape}" for path, leaf in nests.named_leaves(observation, "observation"))
        problem = (
            f"needs a Dict observation with {ACHIEVED_GOAL} and {DESIRED_GOAL} of one shape, but the env has {found}"
        )
        raise SettingError(spec.algorithm, "hindsight", f"{problem}. Add them, or turn it off.")


def build_policy(algorithm: Algorithm, spaces: Spaces, base: str, statements: Sequence[Statement] | None) -> Policy:
    """Builds an algorithm's policy in this process, or in the engine if only that has what it needs.

    `statements` are those that gave the policy `base` its algorithm, or None if that came from Python.
    """
    with contextlib.suppress(NeedsTensorFlow):
        with refusing_large_networks(algorithm):
            policy = algorithm.policy(spaces)
        if (is_whole_install() and not is_forked_from_tensorflow()) or not policy.needs_tensorflow:
            return policy
    if statements is None:
        source, modules = pickling.for_engine(algorithm, [algorithm])
    else:
        held = held_objects(used_by(ALGORITHM_KEYS, statements))
        source, _ = pickling.for_engine((statements, base, held), [])
        modules = set(modules_named(statements))
    recipe, _ = pickling.dump((changes.current().for_engine(), source))
    return EnginePolicy(recipe, modules, spaces)


def algorithm_from(recipe: bytes) -> Algorithm:
    """Rebuilds the algorithm of an `EnginePolicy`, in the engine. It replaces gin's bindings."""
    clear_gin()
    changed, source = pickling.load(recipe)
    with changes.install(changed).after():
        given = pickling.load(source)
    if isinstance(given, Algorithm):
        return given
    statements, base, held = given
    hold(held)
    if not changed.values:
        changes.install(changes.recorded(statements, with_digests=False))
    config = resolve(used_by(ALGORITHM_KEYS, statements, helpers_in(statements)), import_without_env)
    default, by_policy = config.bound(*ALGORITHM_KEYS)
    return best_match(by_policy, base) or default
