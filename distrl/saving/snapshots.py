"""Keeps verified copies of the replay server's checkpoints.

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
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError, OtherSetup
from distrl.replay.reverb.checkpoints import PARTS, RestorePoint
from distrl.system.files import sync, write_text

FORMAT = 2
_MANIFEST = "manifest.json"
_DIVERGED = "diverged"  # An empty file, which marks the snapshots beside it.

log = logging.getLogger(__name__)


class Snapshots:
    """The numbered snapshots in one folder.

    Args:
        folder: Where they are.
        contents: What the items mean. A snapshot with other contents is refused.
        source: The settings of the env that makes the items, which each snapshot stores.
    """

    def __init__(self, folder: Path, contents: dict[str, Any], source: dict[str, str] | None = None) -> None:
        self._folder = folder
        self._contents = contents
        self._source = source or {}
        self._are_stale = False
        self._has_diverged = False

    def keep(self, checkpoint: Path, piece: dict[str, dict[str, int]] | None = None) -> None:
        """Moves a new checkpoint into the folder, and deletes those that the newest two snapshots do not need.

        A `piece` says by table how many `items` it has, and the tables' `sizes`.
        """
        for part in PARTS:
            sync(checkpoint / part)
        manifest = {"format": FORMAT, "contents": self._contents, "source": self._source, "piece": piece}
        manifest["sha256"] = _checksums(checkpoint, manifest)
        write_text(checkpoint / _MANIFEST, json.dumps(manifest, indent=2))
        if self._are_stale:
            self._set_aside()
        self._folder.mkdir(exist_ok=True)
        number = max((int(path.name) for path in self._paths()), default=0) + 1
        checkpoint.rename(self._folder / f"{number:08d}")
        sync(self._folder)
        paths = self._paths()
        with contextlib.suppress(OSError, ValueError):  # Beside one that cannot be read, none is known to be spare.
            for path in set(paths) - {*_needed(paths), *_needed(paths[1:])}:
                shutil.rmtree(path)

    def mark_diverged(self, is_over: bool = False) -> None:
        """Keeps the next start from restoring this experience, which may be what made the run diverge.

        If that run `is_over`, later snapshots are another's, and are not marked.
        """
        self._folder.mkdir(exist_ok=True)
        (self._folder / _DIVERGED).touch()
        self._has_diverged = not is_over

    def latest(self) -> Path | None:
        """Returns the newest snapshot that is intact, and renames the damaged ones that are newer."""
        paths = self._paths()
        intact = next(filter(self._is_intact, paths), None)
        for path in itertools.takewhile(lambda path: path != intact, paths):
            _mark_damaged(path)
        return intact

    def restore_point(self, what_differs: Callable[[dict[str, str] | None], str]) -> RestorePoint | None:
        """Returns what the server should start with: nothing, if the run diverged or its env has changed.

        `what_differs` gets the source of the newest snapshot, or None for format 1, and returns any change in words.
        """
        newest = self.latest()
        if not newest:
            (self._folder / _DIVERGED).unlink(missing_ok=True)
            return None
        manifest = _read_manifest(newest)
        changes = what_differs(manifest.get("source"))
        if changes or (self._folder / _DIVERGED).exists():
            # They are moved only when a new one comes, since the learner may yet refuse this start.
            self._are_stale = True
            origin = f"another env ({changes})" if changes else "a run that diverged"
            log.warning(
                f"replay starts empty, since the snapshots in {self._folder} are from {origin}. "
                f"If the run goes on, they are set aside as {self._set_aside_path().name}."
            )
            return None
        parts = _needed(itertools.chain([newest], self._intact_among(self._paths()[1:])))
        return RestorePoint(parts[::-1], (manifest.get("piece") or {}).get("sizes", {}))

    def _set_aside_path(self) -> Path:
        paths = (self._folder.with_name(f"{self._folder.name}-set-aside-{number}") for number in itertools.count(1))
        return next(path for path in paths if not path.exists())

    def _set_aside(self) -> None:
        self._folder.rename(self._set_aside_path())
        self._are_stale = False
        if self._has_diverged:
            self.mark_diverged()

    def _intact_among(self, paths: list[Path]) -> Iterator[Path]:
        """Yields the intact snapshots, and renames the damaged ones as it passes them."""
        for path in paths:
            if self._is_intact(path):
                yield path
            else:
                _mark_damaged(path)

    def _is_intact(self, path: Path) -> bool:
        """Returns whether a snapshot matches its checksums. Raises `ConfigError` for one that is not for this run."""
        try:
            manifest = _read_manifest(path)
            if manifest["format"] <= FORMAT and manifest["sha256"] != _checksums(path, manifest):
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
        """Returns the snapshots, newest first."""
        return sorted((path for path in self._folder.glob("*") if path.name.isdecimal()), reverse=True)


def _read_manifest(snapshot: Path) -> dict[str, Any]:
    return dict(json.loads((snapshot / _MANIFEST).read_text()))


def _checksums(snapshot: Path, manifest: dict[str, Any]) -> dict[str, str]:
    """Returns the SHA-256 sums of a snapshot's files, and of what its manifest says about them."""
    sums = {}
    for part in PARTS:
        digest = hashlib.sha256()
        with (snapshot / part).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        sums[part] = digest.hexdigest()
    about = manifest["contents"]
    if manifest["format"] > 1:
        about = [about, manifest["source"], manifest["piece"]]
    return sums | {"contents": hashlib.sha256(json.dumps(about).encode()).hexdigest()}


def _mark_damaged(snapshot: Path) -> None:
    """Renames a snapshot, so that it never counts among the ones to keep."""
    shutil.rmtree(snapshot.with_suffix(".damaged"), ignore_errors=True)
    snapshot.rename(snapshot.with_suffix(".damaged"))


def _needed(newest_first: Iterable[Path]) -> list[Path]:
    """Returns the first snapshot, and if that is a piece, as many of the older ones as fill its tables."""
    needed: list[Path] = []
    missing: collections.Counter[str] = collections.Counter()
    for path in newest_first:
        piece = _read_manifest(path).get("piece")
        if piece:
            if not needed:
                missing.update(piece["sizes"])
            missing -= collections.Counter(piece["items"])
        needed.append(path)
        if not piece or not missing:
            break
    return needed
