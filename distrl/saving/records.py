"""A run's records: `starts.jsonl` says what each start was made with, and `summary.json` how the run ended."""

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
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import distrl
from distrl.saving.checkpoints import Checkpoints, saved_policies
from distrl.system import files

STARTS_FORMAT = 1
STARTS_FILE = "starts.jsonl"
SUMMARY_FORMAT = 1
# Fields of the final eval that only some runs have.
OPTIONAL_FIELDS = ("shaped_return_mean", "cut_share", "cut_at", "fresh_cut_share", "fresh_cut_at", "before_last_stage")
_LIMIT_FIELDS = ("limits", "costs", "keeps_limits", "any_kept_limits", "best")  # Of a run with constraints.
_WORST_FIRST = ("diverged", "failed", "untrained", "interrupted", "finished")


def record_start(root: Path, process: str) -> None:
    """Adds a line to `starts.jsonl`. `process` is the launcher or a learner, which may run in different Pythons."""
    about = {
        "format": STARTS_FORMAT,
        "time": time.time(),
        "process": process,
        "command": re.sub(r"(?<=://)[^/@\s]+@", "", shlex.join(sys.orig_argv)),  # A URL may hold a password.
        "folder": str(Path.cwd()),
        "git": _commit(),
        "python": platform.python_version(),
        "packages": _packages(),
    }
    with contextlib.suppress(OSError):  # The first save will say so.
        files.append(root / STARTS_FILE, json.dumps(about).encode() + b"\n")


@functools.cache
def _packages() -> dict[str, str]:
    """Returns the version of each installed package. Of two with one name, the first on the path counts."""
    found = {one.name: one.version for one in reversed(list(importlib.metadata.distributions())) if one.name}
    return dict(sorted((found | {"distrl": distrl.__version__}).items()))


def _commit() -> dict[str, Any] | None:
    """Returns the git commit of the user's script, or else of the working folder."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "").absolute()
    is_installed = any(script.is_relative_to(folder) for folder in (Path(sys.prefix), Path(distrl.__file__).parent))
    folder = script.parent if script.suffix == ".py" and not is_installed else None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        status = subprocess.run(command, cwd=folder, capture_output=True, timeout=5, check=True)
        lines = status.stdout.decode(errors="replace").splitlines()
        return {"commit": lines[0].split()[-1], "has_changes": any(not line.startswith("#") for line in lines)}
    return None


def write_summary(root: Path, summary: dict[str, Any]) -> None:
    files.write_text(root / "summary.json", json.dumps({"format": SUMMARY_FORMAT, **summary}, indent=2) + "\n")


def withdraw_results(root: Path, policies: Iterable[str]) -> None:
    """Removes the summary and these policies' results, since they are about to train again."""
    for policy in policies:
        Checkpoints(root, policy).result.unlink(missing_ok=True)
    (root / "summary.json").unlink(missing_ok=True)


def add_results(
    root: Path, results: Mapping[str, dict[str, Any]], trained: Iterable[str], has_eval: bool = True
) -> None:
    """Stores these policies' results, and writes the summary if no other learner in `root` is still at work."""
    with files.briefly_locked(root / "train"):
        for policy, result in results.items():
            text = json.dumps({"format": SUMMARY_FORMAT, **result})
            files.write_text(Checkpoints(root, policy).result, text + "\n")
        here = [policy for policy in trained if policy in results or policy in saved_policies(root)]
        with contextlib.suppress(FileNotFoundError, ValueError):
            stored = {policy: json.loads(Checkpoints(root, policy).result.read_bytes()) for policy in here}
            write_summary(root, _combined(stored) | ({} if has_eval else {"return_of": "collectors"}))


def _combined(results: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns the summary of several policies: the worst status, the fewest steps and the best return."""

    def each(key: str) -> list[Any]:
        return [result[key] for result in results.values() if result[key] is not None]

    summary = {
        "status": min(each("status"), key=_WORST_FIRST.index),
        "env_steps": min(each("env_steps")),
        "train_steps": min(each("train_steps")),
        "seconds": max(each("seconds")),
        "return_mean": max(each("return_mean"), default=None),
    }
    # The fresh return is that of the same policy, since the best of several would be chosen on its own seeds again.
    best = next((result for result in results.values() if result["return_mean"] == summary["return_mean"]), {})
    summary["fresh_return_mean"] = best.get("fresh_return_mean")
    summary |= {key: value for key, value in best.items() if key in OPTIONAL_FIELDS + _LIMIT_FIELDS}
    return summary | {"policies": {name: {key: result.get(key) for key in summary} for name, result in results.items()}}
