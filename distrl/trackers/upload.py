"""Sends a run's folder to one tracker. `trackers/<library>.json` has the run's id there, across resumes."""

import contextlib
import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from distrl.config.gin.statements import is_literal
from distrl.config.history import stored_bindings
from distrl.core.errors import RunError
from distrl.core.settings import is_number
from distrl.monitoring.metrics import ROLES, Row, Tail, read_rows
from distrl.population.policies import MAIN
from distrl.saving import records
from distrl.system import files
from distrl.trackers.services import Entry, Service, Steps, WandB, new_run_id

FORMAT = 2
_NOT_CURVES = ("time", "env_steps", "format")
_ATTEMPTS = 3


class Upload:
    """Keeps one tracker up to date with a run's folder.

    Any method may raise what the tracker's library does. The next call then starts by asking the service what it has.
    """

    def __init__(self, kind: type[Service], place: str, root: Path) -> None:
        self._kind = kind
        self._place = place
        self._root = root
        self._path = root / "trackers" / f"{kind.module}.json"
        self._service: Service | None = None
        self._held = contextlib.ExitStack()
        self._config: dict[str, Any] = {}
        self._videos_seen: set[str] = set()

    def send_news(self) -> Service:
        """Sends the settings, rows and videos that are new, and returns the open service."""
        try:
            service = self._service = self._service or self._open()
            bindings = stored_bindings(self._root)
            config = {one.key: one.value if is_literal(one.value) else repr(one.value) for one in bindings}
            if config != self._config:
                service.log_config(config)
                self._config = config
            rows = [_entry(role, row) for role, row in self._tail.read()]
            videos = [video for video in _videos(self._root) if video.key not in self._videos_seen]
            self._videos_seen.update(video.key for video in videos)
            service.log_missing(rows + videos)
        except BaseException:
            self._release()
            raise
        return service

    def finish(self) -> None:
        """Sends the rest, with the final policy if the run has ended, and closes the run."""
        summary = self._root / "summary.json"
        paths = [self._root / name for name in ("policies", "config.gin", summary.name, records.STARTS_FILE)]
        for _ in range(_ATTEMPTS):
            try:
                status = json.loads(summary.read_text())["status"] if summary.exists() else None
                service = self.send_news()
                if status:
                    service.log_files([path for path in paths if path.exists()])
                if service.close(status):
                    return
            finally:
                self._release()
        raise RunError(f"It still lacks rows that were sent {_ATTEMPTS} times")

    def _open(self) -> Service:
        """Takes the lock, opens the run in the tracker, and starts again from the folder's first row."""
        self._held.enter_context(files.exclusive(self._path.parent, "distrl track", f".{self._kind.module}.lock"))
        self._tail = self._held.enter_context(contextlib.closing(Tail(self._root)))
        self._config = {}
        self._videos_seen = set()
        state = json.loads(self._path.read_text()) if self._path.exists() else {"run_id": new_run_id()}
        if state.get("format") == 1 and self._kind is WandB:
            _number_what_version_1_sent(self._root, state["sent"])
        self._save(state["run_id"])  # First, so that a kill cannot leave a run there that nothing here knows of.
        service = self._kind(self._place, self._root, state["run_id"])
        self._save(service.run_id)
        return service

    def _release(self) -> None:
        self._service = None
        self._held.close()

    def _save(self, run_id: str) -> None:
        files.write_text(self._path, json.dumps({"format": FORMAT, "run_id": run_id}) + "\n")


def _number_what_version_1_sent(root: Path, sent: dict[str, float]) -> None:
    """Gives W&B steps to the entries that version 1 of the state says were sent.

    It kept the time of each source's newest entry, and not the entries' order. Videos and abandoned rows go first. So
    if W&B has fewer steps, a row may be sent twice, but none is left out.
    """

    def rows_in(name: str) -> list[Entry]:
        rows = [_entry(role, row) for role in ROLES for row in read_rows(root / role / name)]
        return sorted(rows, key=lambda entry: entry.time)

    entries = _videos(root) + rows_in("abandoned.jsonl") + rows_in("metrics.jsonl")
    Steps(root).numbered(entry for entry in entries if entry.time <= sent.get(entry.source, 0))


def _entry(role: str, row: Row) -> Entry:
    numbers = {name: x for name, x in row.items() if is_number(x) and name not in _NOT_CURVES}
    return Entry(_source(role, row["policy"]), row["env_steps"], row["time"], numbers)


def _videos(root: Path) -> list[Entry]:
    """Returns an entry for each of the run's videos, in order of env steps."""
    videos = []
    for path in root.glob("*/*/videos/[0-9]*.gif"):
        env_steps, _, tag = path.stem.partition(".")
        source = f"{_source(*path.parts[-4:-2])}/{unquote(tag)}"
        videos.append(Entry(source, int(env_steps), path.stat().st_mtime, path))
    return sorted(videos, key=lambda video: video.env_steps)


def _source(role: str, policy: str) -> str:
    return role if policy == MAIN else f"{role}/{policy}"
