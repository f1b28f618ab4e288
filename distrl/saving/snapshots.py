"""Verified copies of the replay server's checkpoints.

Reverb neither syncs nor checks its own, and deletes whatever else is in their folder.
"""

import hashlib
import json
import logging
import shutil
from pathlib import Path
from typing import Any

from distrl.core.errors import ConfigError, differences
from distrl.core.files import sync, write_text

FORMAT = 1
_PARTS = ("tables.tfrecord", "items.tfrecord", "chunks.tfrecord")
_KEEP = 2

log = logging.getLogger(__name__)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _sums(folder: Path, contents: dict[str, Any]) -> dict[str, str]:
    described = hashlib.sha256(json.dumps(contents).encode()).hexdigest()
    return {part: _digest(folder / part) for part in _PARTS} | {"contents": described}


class Snapshots:
    """`contents` says what the items mean. A snapshot of anything else is refused."""

    def __init__(self, folder: Path, contents: dict[str, Any]) -> None:
        self._folder, self._contents = folder, contents

    def keep(self, checkpoint: Path) -> None:
        """Takes over a folder that Reverb has written."""
        for part in _PARTS:
            sync(checkpoint / part)
        manifest = {"format": FORMAT, "contents": self._contents, "sha256": _sums(checkpoint, self._contents)}
        write_text(checkpoint / "manifest.json", json.dumps(manifest, indent=2))
        self._folder.mkdir(exist_ok=True)
        earlier = self._paths()
        checkpoint.rename(self._folder / f"{int(earlier[0].name) + 1 if earlier else 1:08d}")
        sync(self._folder)
        for path in earlier[_KEEP - 1 :]:
            shutil.rmtree(path)

    def latest(self) -> Path | None:
        """The newest snapshot that is whole."""
        paths = self._paths()
        whole = next(filter(self._is_usable, paths), None)
        # Out of the way, so that they never count among the ones to keep.
        for path in paths[: paths.index(whole)] if whole else paths:
            shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(path.with_suffix(".damaged"))
        return whole

    def _is_usable(self, path: Path) -> bool:
        """False if it is damaged. Raises `ConfigError` if it is whole, and not for this run."""
        try:
            manifest = json.loads((path / "manifest.json").read_text())
            if manifest["format"] <= FORMAT and manifest["sha256"] != _sums(path, manifest["contents"]):
                raise ValueError("wrong checksum")
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning(f"the snapshot {path} is damaged ({error}). Trying the one before it, if there is one.")
            return False
        if manifest["format"] > FORMAT:
            raise ConfigError(f"{path} has format {manifest['format']}, from a newer distrl. Upgrade distrl.")
        if found := differences(self._contents, manifest["contents"], "in the snapshot"):
            raise ConfigError(
                f"The experience in {self._folder} is from another setup: {'; '.join(found[:6])}. Nothing was "
                "changed. Go back to the earlier settings, or move that folder away to start with an empty replay."
            )
        return True

    def _paths(self) -> list[Path]:
        """Newest first."""
        return sorted((path for path in self._folder.glob("*") if path.name.isdecimal()), reverse=True)
