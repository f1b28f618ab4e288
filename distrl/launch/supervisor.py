"""`distrl run`: the four roles as local processes. They are the same ones that run on a cluster."""

import contextlib
import json
import os
import shutil
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distrl.cli import flags
from distrl.config.bindings import own_gin_state
from distrl.config.gin_config import make_run_spec, read_config
from distrl.config.run_spec import RunSpec
from distrl.core import files
from distrl.core.errors import ConfigError, Diverged, Interrupted, RunError
from distrl.core.stop import Stop
from distrl.launch.children import Child, check_num_learners, learner_flags
from distrl.launch.progress import Display, open_display
from distrl.monitoring import explain
from distrl.monitoring.status import Status, read_status
from distrl.replay.client.connection import Connection, NoSuchTable, Unreachable
from distrl.replay.server import claim_port
from distrl.saving.summary import write_summary

_TICK_SECONDS = 0.1
_STATUS_SECONDS = 0.5
_PARTING_SECONDS = 5.0
_SAVING_SECONDS = 600.0
_LONGEST_TICK = 3.0
_DISK_SECONDS, _LEAST_FREE_BYTES = 10.0, 1 << 20
_STEADY_SECONDS = 60.0  # A role that has worked this long has its earlier failures forgiven.
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.25, 30.0
_FINAL_ERRORS = {error.exit_code: error for error in (ConfigError, Diverged)}
_SIGNALS = set(signal.Signals)
_COUNTERS = ("env_steps", "train_steps")


def run(
    gin_files: Sequence[str | os.PathLike[str]] | str | os.PathLike[str],
    gin_bindings: Sequence[str] | str = (),
    root_dir: str | os.PathLike[str] | None = None,
    *,
    num_collectors: int = 1,
    num_learners: int = 1,
) -> dict[str, Any]:
    """Trains as `distrl run` does, and returns the content of `summary.json`.

    Its `status` is `finished`, `interrupted` or `diverged`. The roles are processes of their own, so an env must be in
    a module that they can import, and not in the calling script.

    Args:
        gin_files: Paths or preset names.
        gin_bindings: Bindings such as `"PPO.gamma = 0.9"`, which override the files.
        root_dir: The folder for results. An earlier run there is resumed. Default: `runs/<name of the last gin file>`.
        num_collectors: Collector processes.
        num_learners: Learner processes, which divide the trained policies among them. At most one for each.

    Raises:
        ConfigError: The config, the env's spaces or the folder cannot be used.
        RunError: A role kept failing.
    """
    names = [os.fspath(name) for name in ([gin_files] if isinstance(gin_files, str | os.PathLike) else gin_files or ())]
    bindings = [gin_bindings] if isinstance(gin_bindings, str) else list(gin_bindings or ())
    root = flags.root_dir(root_dir, names)
    with contextlib.suppress(Interrupted, Diverged):
        supervise(names, bindings, root, num_collectors, num_learners)
    return dict(json.loads((root / "summary.json").read_text()))


def supervise(
    gin_files: Sequence[str], bindings: Sequence[str], root: Path, num_collectors: int, num_learners: int
) -> None:
    """Returns if training finishes, and raises the reason if it does not."""
    for name, count in {"num_collectors": num_collectors, "num_learners": num_learners}.items():
        if not isinstance(count, int) or count < 1:
            raise ConfigError(f"{name} is {count!r}, but must be a whole number, 1 or more.")
    with own_gin_state():
        run_spec = make_run_spec(read_config(gin_files, bindings))
    check_num_learners(num_learners, run_spec.trained)
    with files.exclusive(root, "run"):
        _Supervisor(run_spec, root, num_learners).run(num_collectors)


class _Supervisor(Stop):
    def __init__(self, run_spec: RunSpec, root: Path, num_learners: int) -> None:
        super().__init__()
        self._run_spec, self._root = run_spec, root
        self._port = claim_port()
        self._connection = Connection(f"127.0.0.1:{self._port}")
        self._children: list[Child] = []  # The server is the first.
        self._status: Status | None = None
        self._status_at, self._answering = 0.0, False
        self._disk_checked_at = 0.0
        self._cut_off: set[str] = set()  # The roles that the user has seen waiting for the server.
        self._learners = learner_flags(num_learners)
        self._progress = {name: dict.fromkeys(_COUNTERS, 0) for name in self._learners}  # As each last told it.

    def run(self, num_collectors: int) -> None:
        restore_signals = self.on_signals()
        started = time.time()
        try:
            with open_display(self._run_spec, self._root, self._connection.address) as display:
                try:
                    self._start(num_collectors)
                    self._watch(display)
                except Interrupted:
                    self._shut_down(display)
                    self._check_saved()
                    raise
                finally:
                    self._shut_down(display)
        except RunError as error:
            self._record(error, started)
            raise
        finally:
            restore_signals()
            self._connection.close()

    def exit_now(self, signal_number: int) -> None:
        for child in self._children:
            child.send(signal.SIGKILL)

    def _start(self, num_collectors: int) -> None:
        # The roles read a copy, so that editing a gin file cannot split a run when one of them restarts.
        logs = self._root / "logs"
        try:
            files.write_text(logs / "launch.gin", self._run_spec.config.text())
        except OSError as error:
            raise ConfigError(f"Cannot write to {logs}: {error.strerror}. Choose another --root_dir.") from None
        common = [f"--gin_file={logs / 'launch.gin'}", f"--root_dir={self._root}"]
        client = [*common, f"--server={self._connection.address}"]
        commands = {"replay": [*common, f"--port={self._port}"]}
        commands |= {name: [*client, *own] for name, own in self._learners.items()} | {"eval": client}
        commands |= {f"collect-{task}": [*client, f"--task={task}"] for task in range(num_collectors)}
        for name, arguments in commands.items():
            self._children.append(Child(name, arguments, logs))

    def _watch(self, display: Display) -> None:
        before = time.monotonic()
        while any(child.exit_code != 0 for child in self._children if child.role == "train"):
            self.check()
            self._poll_status()
            # If the supervisor itself was suspended, that time counts against nobody.
            elapsed, before = min(time.monotonic() - before, _LONGEST_TICK), time.monotonic()
            for child in self._children:
                code = child.exit_code
                self._pass_on_warnings(child, display)
                if code is None:
                    self._check_pulse(child, elapsed, display)
                elif code and child.restart_at is None:
                    self._plan_restart(child, code, display)
                elif child.restart_at is not None and time.monotonic() >= child.restart_at:
                    self._restart(child)
            self._check_disk(display)
            display.show(self._status, [(child.name, self._trouble(child)) for child in self._children])
            time.sleep(_TICK_SECONDS)
        self._wait_for_exits(self._children, display, _PARTING_SECONDS)

    def _trouble(self, child: Child) -> str | None:
        """What the board cannot know about a role."""
        if (code := child.exit_code) is not None:
            return "restarting" if code else "done"
        if not child.joined:
            return "restarting" if child.failures else None
        return "silent" if child.role == "replay" and child.silence > _LONGEST_TICK else None

    def _check_pulse(self, child: Child, elapsed: float, display: Display) -> None:
        """Kills a child that has been silent for too long. One that is still starting may take its time."""
        if child.role == "replay":
            heard = working = self._answering
        else:
            roles = self._status["roles"] if self._status and self._answering else []
            own = [role for role in roles if role["pid"] == child.process.pid and role["heartbeat_age"] < _LONGEST_TICK]
            heard, working = bool(own), any(not explain.trouble(role) for role in own)
        child.worked += elapsed * working
        child.joined |= heard
        can_tell = child.joined and (self._answering or child.role == "replay")
        child.silence = child.silence + elapsed if not heard and (can_tell or child.is_stopped) else 0.0
        if child.silence > (limit := self._run_spec.runtime.heartbeat_timeout):
            display.say(f"{child.name} has been silent for {limit:g} s (Runtime.heartbeat_timeout); killing it.")
            child.send(signal.SIGKILL)
            child.silence = 0.0

    def _plan_restart(self, child: Child, code: int, display: Display) -> None:
        if code in _FINAL_ERRORS:
            raise _FINAL_ERRORS[code](child.error or f"{child.name} exited with code {code}. Its log is {child.log}.")
        # A learner that resumes, works for a while and fails at the same step again is getting nowhere.
        got_further = True
        if child.role == "train":
            steps = self._progress[child.name]["env_steps"]
            got_further, child.failed_at = steps > child.failed_at + self._run_spec.experiment.save_period, steps
        child.failures = 1 if child.worked >= _STEADY_SECONDS and got_further else child.failures + 1
        cause = f"was ended by {signal.Signals(code - 128).name}" if code - 128 in _SIGNALS else f"exited with {code}"
        cause += f" ({child.error.partition(': ')[2].rstrip('.')})" if child.error else ""
        if child.failures > (limit := self._run_spec.runtime.max_restarts):
            raise RunError(
                f"{child.name} {cause}, after {limit} restarts (Runtime.max_restarts). Its log is {child.log}."
            )
        delay = min(_FIRST_BACKOFF_SECONDS * 2 ** min(child.failures - 1, 10), _LONGEST_BACKOFF_SECONDS)
        child.restart_at = time.monotonic() + delay
        display.say(f"{child.name} {cause}; restart {child.failures} of {limit} in {delay:g} s.")

    def _restart(self, child: Child) -> None:
        child.start()
        # A run that was ending must end again, and needs back the roles that had already left.
        if child.role in ("replay", "train"):
            for other in self._children:
                if other.role != "collect" and other.exit_code == 0:
                    other.start()

    def _pass_on_warnings(self, child: Child, display: Display) -> None:
        # A role that starts faster than the server advises checking flags that the user never gave.
        starting = not self._children[0].joined and not self._children[0].is_stopped
        for line in child.warnings():
            if "waiting for the replay server at" in line:
                if starting:
                    continue
                self._cut_off.add(child.name)
            elif "reached the replay server at" in line:
                if child.name not in self._cut_off:
                    continue
                self._cut_off.remove(child.name)
            display.say(line)

    def _poll_status(self) -> None:
        if time.monotonic() > self._status_at + _STATUS_SECONDS:
            status = None
            with contextlib.suppress(Unreachable, NoSuchTable):
                status = read_status(self._connection)
            self._status, self._answering = status or self._status, status is not None
            self._status_at = time.monotonic()
            for role in status["roles"] if status else ():
                if role["name"] in self._progress and role["state"] == "alive" and role["env_steps"]:
                    self._progress[role["name"]] = {name: role[name] for name in _COUNTERS}

    def _wait_for_exits(self, children: list[Child], display: Display, seconds: float) -> list[Child]:
        """Returns the ones that still run."""
        deadline = time.monotonic() + seconds
        while (running := [child for child in children if child.exit_code is None]) and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 4)
        for child in children:
            self._pass_on_warnings(child, display)
        return running

    def _shut_down(self, display: Display) -> None:
        """The server goes last, so that its snapshot has the collectors' last steps."""
        for child in self._children:
            child.send(signal.SIGCONT)
        for group, seconds in ((self._children[1:], 3.0), (self._children, 5.0)):
            for child in group:
                child.send(signal.SIGTERM)
            running = self._wait_for_exits(group, display, seconds)
        if saving := [child for child in running if child.role in ("train", "replay")]:
            display.say(f"Waiting for {' and '.join(child.name for child in saving)} to save. Ctrl-C again skips that.")
            self._wait_for_exits(saving, display, _SAVING_SECONDS)
        for child in self._children:
            child.send(signal.SIGKILL)
            child.process.wait()

    def _check_saved(self) -> None:
        for code, error in ((Diverged.exit_code, Diverged), (1, RunError)):
            for child in self._children:
                if child.role == "train" and child.restart_at is None and child.exit_code == code:
                    raise error(child.error or f"{child.name} failed. Its log is {child.log}.")

    def _check_disk(self, display: Display) -> None:
        """On a full disk the roles' own warnings cannot reach their logs."""
        if time.monotonic() > self._disk_checked_at + _DISK_SECONDS:
            self._disk_checked_at = time.monotonic()
            with contextlib.suppress(OSError):
                if shutil.disk_usage(self._root).free < _LEAST_FREE_BYTES:
                    display.say(f"The disk of {self._root} is full, so nothing is being saved. Free some space.")

    def _record(self, error: RunError, started: float) -> None:
        """Makes `summary.json` tell how the run ended, which the learners may not know or have lived to write."""
        path = self._root / "summary.json"
        written = path.exists() and path.stat().st_mtime >= started
        if isinstance(error, ConfigError) and not written:
            return
        slowest = {name: min(own[name] for own in self._progress.values()) for name in _COUNTERS}
        summary = json.loads(path.read_text()) if path.exists() else slowest | {"seconds": time.time() - started}
        status = (
            "interrupted" if isinstance(error, Interrupted) else "diverged" if isinstance(error, Diverged) else "failed"
        )
        with contextlib.suppress(OSError):
            write_summary(self._root, {"return_mean": None} | summary | {"status": status})
