"""What a tracker has yet to get of a run. `trackers/<library>.json` says how far it has got, across resumes."""

import collections
import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from distrl.config.gin_files import is_literal
from distrl.config.history import stored_bindings
from distrl.core import files
from distrl.monitoring.metrics import Row, is_number
from distrl.monitoring.tail import Tail
from distrl.population.lineups import MAIN
from distrl.saving import record
from distrl.trackers.services import Service

FORMAT = 1
_NOT_CURVES = ("time", "env_steps", "format")


class Upload:
    """Any method may raise what the library does, and can then be called again."""

    def __init__(self, kind: type[Service], place: str, root: Path) -> None:
        self._kind, self._place, self._root = kind, place, root
        self._path = root / "trackers" / f"{kind.module}.json"
        stored = json.loads(self._path.read_text()) if self._path.exists() else {}
        # For each source of rows or videos, `sent` has the time of the newest.
        self._state = (
            stored if stored.get("place") == place else {"format": FORMAT, "place": place, "run_id": None, "sent": {}}
        )
        self._tail, self._rows = Tail(root), collections.deque[tuple[str, Row]]()
        self._service: Service | None = None
        self._config: dict[str, Any] = {}

    def send_news(self) -> Service:
        service, sent = self._opened(), self._state["sent"]
        config = {
            one.key: one.value if is_literal(one.value) else repr(one.value) for one in stored_bindings(self._root)
        }
        if config != self._config:
            service.log_config(config)
            self._config = config
        self._rows += self._tail.read()
        try:
            while self._rows:
                role, row = self._rows[0]
                source = _source(role, row["policy"])
                if row["time"] > sent.get(source, 0):
                    numbers = {
                        f"{source}/{name}": x for name, x in row.items() if is_number(x) and name not in _NOT_CURVES
                    }
                    service.log_numbers(numbers, row["env_steps"], row["time"])
                    sent[source] = row["time"]
                self._rows.popleft()
            self._send_videos(service)
        finally:
            self._save()
        return service

    def finish(self) -> None:
        service, summary = self.send_news(), self._root / "summary.json"
        status = json.loads(summary.read_text())["status"] if summary.exists() else None
        if status and summary.stat().st_mtime > self._state["sent"].get(summary.name, 0):
            paths = [self._root / name for name in ("policies", "config.gin", summary.name, record.FILE)]
            service.log_files([path for path in paths if path.exists()])
            self._state["sent"][summary.name] = summary.stat().st_mtime
            self._save()
        service.close(status)

    def _opened(self) -> Service:
        if not self._service:
            self._path.parent.mkdir(exist_ok=True)
            self._service = self._kind(self._place, self._root, self._state["run_id"])
            self._state["run_id"] = self._service.run_id
            self._save()
        return self._service

    def _send_videos(self, service: Service) -> None:
        for made_at, path in sorted((path.stat().st_mtime, path) for path in self._root.glob("*/*/videos/[0-9]*.gif")):
            env_steps, _, tag = path.stem.partition(".")
            name = f"{_source(*path.parts[-4:-2])}/{unquote(tag)}"
            if made_at > self._state["sent"].get(name, 0):
                service.log_video(name, path, int(env_steps))
                self._state["sent"][name] = made_at

    def _save(self) -> None:
        files.write_text(self._path, json.dumps(self._state) + "\n")


def _source(role: str, policy: str) -> str:
    return role if policy == MAIN else f"{role}/{policy}"
