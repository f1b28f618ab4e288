"""What the launcher does with a run's folder: it chooses the default one, claims it, and records the start and end."""

import contextlib
import functools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from distrl.config import history
from distrl.config.build import RunSettings
from distrl.config.earlier_defaults import with_earlier_defaults
from distrl.config.run_settings import call_digest
from distrl.core.errors import ConfigError, Diverged, Interrupted, RunError
from distrl.saving.records import record_start, write_summary
from distrl.system import files

_CALL_FILE = ".call"


def default_folder(usual: Path, setup: RunSettings, varied: object = None) -> Path:
    """Returns `usual`, with a suffix if another call has taken that."""
    own = usual.with_name(f"{usual.name}_{call_digest(setup, varied)[:8]}")
    if own.exists():
        return own
    setup = with_earlier_defaults(setup, usual)
    try:
        is_ours = (usual / _CALL_FILE).read_text() == call_digest(setup, varied)
    except OSError:  # It is new, or roles that were started by hand have made it.
        is_ours = not history.bearing_on_training(history.changed_since(usual, setup.config))
    return usual if is_ours else own


def mark(root: Path, call: str) -> None:
    """Notes which call a folder belongs to."""
    files.write_text(root / _CALL_FILE, call)


@contextlib.contextmanager
def claiming(root: Path, setup: RunSettings, call: str) -> Iterator[None]:
    """Locks the folder for one run. A mistake that shows before the run has begun leaves no new folder behind."""
    new_folders = [folder for folder in (root, *root.parents) if not os.path.lexists(folder)]
    logs = root / "logs"
    with files.exclusive(root, "run"):
        try:
            files.write_text(logs / "launch.gin", setup.config.text())
            if not (root / _CALL_FILE).exists():
                mark(root, call)
        except OSError as error:
            raise ConfigError(f"Cannot write to {logs}: {error.strerror}. Choose another --root_dir.") from None
        try:
            yield
        except ConfigError:
            if new_folders and not ((logs / "replay.log").exists() or (root / "config.gin").exists()):
                shutil.rmtree(root, ignore_errors=True)
                with contextlib.suppress(OSError):  # Another run may be using a parent by now.
                    for parent in new_folders[1:]:
                        parent.rmdir()
            raise


@contextlib.contextmanager
def recording_the_start(root: Path, call: str) -> Iterator[Callable[[], None]]:
    """Records this start when the yielded function is first called, or else at the end, unless a role refuses it."""

    @functools.cache
    def record_once() -> None:
        record_start(root, "launcher")
        with contextlib.suppress(OSError):  # The first save will report a folder that cannot be written.
            mark(root, call)

    try:
        yield record_once
    except RunError as error:
        if not isinstance(error, ConfigError):
            record_once()
        raise
    record_once()


@contextlib.contextmanager
def recording_the_end(root: Path, counters: Callable[[], dict[str, int]]) -> Iterator[None]:
    """Writes to `summary.json` why a run ended early, which the learners may not know or may not have lived to write.

    `counters` gives the steps for a run that has no summary yet.
    """
    path = root / "summary.json"
    started = time.time()
    try:
        yield
    except RunError as error:
        has_trained = path.exists() and path.stat().st_mtime >= started
        if has_trained or not isinstance(error, ConfigError):
            summary = json.loads(path.read_text()) if path.exists() else counters() | {"seconds": time.time() - started}
            status = {Interrupted: "interrupted", Diverged: "diverged"}.get(type(error), "failed")
            if has_trained and summary.get("status") == "untrained":
                status = "untrained"
            with contextlib.suppress(OSError):
                write_summary(root, {"return_mean": None, "fresh_return_mean": None} | summary | {"status": status})
        raise
