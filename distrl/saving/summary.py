"""`summary.json`, which several learners may have to put together."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from distrl.core import files
from distrl.saving.checkpoints import Checkpoints, saved_policies

FORMAT = 1
# Fields of the final eval that only some runs have.
IF_PRESENT = ("shaped_return_mean", "cut_share", "cut_at", "fresh_cut_share", "fresh_cut_at", "before_last_stage")
_WORST_FIRST = ("diverged", "failed", "untrained", "interrupted", "finished")


def write_summary(root: Path, summary: dict[str, Any]) -> None:
    files.write_text(root / "summary.json", json.dumps({"format": FORMAT, **summary}, indent=2) + "\n")


def withdraw(root: Path, policies: Iterable[str]) -> None:
    for policy in policies:
        Checkpoints(root, policy).result.unlink(missing_ok=True)
    (root / "summary.json").unlink(missing_ok=True)


def add_results(
    root: Path, results: Mapping[str, dict[str, Any]], trained: Iterable[str], has_eval: bool = True
) -> None:
    """Stores these policies' results, and writes the summary if no other learner in `root` is still at work."""
    with files.in_turn(root / "train"):
        for policy, result in results.items():
            text = json.dumps({"format": FORMAT, **result})
            files.write_text(Checkpoints(root, policy).result, text + "\n")
        here = [policy for policy in trained if policy in results or policy in saved_policies(root)]
        with contextlib.suppress(FileNotFoundError, ValueError):
            stored = {policy: json.loads(Checkpoints(root, policy).result.read_bytes()) for policy in here}
            write_summary(root, _combined(stored) | ({} if has_eval else {"return_of": "collectors"}))


def _combined(results: dict[str, dict[str, Any]]) -> dict[str, Any]:
    def each(key: str) -> list[Any]:
        return [result[key] for result in results.values() if result[key] is not None]

    summary = {
        "status": min(each("status"), key=_WORST_FIRST.index),
        "env_steps": min(each("env_steps")),
        "train_steps": min(each("train_steps")),
        "seconds": max(each("seconds")),
        "return_mean": max(each("return_mean"), default=None),
    }
    # That of the same policy. The best of several fresh returns would be chosen on its seeds again.
    best = next((result for result in results.values() if result["return_mean"] == summary["return_mean"]), {})
    summary["fresh_return_mean"] = best.get("fresh_return_mean")
    summary |= {key: value for key, value in best.items() if key in IF_PRESENT}
    return summary | {"policies": {name: {key: result.get(key) for key in summary} for name, result in results.items()}}
