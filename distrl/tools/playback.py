"""Plays a run's checkpoints in its env as eval does, from the run's folder alone."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from distrl.acting.driver import Driver, Seat
from distrl.acting.episodes import columns, summarize
from distrl.acting.evaluation import eval_seeds, greedy_seats
from distrl.acting.trained import REBUILDING, find_checkpoint
from distrl.config.bindings import Resolved, own_gin_state, resolve_available, used_by
from distrl.config.gin_config import bind_part, make_run_spec
from distrl.config.gin_files import Binding, Statement, read_statements
from distrl.config.python_objects import MAIN_OF, Unavailable, advising
from distrl.config.run_spec import RunSpec
from distrl.core.errors import ConfigError, differences
from distrl.core.specs import Spaces, flat_spaces
from distrl.envs.camera import Camera
from distrl.envs.make import make_plain, resolve_env
from distrl.population.lineups import Lineup, agents_by_policy
from distrl.saving.checkpoints import Checkpoint, Checkpoints, default_policy, saved_policies
from distrl.tools import video

# The rest may name files and modules that only training needs.
_NEEDED = [
    *(f"Experiment.{name}" for name in ("env", "env_arguments", "wrappers", "algorithm", "seed", "num_envs")),
    *(f"Experiment.{name}" for name in ("eval_episodes", "eval_max_episode_steps", "info_metrics", "check_spaces")),
    *(f"Policies.{name}" for name in ("assignment", "algorithms", "frozen", "population")),
]

_ENV_PATH = "env/distrl.python_object.path"

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Playback:
    run_spec: RunSpec
    policy: str  # The one that was asked for. The others in its lineup play along.
    lineup: Lineup
    checkpoints: dict[str, Checkpoint]

    def results(self) -> dict[str, dict[str, Any]]:
        """By policy, the values of a row of eval's, and each episode's return."""
        experiment, seeds = self.run_spec.experiment, eval_seeds(self.run_spec.experiment)
        with contextlib.closing(make_plain(experiment, len(seeds), for_eval=True)) as envs:
            driver = Driver(envs, self._seats(), seeds, experiment.info_reductions)
            episodes = driver.run(max_episodes=experiment.eval_episodes)
        results = {}
        for name, agents in agents_by_policy(self.lineup).items():
            found, checkpoint = columns(episodes, agents), self.checkpoints[name]
            about = {"env_steps": checkpoint.clock.env_steps, "frozen": name not in self.run_spec.trained}
            results[name] = about | summarize(found) | {"returns": found.get("return_mean", [])}
        return results

    def film(self, path: Path) -> None:
        """Plays the episodes of `results` one after another, so that no frame has to wait in memory."""
        experiment, seeds, seats = self.run_spec.experiment, eval_seeds(self.run_spec.experiment), self._seats()
        with (
            contextlib.closing(Camera(experiment)) as camera,
            video.streaming(path, camera.fps, camera.frame().shape) as add,
        ):
            for env, seed in enumerate(seeds):
                share = len(range(env, experiment.eval_episodes, len(seeds)))
                Driver(camera.envs, seats, [seed]).run(max_episodes=share, until=lambda: add(camera.frame()))

    def _seats(self) -> list[Seat]:
        return greedy_seats(self.run_spec, self.lineup, self.checkpoints)


@contextlib.contextmanager
def opened(root: Path, policy: str | None, which: str, changes: Mapping[str, Any]) -> Iterator[Playback]:
    """The run's gin bindings hold inside the block. `changes` has fields of `Experiment`, or None for the run's."""
    name, checkpoint = find_checkpoint(root, policy or _lead(root, which), which)
    config = _config(root, {field: value for field, value in changes.items() if value is not None})
    with own_gin_state():
        with advising(REBUILDING):
            run_spec = make_run_spec(config)
        lineup = next((lineup for lineup in run_spec.lineups if name in lineup.values()), None)
        if not lineup:
            choices = ", ".join(run_spec.policies)
            raise ConfigError(f"{root / 'config.gin'} gives {name!r} no agent. Set --policy to one of: {choices}.")
        chosen = {
            other: checkpoint if other == name else _companion(root, other, which, checkpoint)
            for other in agents_by_policy(lineup)
        }
        for other, stored in chosen.items():
            ours = flat_spaces(run_spec.policies[other].policy.spaces)
            changed = differences(ours, flat_spaces(Spaces.from_json(stored.spaces)), "in the checkpoint")
            if changed:
                raise ConfigError(f"The env has changed since {other!r} trained: {changed[0]}. Use the env as it was.")
        yield Playback(run_spec, name, lineup, chosen)


def _lead(root: Path, which: str) -> str | None:
    """A population's best member, or else the first policy that trained."""
    stores = {name: Checkpoints(root, name) for name in saved_policies(root)}
    if len(stores) < 2:
        return None
    trained = {name: latest.base for name, store in stores.items() if (latest := store.latest()) and not latest.frozen}
    if len(set(trained.values())) != 1:
        return next(iter(trained), None)
    return default_policy(root, which)


def _companion(root: Path, name: str, which: str, lead: Checkpoint) -> Checkpoint:
    """Policies are saved at steps of their own, and a frozen one has no best."""
    store = Checkpoints(root, name)
    if name not in saved_policies(root):
        raise ConfigError(f"{store.folder} is missing or empty. Copy it from the folder of the learner of {name!r}.")
    if which == "latest" or (which == "best" and store.best.is_file()):
        return find_checkpoint(root, name, which)[1]
    steps = [int(path.stem) for path in store.paths()]
    nearest = min(steps, key=lambda step: abs(step - lead.clock.env_steps), default="latest")
    return find_checkpoint(root, name, str(nearest))[1]


def _config(root: Path, changes: Mapping[str, Any]) -> Resolved:
    statements = read_statements([root / "config.gin"], [f"Experiment.{k} = {v!r}" for k, v in changes.items()])
    if "env" in changes:
        statements = _with_env(statements, changes["env"])
    needed = list(_NEEDED)
    for key in ("Experiment.env", "Experiment.env_arguments", "Experiment.wrappers"):
        try:
            with own_gin_state():
                bind_part(statements, key)
        except Unavailable as error:
            if "env" not in changes:
                raise ConfigError(
                    f"{error} Pass --env=module:name, for a class or function that makes the env."
                ) from None
            log.warning(f"{error} So {key} is left out, and the env of --env has to make up for that.")
            needed.remove(key)
    return resolve_available([_without_window(statement) for statement in used_by(needed, statements)])


def _with_env(statements: list[Statement], name: str) -> list[Statement]:
    """`statements` has the run's own binding of the env, and then that of `name`."""
    resolve_env(name)  # Its module may hold the run's networks too.
    bindings = [statement for statement in statements if isinstance(statement, Binding)]
    *earlier, given = (binding for binding in bindings if binding.key == "Experiment.env")
    trained_on = next((binding.value for binding in bindings if binding.key == _ENV_PATH), None)
    # As a name, module:Class would mean an id such as Class-v0, which may have other arguments.
    is_the_same = trained_on == f"{MAIN_OF}{name.replace('.py:', ':')}" or trained_on == name
    return [statement for statement in statements if statement not in ([given] if is_the_same else earlier)]


def _without_window(statement: Statement) -> Statement:
    if not (
        isinstance(statement, Binding)
        and statement.key == "Experiment.env_arguments"
        and isinstance(statement.value, dict)
    ):
        return statement
    kept = {key: value for key, value in statement.value.items() if (key, value) != ("render_mode", "human")}
    return dataclasses.replace(statement, value=kept)
