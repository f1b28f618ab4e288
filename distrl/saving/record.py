"""`starts.jsonl`: what each start of a run was made with."""

import contextlib
import functools
import importlib.metadata
import json
import platform
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import distrl
from distrl.core import files

FORMAT = 1
FILE = "starts.jsonl"


def record_start(root: Path, process: str) -> None:
    """`process` is the launcher or a learner, which may run in different Pythons."""
    command = re.sub(r"(?<=://)[^/@\s]+@", "", shlex.join(sys.orig_argv))  # A URL may hold a password.
    about = {"format": FORMAT, "time": time.time(), "process": process, "command": command, "folder": str(Path.cwd())}
    about |= {"git": _commit(), "python": platform.python_version(), "packages": _packages()}
    with contextlib.suppress(OSError):  # The first save will say so.
        files.append(root / FILE, json.dumps(about).encode() + b"\n")


@functools.cache
def _packages() -> dict[str, str]:
    found = {one.name: one.version for one in reversed(list(importlib.metadata.distributions())) if one.name}
    return dict(sorted((found | {"distrl": distrl.__version__}).items()))


def _commit() -> dict[str, Any] | None:
    """Of the user's script, or else of the working folder."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "").absolute()
    is_users = script.suffix == ".py" and not any(
        map(script.is_relative_to, (Path(sys.prefix), Path(distrl.__file__).parent))
    )
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        status = subprocess.run(
            command, cwd=script.parent if is_users else None, capture_output=True, timeout=5, check=True
        )
        lines = status.stdout.decode(errors="replace").splitlines()
        return {"commit": lines[0].split()[-1], "has_changes": any(not line.startswith("#") for line in lines)}
    return None
