"""The commands that read a run's folder: `play`, `plot`, `export` and `track`."""

import contextlib
import importlib.util
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from absl import flags as absl_flags

from distrl.cli import flags
from distrl.core.errors import ConfigError, NeedsTensorFlow, RunError, did_you_mean, missing_module
from distrl.core.lazy import has_torch
from distrl.system import files
from distrl.system.files import local_path
from distrl.system.notices import PARENT_VARIABLE
from distrl.system.process import die_with_parent, say, stdout_to_stderr
from distrl.system.stop import Stop
from distrl.system.waits import Backoff

_FORMATS = ("saved_model", "onnx", "torch", "minari", "recording")
_UPLOAD_SECONDS = 2.0  # Between a tracker's uploads.
_SLOW_SECONDS = 20.0

log = logging.getLogger(__name__)


def _export_flags(values: Any) -> None:
    absl_flags.DEFINE_string("out", None, "The folder to write, or the .onnx or .pt2 file. Required.", values)
    formats = (
        "saved_model, onnx or torch; minari for the run's recordings, or recording for what is intact of damaged ones. "
        "Default: onnx if --out ends in .onnx, torch if in .pt2, and else saved_model."
    )
    absl_flags.DEFINE_string("format", None, formats, values)
    absl_flags.DEFINE_string("policy", None, "Which policy, if the run has several.", values)
    absl_flags.DEFINE_string("checkpoint", "latest", "best, latest, or a checkpoint's env steps.", values)


def export_command(usage: str, arguments: list[str]) -> int:
    """Write a trained policy as a SavedModel, ONNX or a torch program, or a recording as a Minari dataset."""
    values, _ = flags.parse(usage, arguments, flags.required_root_flag, _export_flags)
    root = flags.required_root_dir(values)
    from distrl.acting.exports import FILE_FORMATS

    suffixes = {kind: suffix for suffix, kind in FILE_FORMATS.items()}
    if not values.out:
        example = f"policy{suffixes.get(values.format, '')}"
        raise ConfigError(f"--out is missing. Say where the policy goes, such as --out={example}.")
    out = local_path(values.out, "--out")
    kind = values.format or FILE_FORMATS.get(out.suffix, "saved_model")
    if kind not in _FORMATS:
        choices = f"{', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}"
        raise ConfigError(f"--format is {kind!r}, but must be {choices}.{did_you_mean(kind, _FORMATS)}")
    if kind in ("minari", "recording"):
        if out.exists():
            raise ConfigError(f"{out} exists, so it stays. Give --out a new folder.")
        with _writing(out):
            print(_write_minari(root, values.policy, out) if kind == "minari" else _copy_intact(root, out))
        return 0
    from distrl.acting.trained import find_checkpoint

    name, checkpoint = find_checkpoint(root, values.policy, values.checkpoint)
    backend = _exporting_backend(root, checkpoint, kind)
    if backend == "tensorflow":
        _move_to_engine(root)
    with _writing(out):
        if kind in suffixes:
            _check_replaceable(out, suffixes[kind])
            lines = _write_file(root, checkpoint, out, kind, backend)
        else:
            lines = _write_saved_model(root, checkpoint, out)
    print(f"Wrote policy {name!r}, at {checkpoint.clock.env_steps:,} steps, to {out}.", *lines, sep="\n")
    return 0


@contextlib.contextmanager
def _writing(out: Path) -> Iterator[None]:
    """Turns a failure to write `out` into an error that says what to do."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error.strerror or error}. Choose another --out.") from None


def _copy_intact(root: Path, out: Path) -> str:
    """Copies what is intact of damaged recordings, and returns a report."""
    from distrl.replay.recordings import copy_intact

    kept = dict(copy_intact(root, out))
    if not any(kept.values()):
        raise ConfigError(f"There is no intact window of a recording at {root}.")
    return "".join(f"{path}: kept {count:,} windows\n" for path, count in kept.items()) + f"Wrote them to {out}."


def _exporting_backend(root: Path, checkpoint: Any, kind: str) -> str:
    """Returns the backend that writes a format. For ONNX it is the run's own, or else one that is installed."""
    from distrl.acting.trained import backends_of

    if kind == "torch":
        return "torch"
    try:
        backends = backends_of(root, checkpoint)
    except NeedsTensorFlow:
        return "tensorflow"
    if kind == "onnx":
        return backends[0] if has_torch() or len(backends) == 1 else "tensorflow"
    if "tensorflow" not in backends:
        raise ConfigError(
            "This run's networks or algorithm need torch, so it has no SavedModel. Use --out=policy.onnx or "
            "--out=policy.pt2."
        )
    return "tensorflow"


def _move_to_engine(root: Path | None) -> None:
    """On a light install, starts this command again in the engine, with the modules that the run's config names."""
    from distrl.config.gin.registry import modules_named
    from distrl.config.gin.statements import read_statements
    from distrl.engine import python as engine

    if engine.is_needed():
        modules = modules_named(read_statements([root / "config.gin"], []) if root else ())
        engine.switch("distrl.cli.main:main", modules, say, lambda: None)


def _write_minari(root: Path, policy: str | None, out: Path) -> str:
    """Writes a recording as a Minari dataset, and returns a report. `root` is a run's folder or a recording."""
    if not importlib.util.find_spec("minari"):
        _move_to_engine(None)
    from distrl.tools.export_minari import write_minari

    folder = root / "recordings" if (root / "recordings").is_dir() else root
    names = [path.name for path in folder.glob("*/") if any(path.glob("*.tfrecord"))]
    if not policy and len(names) > 1:
        raise ConfigError(f"{folder} has the recordings of several policies. Pass --policy: {', '.join(names)}.")
    episodes, steps = write_minari(folder / policy if policy else folder, out.absolute())
    return f"Wrote {episodes:,} episodes, with {steps:,} steps, to {out}."


def _write_saved_model(root: Path, checkpoint: Any, out: Path) -> list[str]:
    """Writes a SavedModel, unless that would replace anything but an earlier export. It has no lines to report."""
    from distrl.acting.trained import fitted, rebuilt
    from distrl.backends.tensorflow.exports import is_export, save_model

    if out.resolve() == Path.cwd():
        raise ConfigError(f"--out is the current folder, which an export would replace. Try --out={out / 'policy'}.")
    if out.exists() and not (out.is_dir() and (not any(out.iterdir()) or is_export(out))):
        raise ConfigError(f"{out} exists and is not just an earlier export, so it stays. Give --out a new folder.")
    with rebuilt(root, checkpoint) as policy:
        weights = fitted(checkpoint, policy).weights
        try:
            save_model(policy, weights, checkpoint.clock, out.resolve())
        except (OSError, ConfigError):
            raise
        except Exception as error:  # A user's own layer or agent can raise anything.
            cause = " ".join(str(error).split())[:300].rstrip(".")
            raise ConfigError(f"TensorFlow cannot save this policy: {cause}. Use distrl.load_policy.") from None
    return []


def _check_replaceable(out: Path, suffix: str) -> None:
    """Refuses an `out` that exists, unless it is a file with that suffix."""
    if out.is_dir():
        raise ConfigError(f"{out} is a folder, but this format is one file. Try --out={out / f'policy{suffix}'}.")
    if out.exists() and out.suffix != suffix:
        raise ConfigError(f"{out} exists and is no {suffix} file, so it stays. Give --out a new name.")


def _write_file(root: Path, checkpoint: Any, out: Path, kind: str, backend: str) -> list[str]:
    """Writes ONNX or a torch program, and returns the lines of a table of its inputs and outputs."""
    from distrl.acting.exports import write_file
    from distrl.acting.trained import fitted, rebuilt

    with rebuilt(root, checkpoint) as policy:
        model = write_file(policy, fitted(checkpoint, policy).weights, out, kind, backend)
    width = max(map(len, [*model.inputs, *model.outputs]))
    lines = [
        f"  {side:<6}  {name:<{width}}  {array.dtype.name:<7}  [{', '.join(['batch', *map(str, array.shape[1:])])}]"
        for side, arrays in (("input", model.inputs), ("output", model.outputs))
        for name, array in arrays.items()
    ]
    if any(name.partition("/")[0] == "state" for name in model.inputs):
        lines.append("Start each episode with a state of zeros, and then pass each next_state back in.")
    return lines


def _play_flags(values: Any) -> None:
    absl_flags.DEFINE_string("env", None, "An id, module:Id or module:function. Default: the run's env.", values)
    flags.define_count(values, "episodes", None, "Episodes to play. Default: as many as the run's eval.", least=1)
    absl_flags.DEFINE_string("checkpoint", "latest", "`latest`, `best`, or a checkpoint's env steps.", values)
    words = "Which policy, if the run has several. Its lineup plays along. Default: a population's best member."
    absl_flags.DEFINE_string("policy", None, words, values)
    flags.define_count(values, "seed", None, "Seeds the envs. Default: the run's, which gives eval's episodes.")
    absl_flags.DEFINE_string("video", None, "Film the episodes into this .mp4 or .gif file.", values)
    words = "Play from each seat against `random`, or against a run's policy, as in runs/a or runs/a@best."
    absl_flags.DEFINE_string("against", None, words, values)
    absl_flags.DEFINE_bool("json", False, "Print JSON.", values)


def play_command(usage: str, arguments: list[str]) -> int:
    """Play a trained policy, with no server, and optionally film it."""
    values, _ = flags.parse(usage, arguments, flags.required_root_flag, _play_flags)
    root = flags.required_root_dir(values).absolute()  # An env may move the process to another folder.
    video = None if values.video is None else local_path(values.video, "--video")
    if video and (video.suffix.lower() not in (".mp4", ".gif") or video.is_dir()):
        raise ConfigError(f"--video is {values.video!r}. Name a file that ends in .mp4 or .gif.")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    video_path = video and video.absolute()
    against = values.against
    if against not in (None, "random"):
        against = str(local_path(against, "--against").absolute())
    from distrl.system.env_isolation import sys_exit_refused

    with stdout_to_stderr(), sys_exit_refused():
        from distrl.tools.playback import opened

        changes = {"env": values.env, "eval_episodes": values.episodes, "seed": values.seed}
        with opened(root, values.policy, values.checkpoint, changes, films=bool(video)) as playback:
            results = playback.against(against, video_path) if against else playback.results(video_path)
    about = {"policy": playback.policy, "checkpoint": values.checkpoint, "seed": playback.run_spec.experiment.seed}
    if against:
        lines = [
            f"{playback.policy} as {seat}, against {values.against}: {_describe_games(one)}"
            for seat, one in results.items()
        ]
        if against != "random":
            lines.append("The policy is greedy and its opponent draws its actions, so to compare two, swap them too.")
        whole = about | {"against": values.against, "seats": results, "video": video and str(video)}
        print(json.dumps(whole, indent=2) if values.json else "\n".join(lines))
        return 0
    if values.json:
        rest = {"lineup": playback.lineup, "policies": results, "video": video and str(video)}
        sys.stdout.write(json.dumps(about | results[playback.policy] | rest, indent=2) + "\n")
        return 0
    for name, result in results.items():
        print(_describe_returns(name, result))
    team = results[playback.policy].get("team_return_mean")
    if team is not None:
        print(f"Team return: {team:,.2f}.")
    if video:
        print(f"Wrote {video}.")
    return 0


def _describe_games(result: dict[str, Any]) -> str:
    shares = ", ".join(f"{result[kind]:.1%} {kind}" for kind in ("wins", "draws", "losses"))
    return f"{shares}, over {result['episodes']:,} game{'s' * (result['episodes'] > 1)}."


def _describe_returns(name: str, result: dict[str, Any]) -> str:
    who = f"{name} (frozen)" if result["frozen"] else f"{name} at {result['env_steps']:,} steps"
    count = result["episodes"]
    if not count:
        return f"{who}: took part in no episode."
    shaped = f" Shaped for training: {result['shaped_return_mean']:,.2f}." if "shaped_return_mean" in result else ""
    cut = f" {result['cut_share']:.0%} were cut at {result['cut_at']:,.0f} steps." if "cut_at" in result else ""
    limits = {key.removeprefix("limit/"): limit for key, limit in result.items() if key.startswith("limit/")}
    costs = "".join(
        f" Its {key} is {result[f'info/{key}']:,.4g}, with a limit of {x:,.4g}." for key, x in limits.items()
    )
    return (
        f"{who}: return {result['return_mean']:,.2f} ± {result['return_std']:,.2f} "
        f"({result['return_min']:,.2f} to {result['return_max']:,.2f}), length {result['length_mean']:,.1f}, "
        f"over {count:,} episode{'s' * (count > 1)}.{shaped}{cut}{costs}"
    )


def _plot_flags(values: Any) -> None:
    absl_flags.DEFINE_string("out", "curves.png", "The picture to write: a .png, .svg or .pdf file.", values)


def plot_command(usage: str, arguments: list[str]) -> int:
    """Draw the learning curves of the runs in the given folders."""
    usage = usage.replace("[flags]", "RUN... [flags]")
    values, folders = flags.parse(usage, arguments, _plot_flags, positional=True)
    if not folders:
        raise ConfigError("Name the folder of one run or more, as in: distrl plot runs/a runs/b --out=curves.png")
    out = files.local_path(values.out, "--out")
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--out is {values.out!r}. Name a file that ends in .png, .svg or .pdf.")
    from distrl.tools import curves

    groups = curves.grouped(curves.read_runs([files.local_path(x, "The folder to plot") for x in folders], print))
    try:
        from distrl.tools import charts
    except ImportError as error:
        raise missing_module("Plotting", error) from None
    figure = charts.draw(groups)
    try:
        with files.replacing(out) as file:
            figure.savefig(file, format=out.suffix[1:].lower(), dpi=140)
    except OSError as error:
        raise ConfigError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    print(f"Wrote {out}.")
    return 0


def _track_flags(values: Any) -> None:
    absl_flags.DEFINE_string("wandb_project", None, "Default: the run's Runtime.wandb_project.", values)
    absl_flags.DEFINE_string("mlflow_experiment", None, "Default: the run's Runtime.mlflow_experiment.", values)
    absl_flags.DEFINE_bool("watch", False, "Follow the run until Ctrl-C.", values)


def track_command(usage: str, arguments: list[str]) -> int:
    """Send a run to Weights & Biases or MLflow, or what they still lack of it."""
    values, _ = flags.parse(usage, arguments, flags.required_root_flag, _track_flags)
    root = flags.required_root_dir(values)
    stop = Stop()
    restore_signals = stop.on_signals()
    if PARENT_VARIABLE in os.environ:  # A launcher has started it, and it must not outlive that.
        die_with_parent(signal.SIGKILL)
    from distrl.config.history import stored_bindings
    from distrl.trackers.services import SERVICES, check_installed
    from distrl.trackers.upload import Upload

    stored = {binding.key: binding.value for binding in stored_bindings(root)}
    given = {kind: values[kind.setting].value for kind in SERVICES}
    places = given if any(given.values()) else {kind: stored.get(f"Runtime.{kind.setting}") for kind in SERVICES}
    if not (stored or values.watch):
        raise ConfigError(f"{root} holds no run. Pass the --root_dir of `distrl run` or of distrl-train.")
    if not any(places.values()):
        raise ConfigError(f"The run in {root} names no tracker. Pass --wandb_project or --mlflow_experiment.")
    check_installed(kind for kind, place in places.items() if place)
    uploads = {kind.module: Upload(kind, place, root) for kind, place in places.items() if place}
    backoff = Backoff(first=10.0, longest=300.0)
    while values.watch and not stop.reason:
        went_well = [_try_sending(name, upload.send_news) for name, upload in uploads.items()]
        if all(went_well):
            backoff.reset()
        deadline = time.monotonic() + (_UPLOAD_SECONDS if all(went_well) else backoff.fail())
        while time.monotonic() < deadline and not stop.reason:
            time.sleep(0.1)
    if not values.watch:
        restore_signals()
    went_well = [_try_sending(name, upload.finish) for name, upload in uploads.items()]
    if not all(went_well):
        raise RunError(f"Not all was sent. To try again: distrl track --root_dir={root}")
    print(f"{' and '.join(uploads)}: up to date with {root}.")
    return 0


def _try_sending(name: str, send: Callable[[], Any]) -> bool:
    """Calls `send`, and returns whether it worked. It warns of a slow call: trackers retry silently for minutes."""
    words = f"{name} has not answered for {_SLOW_SECONDS:g} s. Training does not wait for it, and nothing is lost."
    timer = threading.Timer(_SLOW_SECONDS, log.warning, [words])
    timer.daemon = True
    timer.start()
    try:
        send()
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
        log.warning(f"cannot send to {name} ({cause}). Training does not wait for it, and nothing is lost.")
        return False
    finally:
        timer.cancel()
    return True
