"""Whether a run has what its datasets and its hindsight need."""

from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.core import nests
from distrl.core.settings import SettingError, name_of
from distrl.core.types import ACHIEVED_GOAL, DESIRED_GOAL


def check_data(run_spec: RunSpec) -> None:
    experiment, runtime, specs = run_spec.experiment, run_spec.runtime, run_spec.trained.values()
    has_clients = run_spec.env.is_external or runtime.env_hosts
    readers = [spec for spec in specs if spec.replay.from_dataset]
    if experiment.dataset and not readers:
        name = name_of(experiment.algorithm)
        fix = f"Set {name}.demonstrations" if hasattr(experiment.algorithm, "demonstrations") else "Use BC or IQL"
        raise SettingError(experiment, "dataset", f"is set, but {name} would not read it. {fix}, or remove it.")
    if readers and not experiment.dataset:
        problem = "needs Experiment.dataset, which is not set. Name a recording or a Minari dataset there."
        raise SettingError(readers[0].algorithm, "demonstrations", problem)
    if any(spec.replay.is_offline != experiment.is_offline for spec in specs):
        problem = "mixes offline algorithms with others. Train them in runs of their own, and use Policies.start_from."
        raise SettingError(run_spec.policy_settings, "algorithms", problem)
    if experiment.is_offline and (has_clients or run_spec.policy_settings.population or "collect" in experiment.record):
        problem = "has no collectors. Remove any distrl.External, env_hosts, population and record='collect'."
        raise SettingError(experiment, "algorithm", f"is {name_of(experiment.algorithm)}, which {problem}")
    for spec in specs:
        if spec.replay.hindsight:
            _check_goals(spec, bool(has_clients))


def _check_goals(spec: PolicySpec, has_clients: bool) -> None:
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
