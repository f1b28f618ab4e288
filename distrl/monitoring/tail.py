"""Follows the rows that a run's roles write, from another process."""

import os
from pathlib import Path
from typing import IO

from distrl.monitoring.metrics import Row, parse_rows

ROLES = ("train", "eval")


class Tail:
    """It gives each row once, although a role that restarts replaces its file."""

    def __init__(self, root: Path) -> None:
        self._paths = {role: root / role / "metrics.jsonl" for role in ROLES}
        self._files: dict[str, IO[bytes]] = {}
        self._seen: set[tuple[str, float, str]] = set()

    def read(self) -> list[tuple[str, Row]]:
        """The new rows with their roles, oldest first."""
        found = []
        for role in ROLES:
            for row in parse_rows(self._new_lines(role)):
                key = role, row["time"], row["policy"]
                if key not in self._seen:
                    self._seen.add(key)
                    found.append((role, row))
        return sorted(found, key=lambda entry: entry[1]["time"])

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _new_lines(self, role: str) -> bytes:
        old, data = self._files.get(role), b""
        try:
            is_replaced = not (old and os.path.samestat(os.fstat(old.fileno()), self._paths[role].stat()))
            if is_replaced:
                self._files[role] = self._paths[role].open("rb")
        except FileNotFoundError:
            return b""
        if old and is_replaced:  # Its last rows may not be in the new one.
            with old:
                data = old.read() + b"\n"
        lines, _, unfinished = self._files[role].read().rpartition(b"\n")
        self._files[role].seek(-len(unfinished), os.SEEK_CUR)
        return data + lines
