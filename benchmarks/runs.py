"""Runs `distrl run` as a user would, and measures it from outside."""

import contextlib
import dataclasses
import json
import socket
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
    cpu_history: list[tuple[float, dict[str, float]]]  # Unix times, and each role's CPU seconds until then.

    @property
    def cpu_seconds(self) -> dict[str, float]:
        return self.cpu_history[-1][1]

    @property
    def updated_rows(self) -> list[dict]:
        """The first train row for each count of updates above 0."""
        return list({row["train_steps"]: row for row in reversed(self.train_rows) if row["train_steps"]}.values())[::-1]

    @property
    def steady_rows(self) -> tuple[dict, dict]:
        """The first rows hold start-up and tracing."""
        rows = self.updated_rows
        return rows[1 if len(rows) > 2 else 0], rows[-1]

    def rate_of(self, counter: str) -> float:
        first, last = self.steady_rows
        if first is last:
            raise RuntimeError("The run made too few updates for a rate. Give it more seconds or steps.")
        return (last[counter] - first[counter]) / (last["time"] - first["time"])

    @property
    def steady_rate(self) -> float:
        return self.rate_of("env_steps")

    @property
    def steady_cores(self) -> dict[str, float]:
        """How much of a core each role used in the steady state."""
        first, last = self.steady_rows
        (then, before), *_, (now, after) = (x for x in self.cpu_history if first["time"] <= x[0] <= last["time"])
        return {role: (seconds - before.get(role, 0)) / (now - then) for role, seconds in after.items()}


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def roles_of(supervisor: int) -> dict[psutil.Process, str]:
    found = {}
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(supervisor).children():
            with contextlib.suppress(psutil.Error, StopIteration):
                found[child] = next(word for word in child.cmdline() if word.startswith("distrl-")).split("-")[1]
    return found


def run(preset: str, *flags: str, on_tick=None, distrl: str = DISTRL) -> Run:
    """`flags` that don't start with `--` are gin bindings. `on_tick(roles, root)` is called twice a second."""
    flags = tuple(flag if flag.startswith("--") else f"--gin_bindings={flag}" for flag in flags)
    peaks, cpu, history = {}, {}, []
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        root, started = Path(folder), time.time()
        command = [distrl, "run", f"--gin_file={preset}", f"--root_dir={root}", *flags]
        with subprocess.Popen(command, stdout=output, stderr=output) as process:
            while process.poll() is None:
                roles = roles_of(process.pid)
                for child, role in roles.items():
                    with contextlib.suppress(psutil.Error):
                        peaks[role] = max(peaks.get(role, 0), child.memory_info().rss / 1e6)
                        cpu[role, child.pid] = sum(child.cpu_times()[:2])
                history.append((time.time(), {own: sum(x for (r, _), x in cpu.items() if r == own) for own in peaks}))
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
            history,
        )


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("", 0))).getsockname()[1] for _ in range(count)]
