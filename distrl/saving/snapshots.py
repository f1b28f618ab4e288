"""Verified copies of the replay server's checkpoints.

Reverb neither syncs nor checks its own, and deletes whatever else is in their folder. A snapshot is whole, or it is a
piece: the items that came since the one before it.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError, OtherSetup
from distrl.replay.reverb.checkpoints import Start
from distrl.system.files import sync, write_text

FORMAT = 2
_PARTS = ("tables.tfrecord", "items.tfrecord", "chunks.tfrecord")
_DIVERGED = "diverged"

log = logging.getLogger(__name__)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _sums(folder: Path, manifest: dict[str, Any]) -> dict[str, str]:
    about = manifest["contents"]
    if manifest["format"] > 1:
        about = [about, manifest["source"], manifest["piece"]]
    return {part: _digest(folder / part) for part in _PARTS} | {
        "contents": hashlib.sha256(json.dumps(about).encode()).hexdigest()
    }


def _manifest(path: Path) -> dict[str, Any]:
    return dict(json.loads((path / "manifest.json").read_text()))


class Snapshots:
    """`contents` says what the items mean, and a snapshot of anything else is refused. `source` says what made them."""

    def __init__(self, folder: Path, contents: dict[str, Any], source: dict[str, str] | None = None) -> None:
        self._folder, self._contents, self._source = folder, contents, source or {}
        self._are_stale = self._has_diverged = False

    def keep(self, checkpoint: Path, piece: dict[str, dict[str, int]] | None = None) -> None:
        """Takes over a folder that has just been written. A piece gives its `items`, and the tables' `sizes`."""
        for part in _PARTS:
            sync(checkpoint / part)
        manifest = {"format": FORMAT, "contents": self._contents, "source": self._source, "piece": piece}
        write_text(
            checkpoint / "manifest.json", json.dumps(manifest | {"sha256": _sums(checkpoint, manifest)}, indent=2)
        )
        if self._are_stale:
            self._set_aside()
        self._folder.mkdir(exist_ok=True)
        earlier = self._paths()
        checkpoint.rename(self._folder / f"{int(earlier[0].name) + 1 if earlier else 1:08d}")
        sync(self._folder)
        paths = self._paths()
        with contextlib.suppress(OSError, ValueError):  # Beside one that cannot be read, none is known to be spare.
            for path in set(paths) - {*_needed(paths), *_needed(paths[1:])}:
                shutil.rmtree(path)

    def mark_diverged(self, is_over: bool = False) -> None:
        """What made a run diverge may be in its experience. If that run `is_over`, new snapshots are not its own."""
        self._folder.mkdir(exist_ok=True)
        (self._folder / _DIVERGED).touch()
        self._has_diverged = not is_over

    def latest(self) -> Path | None:
        """The newest snapshot that is whole."""
        paths = self._paths()
        whole = next(filter(self._is_usable, paths), None)
        for path in paths[: paths.index(whole)] if whole else paths:
            _mark_damaged(path)
        return whole

    def start(self, what_differs: Callable[[dict[str, str] | None], str]) -> Start | None:
        """What to begin with. `what_differs` gets the newest one's source, which format 1 lacks."""
        newest = self.latest()
        if not newest:
            (self._folder / _DIVERGED).unlink(missing_ok=True)
            return None
        found = what_differs(_manifest(newest).get("source"))
        if found or (self._folder / _DIVERGED).exists():
            # They are moved only when a new one comes, since the learner may yet refuse this start.
            self._are_stale = True
            origin = f"another env ({found})" if found else "a run that diverged"
            log.warning(
                f"replay starts empty, since the snapshots in {self._folder} are from {origin}. "
                f"If the run goes on, they are set aside as {self._spare_name().name}."
            )
            return None
        parts = _needed(self._paths(), lambda path: path == newest or self._is_usable(path) or _mark_damaged(path))
        return Start(parts[::-1], (_manifest(newest).get("piece") or {}).get("sizes", {}))

    def _spare_name(self) -> Path:
        names = (self._folder.with_name(f"{self._folder.name}-set-aside-{number}") for number in itertools.count(1))
        return next(name for name in names if not name.exists())

    def _set_aside(self) -> None:
        self._folder.rename(self._spare_name())
        self._are_stale = False
        if self._has_diverged:
            self.mark_diverged()

    def _is_usable(self, path: Path) -> bool:
        """False if it is damaged. Raises `ConfigError` if it is whole, and not for this run."""
        try:
            manifest = _manifest(path)
            if manifest["format"] <= FORMAT and manifest["sha256"] != _sums(path, manifest):
                raise ValueError("wrong checksum")
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning(f"the snapshot {path} is damaged ({error}). Trying the one before it, if there is one.")
            return False
        if manifest["format"] > FORMAT:
            raise ConfigError(f"{path} has format {manifest['format']}, from a newer distrl. Upgrade distrl.")
        if found := differences(self._contents, manifest["contents"]):
            words = in_words(found, "in the snapshot")
            raise OtherSetup(
                f"The experience in {self._folder} is from another setup: {words}. Nothing was "
                "changed. Go back to the earlier settings, or move that folder away to start with an empty replay."
            )
        return True

    def _paths(self) -> list[Path]:
        """Newest first."""
        return sorted((path for path in self._folder.glob("*") if path.name.isdecimal()), reverse=True)


def _mark_damaged(path: Path) -> bool:
    """Out of the way, so that it never counts among the ones to keep."""
    shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
    path.rename(path.with_suffix(".damaged"))
    return False


def _needed(paths: list[Path], is_usable: Callable[[Path], bool] = bool) -> list[Path]:
    """The first of `paths`, and if that is a piece, as many of the older ones as filled its tables."""
    needed: list[Path] = []
    missing: collections.Counter[str] = collections.Counter()
    for path in filter(is_usable, paths):
        piece = _manifest(path).get("piece")
        if piece:
            missing = (missing if needed else collections.Counter(piece["sizes"])) - collections.Counter(piece["items"])
        needed.append(path)
        if not piece or not missing:
            break
    return needed
