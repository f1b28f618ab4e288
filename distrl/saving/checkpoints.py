"""A learner's checkpoints. Each is one `.npz` file of plain arrays and a JSON manifest, with a CRC-32 on every part."""

import contextlib
import dataclasses
import io
import itertools
import json
import logging
import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distrl.core.algorithm import Clock
from distrl.core.errors import ConfigError, NotSaved, RunError
from distrl.core.types import Weights
from distrl.system.files import replacing

FORMAT = 3

log = logging.getLogger(__name__)


class Damaged(RunError):
    """A checkpoint's file cannot be read."""

    exit_code = 2


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """All that a policy needs to act, and its learner to go on."""

    clock: Clock
    seconds: float  # For how long the policy has trained.
    state: Weights  # The learner's arrays: weights, optimizer slots and statistics.
    weights: Weights  # The arrays that the policy acts with.
    spaces: dict[str, Any]
    algorithm: str
    eval_return: float | None = None  # Of these very weights: in the best checkpoint, or one that met the target.
    env: str | None = None
    base: str | None = None  # The policy's name in the assignment.
    frozen: bool = False
    origin: str | None = None  # The value of `Policies.start_from` that was applied last.
    score: float | None = None  # This generation's latest return in eval, or else in training.
    lineage: Sequence[dict[str, Any]] = ()  # The starts and clones of a population's member.
    meaning: dict[str, str] | None = None  # The settings that say what the weights mean. Format 1 has none.
    env_parameters: dict[str, Any] | None = None  # As `curriculum.encoded` gives them.
    chosen_parameters: Sequence[str] = ()  # Those of them that a callback has set.
    task: dict[str, str] | None = None  # The settings that say what the scores are on. New in format 3.
    cut_at: float | None = None  # Where episodes behind `eval_return` were cut, if any were. New in format 3.
    final_score: Sequence[float] | None = None  # The last final eval's train steps and return. New in format 3.
    format: int = FORMAT  # Of the file that it was read from.


def write(path: Path, checkpoint: Checkpoint) -> None:
    """Replaces the file at `path` in one step, so that a failed write leaves the old one."""
    # The policy's weights are mostly the learner's own arrays again, and those are stored once.
    arrays = checkpoint.state | {f"weights/{name}": array for name, array in checkpoint.weights.items()}
    manifest = vars(checkpoint) | {"clock": vars(checkpoint.clock), "state": [*checkpoint.state]}
    manifest |= {"weights": [*checkpoint.weights], "format": FORMAT}
    # If a write fails, NumPy leaves its archive open, and that prints a traceback when it is collected.
    archive = io.BytesIO()
    np.savez(archive, manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8), **arrays)
    with replacing(path) as file:
        file.write(archive.getbuffer())


def read(path: Path) -> Checkpoint:
    """Returns the checkpoint in a file, and never unpickles it. Raises `Damaged`, or `ConfigError` if it is too new."""
    file = io.BytesIO(path.read_bytes())  # Read once, since a running learner may replace it.
    try:
        with zipfile.ZipFile(file) as archive:
            if broken := archive.testzip():
                raise ValueError(f"wrong checksum on {broken}")
        file.seek(0)
        with np.load(file, allow_pickle=False) as arrays:
            manifest = json.loads(arrays["manifest"].tobytes())
            if (found := manifest["format"]) <= FORMAT:
                manifest["state"] = {name: arrays[name] for name in manifest["state"]}
                manifest["weights"] = {name: arrays[f"weights/{name}"] for name in manifest["weights"]}
                return Checkpoint(**manifest | {"clock": Clock(**manifest["clock"])})
    except MemoryError:
        raise
    except Exception as error:  # One flipped bit in a zip header can raise nearly anything.
        raise Damaged(f"The checkpoint {path} is damaged ({error}).") from None
    raise ConfigError(f"{path} has format {found}, from a newer distrl. Upgrade distrl to read it.")


def saved_policies(root: Path) -> list[str]:
    """Returns the names of the policies that have a checkpoint in a run's folder."""
    return sorted({path.parent.name for path in (root / "train" / "checkpoints").glob("*/*.npz")})


def default_policy(root: Path, which: str = "latest") -> str:
    """Returns the one policy that was trained in `root`, or its population's best member: now, or if `best`, ever."""
    if len(names := saved_policies(root)) == 1:
        return names[0]
    latest = {name: checkpoint for name in names if (checkpoint := Checkpoints(root, name).latest())}
    trained = {name: checkpoint for name, checkpoint in latest.items() if not checkpoint.frozen}
    if len({checkpoint.base for checkpoint in trained.values()}) != 1:
        raise ConfigError(f"{root} has several policies, so name one: {', '.join(names)}.")
    scores = {name: checkpoint.score for name, checkpoint in trained.items()}
    if which == "best":
        paths = {name: Checkpoints(root, name).best for name in trained}
        scores = {name: read(path).eval_return for name, path in paths.items() if path.is_file()} or scores
    return max(scores, key=lambda name: -math.inf if (score := scores[name]) is None else score)


class Checkpoints:
    """One policy's folder: `<env_steps>.npz` for the newest few, `best.npz`, and `result.json` once it has ended."""

    def __init__(self, root: Path, policy: str) -> None:
        self.folder = root / "train" / "checkpoints" / policy

    @classmethod
    def at(cls, folder: Path) -> "Checkpoints":
        """Returns the checkpoints in a folder that need not be in a run."""
        store = cls(Path(), "")
        store.folder = folder
        return store

    @property
    def best(self) -> Path:
        return self.folder / "best.npz"

    @property
    def result(self) -> Path:
        return self.folder / "result.json"

    def paths(self) -> list[Path]:
        """Returns the numbered checkpoints, newest first."""
        numbered = [path for path in self.folder.glob("*.npz") if path.stem.isdecimal()]
        return sorted(numbered, key=lambda path: int(path.stem), reverse=True)

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Writes a checkpoint, and removes all but the newest `keep`."""
        write(self.folder / f"{checkpoint.clock.env_steps:012d}.npz", checkpoint)
        for path in self.paths()[keep:]:
            path.unlink()

    @contextlib.contextmanager
    def saving(self, must: bool) -> Iterator[None]:
        """Turns a failed write in the block into a warning, or into `NotSaved` if it `must` succeed."""
        try:
            yield
        except OSError as error:
            message = f"Could not save to {self.folder}: {error.strerror}. The earlier checkpoints are intact."
            if must:
                raise NotSaved(message) from None
            log.warning(f"{message} Training goes on.")

    def set_aside(self, paths: Sequence[Path] = ()) -> Path:
        """Moves the best checkpoint to a new subfolder, copies `paths` there, and returns that folder."""
        folder = next(path for n in itertools.count(1) if not (path := self.folder / f"replaced-{n}").exists())
        folder.mkdir()
        for path in paths:
            (folder / path.name).write_bytes(path.read_bytes())  # The policy must never be without a checkpoint.
        if self.best.exists():
            self.best.rename(folder / self.best.name)
        return folder

    def latest(self, on_damaged: Callable[[Path], Any] | None = None) -> Checkpoint | None:
        """Returns the newest checkpoint, or None if there is none.

        A damaged one raises `Damaged`. With `on_damaged`, as for a learner that will train those steps again, it is
        passed to that function, and the one before it is read.
        """
        damaged = []
        for path in [*self.paths(), *self.folder.glob(self.best.name)]:
            try:
                checkpoint = read(path)
            except FileNotFoundError:  # A running learner has just replaced it.
                continue
            except Damaged as error:
                if not on_damaged:
                    raise Damaged(f"{error} Restore it, or move it away to use the one before it.") from None
                log.warning(f"{error} Trying the one before it.")
                damaged.append(path)
                continue
            for skipped in damaged:
                assert on_damaged
                on_damaged(skipped)
            return checkpoint
        if damaged:
            raise Damaged(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or move them away to start anew."
            )
        return None
