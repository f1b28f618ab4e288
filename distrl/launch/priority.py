"""Keeps a machine's many collectors from crowding out the few roles that they all wait for."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

from distrl.launch.children import Child

_WEIGHT_STEP, _MOST_NICE = 1.25, 19  # Each level of niceness divides a process's share by the first.


class Priorities:
    """Together, the processes that step envs get the weight of one process for each core."""

    def __init__(self, children: Sequence[Child], cores: int) -> None:
        self._children = [child for child in children if child.role in ("collect", "env")]
        crowding = max(1.0, len(self._children) / cores)
        self._nice = min(_MOST_NICE, round(math.log(crowding, _WEIGHT_STEP)))
        self._lowered: set[int] = set()

    def tend(self) -> None:
        """Call it often: children restart, and Linux lets a user change ten sessions a second."""
        for child in self._children if self._nice else ():
            if (pid := child.process.pid) in self._lowered or child.exit_code is not None:
                continue
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, pid, os.nice(0) + self._nice)
            try:
                # Outside a container, Linux first divides the cores among sessions, and each child is one.
                Path(f"/proc/{pid}/autogroup").write_text(str(self._nice))
            except BlockingIOError:
                return
            except OSError:
                pass  # This system has no such groups.
            self._lowered.add(pid)
