"""Which run a replay server belongs to, so that no role joins another run that has the same port.

A run is named by its server's folder: that outlasts a restart, and two runs on one host cannot share it.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from distrl.core import files
from distrl.core.notices import PORT_VARIABLE
from distrl.gateway.client import Dialer, SameRun
from distrl.replay.client.connection import Connection

_NOTE = Path("replay", ".port")


def name_of_run(root: Path) -> str:
    """Returns the name by which a gateway tells its run from others."""
    return str(root.resolve())


def record_port(root: Path, port: int) -> str:
    """Notes, for the roles that share `root`, that this port is meant to be their server's. Returns the run's name."""
    if PORT_VARIABLE not in os.environ:  # No other run can have a port that a launcher holds.
        with contextlib.suppress(OSError):  # The first save will say so.
            files.write_text(root / _NOTE, json.dumps({port: name_of_run(root)}))
    return name_of_run(root)


def connect_role(addresses: Sequence[str], root: Path) -> list[Connection]:
    """Returns a role's connection to each shard. Each keeps to one run for as long as the role lives."""
    checks = [SameRun(address, functools.partial(_recorded_run, root, address)) for address in addresses]
    return [Connection(address, Dialer(address, check)) for address, check in zip(addresses, checks, strict=True)]


def _recorded_run(root: Path, address: str) -> str | None:
    """Returns the run of the server that has started in `root`, if it asked for the port of this host at `address`."""
    local = re.fullmatch(r"(?:localhost|127\.0\.0\.1|\[::1\]):(\d+)", address)
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads((root / _NOTE).read_bytes())).get(local and local[1])
    return None
