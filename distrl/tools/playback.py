"""Plays a run's checkpoints in its env as eval does, from the run's folder alone, and writes videos."""

import contextlib
import dataclasses
import inspect
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from distrl.acting.driver import Until
from distrl.acting.episodes import columns, summarize
from distrl.acting.evaluation import ActorCache, EvalPlayer, greedy_seats
from distrl.acting.matches import MatchRunner, Player, opponent_named, sides_of
from distrl.acting.trained import REBUILDING, find_checkpoint, fitted
from distrl.config.build import env_errors_located, run_spec_for
from distrl.config.gin.python_objects import MAIN_OF, MissingObject, advising
from distrl.config.gin.resolve import GinConfig, own_gin_state, resolve_available
from distrl.config.gin.statements import Binding, Reference, Statement, read_statements, values_in
from distrl.config.python.changes import installed, recorded
from distrl.config.run_settings import bind, bind_part
from distrl.config.run_spec import RunSpec
from distrl.core import curriculum
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError, RunError, missing_module
from distrl.core.experiment import Experiment
from distrl.core.specs import Spaces, flat_spaces
from distrl.envs.batch import Envs
from distrl.envs.camera import Camera
from distrl.envs.make import make_plain, resolve_env
from distrl.envs.slots import num_eval_envs
from distrl.monitoring.clip import resized
from distrl.population.policies import Lineup, agents_by_policy
from distrl.saving.checkpoints import Checkpoint, Checkpoints, default_policy, saved_policies

# What playing needs of a config. The rest may name files and modules that only training needs.
_PLAY_SETTINGS = [
    *(f"Experiment.{name}" for name in ("env", "env_arguments", "wrappers", "algorithm", "seed", "num_envs")),
    *(f"Experiment.{name}" for name in ("eval_episodes", "eval_max_episode_steps", "info_metrics", "check_spaces")),
    *(f"Policies.{name}" for name in ("assignment", "algorithms", "frozen", "population")),
    *(f"Experiment.{name}" for name in ("num_eval_envs", "max_items", "dataset", "env_parameters", "constraints")),
]
_EVAL_ENV_SETTINGS = [f"Experiment.{name}" for name in ("eval_env", "eval_env_arguments", "best_eval_env")]

_ENV_PATH = "env/distrl.python_object.path"
_SCRIPT_STATE_ADVICE = "Pass --env=module:name, for a function that makes that change and returns the env."
# The options of ffmpeg, by suffix.
_VIDEO_FORMATS = {
    # H.264 in the pixel format that every player reads, which needs even sides.
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -pix_fmt yuv420p -movflags +faststart",
    # A palette for each frame, since one for all would hold every frame in memory. Browsers slow a GIF above 50 fps.
    # Without `-gifflags 0`, ffmpeg compares frames across palettes, and leaves out pixels that did change.
    ".gif": "-vf fps=min(source_fps\\,50),split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1 "
    "-gifflags 0",
}


@dataclasses.dataclass(frozen=True)
class Playback:
    """A lineup of checkpoints in an env, ready to play."""

    run_spec: RunSpec
    policy: str  # The one that was asked for. The others in its lineup play along.
    lineup: Lineup
    checkpoints: dict[str, Checkpoint]
    envs: Envs
    camera: Camera | None  # If there is one, `envs` is what it films.

    def results(self, video_path: Path | None = None) -> dict[str, dict[str, Any]]:
        """Plays eval's episodes. Returns eval's metrics and each return, by policy. A video needs the camera."""
        player = EvalPlayer(self.run_spec.experiment, self.envs)
        seats = greedy_seats(self.run_spec, self.lineup, self.checkpoints, ActorCache())
        if video_path and player.may_replay:
            player.play(seats)  # It finds the limit first, so that the video shows each episode once.
        with self._filming(video_path) as take_frame:
            episodes = player.play(seats, until=take_frame)
        results = {}
        for name, agents in agents_by_policy(self.lineup).items():
            found = columns(episodes, agents)
            about = {"env_steps": self.checkpoints[name].clock.env_steps, "frozen": name not in self.run_spec.trained}
            results[name] = (
                about
                | summarize(found)
                | self.run_spec.experiment.limit_metrics
                | {"returns": found.get("return_mean", [])}
            )
        return results

    def against(self, opponent: str, video_path: Path | None = None) -> dict[str, dict[str, float]]:
        """Plays an opponent. Returns the shares of wins, draws and losses, and the returns, by the policy's side."""
        run_spec = self.run_spec
        if len(run_spec.env.spaces) < 2:
            raise ConfigError("--against needs an env with several agents, and this has one. Leave it out.")
        ours = Player(run_spec.policies[self.policy].policy, self.checkpoints[self.policy].weights)
        _, theirs = opponent_named(opponent, run_spec.env.spaces)
        results = {}
        with self._filming(video_path) as take_frame:
            runner = MatchRunner(EvalPlayer(run_spec.experiment, self.envs), run_spec.experiment.seed, take_frame)
            for seat, side in sides_of(run_spec, self.policy).items():
                match = runner.play(ours, side, theirs)
                results[seat] = summarize(match.columns() | {"return_mean": match.returns})
        return results

    @contextlib.contextmanager
    def _filming(self, path: Path | None) -> Iterator[Until]:
        """Yields a driver's `until` that adds a frame to the video before each step, and never ends the play."""
        if not (path and self.camera):
            yield None
            return
        frame = self.camera.frame
        with _video_writer(path, self.camera.fps, frame().shape) as add:
            yield lambda: add(frame())


@contextlib.contextmanager
def opened(
    root: Path, policy: str | None, which: str, changes: Mapping[str, Any], films: bool = False
) -> Iterator[Playback]:
    """Opens a run for playing. Its gin bindings hold inside the block.

    Args:
        which: The checkpoint: `latest`, `best` or a number of env steps.
        changes: Fields of `Experiment` to override. A value of None leaves the run's.
        films: Whether the env must render, for a video.
    """
    name, checkpoint = find_checkpoint(root, policy or _default_policy(root, which), which)
    overrides = [f"Experiment.{field} = {value!r}" for field, value in changes.items() if value is not None]
    statements = read_statements([root / "config.gin"], overrides)
    env = changes.get("env")
    statements, new_env = _with_env(statements, env) if env else (statements, None)
    with own_gin_state(), contextlib.ExitStack() as stack:
        stack.enter_context(advising(_SCRIPT_STATE_ADVICE))
        # Another env answers for the changes that the config cannot say.
        with stack.enter_context(installed(recorded(statements, with_digests=not new_env))).after():
            if env:
                resolve_env(env)  # Its module may hold the run's networks too.
            config = _config(statements, new_env, checkpoint)
            with advising(REBUILDING):
                setup = bind(config)
        played = _played_experiment(setup.experiment, checkpoint, has_env_flag=bool(env))
        with env_errors_located(setup):
            # One env plays the episodes in turn for a video, so that no frame has to wait in memory.
            camera = Camera(played) if films else None
            size = num_eval_envs(setup.experiment) or 1
            envs = camera.envs if camera else make_plain(played, size, for_eval=True, tries_first=True)
        stack.callback((camera or envs).close)
        run_spec = run_spec_for(setup, envs)
        if run_spec.env.is_external:
            raise ConfigError(
                "This run's env is a distrl.External. Pass --env, or call distrl.load_policy in the simulator."
            )
        lineup = next((lineup for lineup in run_spec.lineups if name in lineup.values()), None)
        if not lineup:
            choices = ", ".join(run_spec.policies)
            raise ConfigError(f"{root / 'config.gin'} gives {name!r} no agent. Set --policy to one of: {choices}.")
        checkpoints = {}
        for other in agents_by_policy(lineup):
            saved = checkpoint if other == name else _partner_checkpoint(root, other, which, checkpoint)
            networks = run_spec.policies[other].policy
            _check_spaces(other, saved, networks.spaces)
            checkpoints[other] = fitted(saved, networks)
        yield Playback(run_spec, name, lineup, checkpoints, envs, camera)


def _played_experiment(experiment: Experiment, checkpoint: Checkpoint, has_env_flag: bool) -> Experiment:
    """Returns the settings of the env to play: eval's first, with its parameters as they stood at the checkpoint."""
    if experiment.env is None:
        raise ConfigError("This run learned from a dataset, and has no env. Pass one, such as --env=CartPole-v1.")
    played = next(iter(experiment.eval_envs().values()))
    if has_env_flag and played.env != experiment.env:  # --env outranks an eval env of another kind.
        played = experiment
    if not played.env_parameters:
        return played
    saved = curriculum.as_setting(checkpoint.env_parameters or {})
    return dataclasses.replace(played, env_parameters=played.env_parameters | saved)


def _check_spaces(name: str, checkpoint: Checkpoint, spaces: Spaces) -> None:
    found = differences(flat_spaces(spaces), flat_spaces(Spaces.from_json(checkpoint.spaces)))
    if changed := in_words(found[:1], "in the checkpoint"):
        if checkpoint.env == "":
            raise ConfigError(f"This env does not fit the run's dataset: {changed}. Pass the dataset's env.")
        raise ConfigError(f"The env has changed since {name!r} trained: {changed}. Use the env as it was.")


def _default_policy(root: Path, which: str) -> str | None:
    """Returns a population's best member, or else the first policy that trained. None if there is no choice."""
    stores = {name: Checkpoints(root, name) for name in saved_policies(root)}
    if len(stores) < 2:
        return None
    trained = {name: latest.base for name, store in stores.items() if (latest := store.latest()) and not latest.frozen}
    if len(set(trained.values())) != 1:
        return next(iter(trained), None)
    return default_policy(root, which)


def _partner_checkpoint(root: Path, name: str, which: str, lead: Checkpoint) -> Checkpoint:
    """Returns the checkpoint of a policy that plays along with `lead`: of the same kind, or else the nearest in steps.

    Policies are saved at steps of their own, and a frozen one has no best.
    """
    store = Checkpoints(root, name)
    if name not in saved_policies(root):
        raise ConfigError(f"{store.folder} is missing or empty. Copy it from the folder of the learner of {name!r}.")
    if which == "latest" or (which == "best" and store.best.is_file()):
        return find_checkpoint(root, name, which)[1]
    steps = [int(path.stem) for path in store.paths()]
    nearest = min(steps, key=lambda step: abs(step - lead.clock.env_steps), default="latest")
    return find_checkpoint(root, name, str(nearest))[1]


def _config(statements: list[Statement], name: str | None, checkpoint: Checkpoint) -> GinConfig:
    """Returns the part of the config that playing needs, or raises if it lacks an object that no flag stands in for.

    `name` is the value of --env, unless that is the run's own env.
    """
    needed = _PLAY_SETTINGS + _EVAL_ENV_SETTINGS
    for key in ("Experiment.env", "Experiment.env_arguments", "Experiment.wrappers", "Experiment.eval_env"):
        try:
            with own_gin_state():
                bind_part(statements, key)
        except MissingObject as error:
            if key == "Experiment.wrappers" and not (name and inspect.isfunction(resolve_env(name))):
                raise ConfigError(
                    f"{error} Pass --env=module:name, for a function that makes the wrapped env."
                ) from None
            if not name:
                whole = " with its arguments" if key == "Experiment.env_arguments" else ""
                raise ConfigError(
                    f"{error} Pass --env=module:name, for a class or function that makes the env{whole}."
                ) from None
            needed = [
                other for other in needed if other not in (_EVAL_ENV_SETTINGS if key in _EVAL_ENV_SETTINGS else [key])
            ]
    return resolve_available([_for_playing(statement, checkpoint) for statement in statements], needed)


def _with_env(statements: list[Statement], name: str) -> tuple[list[Statement], str | None]:
    """Keeps either the run's own binding of the env or that of --env, which is last in `statements`.

    Returns the statements, and `name` unless it is the run's own env.
    """
    bindings = [statement for statement in statements if isinstance(statement, Binding)]
    *earlier, given = (binding for binding in bindings if binding.key == "Experiment.env")
    trained_on = next((binding.value for binding in bindings if binding.key == _ENV_PATH), None)
    # As a name, module:Class would mean an id such as Class-v0, which may have other arguments.
    is_the_same = trained_on == f"{MAIN_OF}{name.replace('.py:', ':')}" or trained_on == name
    kept = [statement for statement in statements if statement not in ([given] if is_the_same else earlier)]
    return kept, None if is_the_same or name in (binding.value for binding in earlier) else name


def _for_playing(statement: Statement, checkpoint: Checkpoint) -> Statement:
    """Opens no window, and leaves the env's parameters to the checkpoint if gin cannot say them."""
    if not isinstance(statement, Binding):
        return statement
    value = statement.value
    if statement.key == "Experiment.env_arguments" and isinstance(value, dict):
        value = {key: part for key, part in value.items() if (key, part) != ("render_mode", "human")}
    if statement.key == "Experiment.env_parameters" and values_in(value, Reference) and checkpoint.env_parameters:
        value = dict.fromkeys(checkpoint.env_parameters, 0)
    return dataclasses.replace(statement, value=value)


@contextlib.contextmanager
def _video_writer(path: Path, fps: float, shape: tuple[int, ...]) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that takes each frame. The file appears whole or not at all."""
    try:
        import imageio_ffmpeg
    except ImportError as error:
        raise missing_module("--video", error) from None
    suffix = path.suffix.lower()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial").absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another --video.") from None
    source = f"-y -loglevel error -f rawvideo -pix_fmt rgb24 -s {shape[1]}x{shape[0]} -r {fps} -i -"
    arguments = f"{source} {_VIDEO_FORMATS[suffix]} -f {suffix[1:]}".split()
    try:
        with tempfile.TemporaryFile() as errors:
            command = [imageio_ffmpeg.get_ffmpeg_exe(), *arguments, str(partial)]
            encoder = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=errors)

            def add(frame: np.ndarray) -> None:
                assert encoder.stdin
                encoder.stdin.write(resized(frame, shape).tobytes())

            try:
                with contextlib.suppress(BrokenPipeError):  # ffmpeg's exit code and message say more.
                    yield add
            finally:
                encoder.communicate()
            if encoder.returncode:
                errors.seek(0)
                cause = errors.read().decode(errors="replace").strip().partition("\n")[0]
                raise RunError(f"ffmpeg could not write {path}: {cause or f'exit code {encoder.returncode}'}")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
