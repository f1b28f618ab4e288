"""`distrl export`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import flags as absl_flags

from distrl.cli import flags
from distrl.core.errors import ConfigError, RunError, did_you_mean
from distrl.core.files import local_path

_FORMATS = ("saved_model", "onnx", "minari", "recording")


def _define(values: Any) -> None:
    absl_flags.DEFINE_string("root_dir", None, "The folder of a run. Required.", values)
    absl_flags.DEFINE_string("out", None, "The folder to write, or the .onnx file. Required.", values)
    formats = (
        "saved_model or onnx; minari for the run's recordings, or recording for what is intact of damaged ones. "
        "Default: onnx if --out ends in .onnx."
    )
    absl_flags.DEFINE_string("format", None, formats, values)
    absl_flags.DEFINE_string("policy", None, "Which policy, if the run has several.", values)
    absl_flags.DEFINE_string("checkpoint", "latest", "best, latest, or a checkpoint's env steps.", values)


def command(usage: str, arguments: list[str]) -> int:
    values, _ = flags.parse(usage, arguments, _define)
    root = flags.required_root_dir(values)
    if not values.out:
        example = "policy.onnx" if values.format == "onnx" else "policy"
        raise ConfigError(f"--out is missing. Say where the policy goes, such as --out={example}.")
    out = local_path(values.out, "--out")
    kind = values.format or ("onnx" if out.suffix == ".onnx" else "saved_model")
    if kind not in _FORMATS:
        raise ConfigError(
            f"--format is {kind!r}, but must be saved_model, onnx, minari or recording.{did_you_mean(kind, _FORMATS)}"
        )
    if kind in ("minari", "recording"):
        if out.exists():
            raise ConfigError(f"{out} exists, so it stays. Give --out a new folder.")
        with _writing(out):
            print(_write_minari(root, values.policy, out) if kind == "minari" else _copy_intact(root, out))
        return 0
    from distrl.acting.trained import find_checkpoint

    name, checkpoint = find_checkpoint(root, values.policy, values.checkpoint)
    _move_to_engine(root)
    with _writing(out):
        lines = (_write_onnx if kind == "onnx" else _write_saved_model)(root, checkpoint, out)
    print(f"Wrote policy {name!r}, at {checkpoint.clock.env_steps:,} steps, to {out}.", *lines, sep="\n")
    return 0


@contextlib.contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error.strerror or error}. Choose another --out.") from None


def _copy_intact(root: Path, out: Path) -> str:
    from distrl.replay.recordings import copy_intact

    kept = dict(copy_intact(root, out))
    if not any(kept.values()):
        raise ConfigError(f"There is no intact window of a recording at {root}.")
    return "".join(f"{path}: kept {count:,} windows\n" for path, count in kept.items()) + f"Wrote them to {out}."


def _move_to_engine(root: Path | None) -> None:
    from distrl.cli.engine import say
    from distrl.config.gin_files import read_statements
    from distrl.config.imports import modules_named
    from distrl.engine import python as engine

    if engine.is_needed():
        modules = modules_named(read_statements([root / "config.gin"], []) if root else ())
        engine.switch("distrl.cli.main:main", modules, say, lambda: None)


def _write_minari(root: Path, policy: str | None, out: Path) -> str:
    """`root` may be a recording itself."""
    _move_to_engine(None)
    from distrl.tools.export_minari import write_minari

    folder = root / "recordings" if (root / "recordings").is_dir() else root
    names = [path.name for path in folder.glob("*/") if any(path.glob("*.tfrecord"))]
    if not policy and len(names) > 1:
        raise ConfigError(f"{folder} has the recordings of several policies. Pass --policy: {', '.join(names)}.")
    episodes, steps = write_minari(folder / policy if policy else folder, out.absolute())
    return f"Wrote {episodes:,} episodes, with {steps:,} steps, to {out}."


def _write_saved_model(root: Path, checkpoint: Any, out: Path) -> list[str]:
    from distrl.acting.trained import fitted, rebuilt
    from distrl.saving.saved_model import is_export, save_model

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


def _write_onnx(root: Path, checkpoint: Any, out: Path) -> list[str]:
    """Returns a table of the inputs and outputs."""
    from distrl.acting.trained import fitted, rebuilt
    from distrl.core import files
    from distrl.tools.export_onnx import to_onnx

    if out.is_dir():
        raise ConfigError(f"{out} is a folder, but ONNX is one file. Try --out={out / 'policy.onnx'}.")
    if out.exists() and out.suffix != ".onnx":
        raise ConfigError(f"{out} exists and is no .onnx file, so it stays. Give --out a new name.")
    with rebuilt(root, checkpoint) as policy:
        model = to_onnx(policy, fitted(checkpoint, policy).weights)
    with files.replacing(out.resolve()) as file:
        file.write(model.content)
    width = max(map(len, [*model.inputs, *model.outputs]))
    lines = [
        f"  {side:<6}  {name:<{width}}  {array.dtype.name:<7}  [{', '.join(['batch', *map(str, array.shape[1:])])}]"
        for side, arrays in (("input", model.inputs), ("output", model.outputs))
        for name, array in arrays.items()
    ]
    if any(name.partition("/")[0] == "state" for name in model.inputs):
        lines.append("Start each episode with a state of zeros, and then pass each next_state back in.")
    return lines
