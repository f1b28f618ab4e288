"""When a server leaves: after training, or when it must have missed the end of it."""

import contextlib
import logging
from pathlib import Path

from distrl.config.run_spec import RunSpec
from distrl.monitoring.status import Status

_GONE_SECONDS = 15.0  # Nobody waits longer for a silent role.

log = logging.getLogger(__name__)


class Ending:
    """The first server of a run that goes on waits for its roles as long as it takes. A further shard does not."""

    def __init__(self, run_spec: RunSpec, folder: Path) -> None:
        self._runtime, self._env = run_spec.runtime, run_spec.env
        self._marker = folder / ".further-shard"  # Only roles can tell it, and after a restart there may be none.
        self._is_shard = self._marker.exists()
        self._running_at = self._visited_at = 0.0

    def has_come(self, status: Status, now: float) -> bool:
        present = (role for role in status["roles"] if role["state"] != "left")
        here = [role for role in present if role["heartbeat_age"] < _GONE_SECONDS + role["period"]]
        if here:
            self._visited_at = now
            self._note_place(any(role["shard"] for role in here))
        if not status["outcome"]:
            self._running_at = now
        elif not here and now >= self._running_at + self._runtime.linger_seconds:
            log.info(f"training has {status['outcome']}, and every role has left.")
            return True
        is_partly_over = not status["outcome"] and any(table["outcome"] for table in status["tables"].values())
        patience = self._runtime.connect_timeout
        if (is_partly_over or (self._is_shard and not status["outcome"])) and now > self._visited_at + patience:
            log.warning(f"no role has come for {patience:g} s (Runtime.connect_timeout), so the run must be over.")
            return True
        return False

    def _note_place(self, is_shard: bool) -> None:
        if is_shard != self._is_shard:
            self._is_shard = is_shard
            with contextlib.suppress(OSError):
                self._marker.unlink(missing_ok=True)
                if is_shard:
                    self._marker.touch()
                    self._env.save(self._marker.parent)  # Or it would wait for the spaces instead.
