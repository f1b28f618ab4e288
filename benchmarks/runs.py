"""Runs `distrl run` as a user would, and measures it from outside."""

import contextlib
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

DISTRL = str(Path(sys.executable).with_name("distrl"))


@dataclasses.dataclass
class Run:
    started: float
    seconds: float
    summary: dict
    train_rows: list[dict]
    eval_rows: list[dict]
    peak_mb: dict[str, float]  # By role.
    cpu_seconds: dict[str, float]

    @property
    def steady_rate(self) -> float:
        """Env steps a second, from the second row on. The first rows hold start-up and tracing."""
        rows = [row for row in self.train_rows if row["train_steps"]]
        first, last = rows[1 if len(rows) > 2 else 0], rows[-1]
        return (last["env_steps"] - first["env_steps"]) / (last["time"] - first["time"])


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def roles_of(supervisor: int) -> dict[psutil.Process, str]:
    found = {}
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(supervisor).children():
            with contextlib.suppress(psutil.Error, StopIteration):
                found[child] = next(word for word in child.cmdline() if word.startswith("distrl-")).split("-")[1]
    return found


def run(preset: str, *flags: str, on_tick=None) -> Run:
    """`flags` that don't start with `--` are gin bindings. `on_tick(roles, root)` is called twice a second."""
    flags = tuple(flag if flag.startswith("--") else f"--gin_bindings={flag}" for flag in flags)
    peaks, cpu = {}, {}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        root, started = Path(folder), time.time()
        command = [DISTRL, "run", f"--gin_file={preset}", f"--root_dir={root}", *flags]
        with subprocess.Popen(command, stdout=output, stderr=output) as process:
            while process.poll() is None:
                roles = roles_of(process.pid)
                for child, role in roles.items():
                    with contextlib.suppress(psutil.Error):
                        peaks[role] = max(peaks.get(role, 0), child.memory_info().rss / 1e6)
                        cpu[role, child.pid] = sum(child.cpu_times()[:2])
                if on_tick:
                    on_tick(roles, root)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(f"{' '.join(command)} exited with {process.returncode}:\n{output.read()}")
        return Run(
            started,
            time.time() - started,
            json.loads((root / "summary.json").read_text()),
            read_rows(root / "train" / "metrics.jsonl"),
            read_rows(root / "eval" / "metrics.jsonl"),
            peaks,
            {role: sum(seconds for (other, _), seconds in cpu.items() if other == role) for role in peaks},
        )
