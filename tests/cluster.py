"""Runs distrl's commands as real processes, waits on them by polling, and cleans up after them."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from distrl.monitoring.metrics import read_rows
from distrl.monitoring.status import read_status
from distrl.replay.reverb.client import Connection
from distrl.replay.tables import NoSuchTable, Unreachable
from tests import toy_envs
from tests.ports import free_port

CHECKOUT = Path(__file__).resolve().parents[1]
SCRIPTS = Path(sys.executable).parent
TIMEOUT = 180.0

# Learns `Sign` within a few hundred steps. Every random action is one of the warm-up's.
SMALL_DQN = (
    "Experiment.algorithm = @DQN()",
    "DQN.anneal = []",
    "Experiment.env = 'tests.toy_envs:Sign-v0'",
    "Experiment.seed = 7",
    "Experiment.num_envs = 2",
    "Experiment.max_env_steps = 10_000",
    "Experiment.eval_period = 250",
    "Experiment.eval_episodes = 1",
    "Experiment.save_period = 2_000",
    "DQN.hidden_sizes = [16]",
    "DQN.gamma = 0.0",
    "DQN.n_step = 1",
    "DQN.learning_rate = 0.01",
    "DQN.epsilon = 0.0",
    "DQN.warmup_steps = 400",
    "DQN.batch_size = 32",
    "DQN.updates_per_step = 0.25",
    "DQN.sequence_length = 16",
    "DQN.fused_updates = 16",
)

_LOG_LINE = re.compile(r"\d\d:\d\d:\d\d [IWE] (replay|train|eval|collect-\d+): ")

_PLAY_SAVED_MODEL = """
import json, sys
sys.modules.update(distrl=None, tf_agents=None, tensorflow_probability=None)
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
observations = tf.constant(json.loads(sys.argv[2]), tf.float32)
zeros = tf.zeros(len(observations))
inputs = {"step_type": tf.cast(zeros, tf.int32), "reward": zeros, "discount": zeros, "observation": observations}
action = model.signatures["action"](**{f"0/{name}": value for name, value in inputs.items()})["action"]
print(json.dumps({"actions": action.numpy().tolist(), "train_steps": int(model.get_train_step())}))
"""


def as_flags(*bindings):
    return [f"--gin_bindings={binding}" for binding in bindings]


def foreign_lines(log):
    """The lines of a role's log that distrl did not write."""
    return [line for line in log.splitlines() if not _LOG_LINE.match(line)]


def play_saved_model(folder, observations):
    """The `actions` and `train_steps` of a SavedModel, from a process with TensorFlow alone."""
    command = [sys.executable, "-c", _PLAY_SAVED_MODEL, folder, json.dumps(observations)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def is_running(process):
    """For a `psutil.Process`, which is not fooled by a pid that has been used again."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Results:
    """The files under one `--root_dir`, as they are now."""

    def __init__(self, root):
        self.root = root

    @property
    def summary(self):
        return json.loads((self.root / "summary.json").read_text())

    @property
    def train_rows(self):
        return read_rows(self.root / "train" / "metrics.jsonl")

    @property
    def eval_rows(self):
        return read_rows(self.root / "eval" / "metrics.jsonl")


class Process(Results):
    """One command, in a process group of its own. Its stdout and stderr go to `log`."""

    def __init__(self, command, root, log, environment, terminal):
        super().__init__(root)
        self.log = log
        self.descendants = set()  # Every `psutil.Process` that a wait has seen below this one.
        self._copier = None
        log.touch()
        if terminal:
            screen, output = pty.openpty()
            self._copier = threading.Thread(target=self._copy, args=(screen,), daemon=True)
            self._copier.start()
        else:
            output = os.open(log, os.O_WRONLY | os.O_APPEND)
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        try:
            self._popen = subprocess.Popen(command, cwd=log.parent, env=environment, start_new_session=True, **streams)
        finally:
            os.close(output)
        self.pid = self._popen.pid
        self._handle = psutil.Process(self.pid)

    @property
    def exit_code(self):
        """None while it runs, and -n if signal n killed it unhandled."""
        code = self._popen.poll()
        if code is not None and self._copier:
            self._copier.join(TIMEOUT)
        return code

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def survivors(self):
        return [process for process in self.descendants if is_running(process)]

    def send(self, number):
        """Signals the process group, as a terminal does."""
        assert self.exit_code is None, f"{self.log.stem} has already exited:\n{self.output}"
        os.killpg(self.pid, number)

    def role(self, name):
        """The `psutil.Process` of one of the roles that `distrl run` has started, or None while there is none."""
        kind, _, task = name.partition("-")
        words = {f"distrl-{kind}", *([f"--task={task}"] if task else [])}
        for child in self._handle.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if words <= set(child.cmdline()):
                    return child
        return None

    def note_descendants(self):
        if self._popen.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.descendants.update(self._handle.children(recursive=True))

    def kill(self):
        self.note_descendants()
        self._popen.kill()
        self._popen.wait()
        for process in self.descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _copy(self, screen):
        # Reading fails once the last process has closed the terminal.
        with os.fdopen(screen, "rb", 0) as source, self.log.open("ab", 0) as log, contextlib.suppress(OSError):
            while data := source.read(65536):
                log.write(data)


class Cluster:
    """The processes of one experiment, which all get `flags`. Leaving the `with` block kills those that still run."""

    def __init__(self, folder, *flags):
        self.folder, self.flags = folder, flags
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.processes = []
        self._connection = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        if self._connection:
            self._connection.close()

    def start(self, role, *flags, name=None, variables=None):
        """Starts `distrl-<role>`. Its root folder is `name`, so starting the same name again resumes."""
        where = f"--port={self.port}" if role == "replay" else f"--server={self.address}"
        return self._launch([SCRIPTS / f"distrl-{role}", where], flags, name or role, variables)

    def run(self, *flags, name="run", variables=None, terminal=False):
        """Starts `distrl run`, which picks a port of its own."""
        return self._launch([SCRIPTS / "distrl", "run"], flags, name, variables, terminal)

    def wait_until(self, condition, what, timeout=TIMEOUT):
        """Returns the first true result of `condition()`. Fails with the logs at the timeout, or once nothing runs."""
        deadline = time.monotonic() + timeout
        while True:
            over = all(process.exit_code is not None and not process.survivors for process in self.processes)
            for process in self.processes:
                process.note_descendants()
            if result := condition():
                return result
            if over or time.monotonic() > deadline:
                raise AssertionError(f"Gave up waiting for {what}.\n{self.logs()}")
            time.sleep(0.1)

    def wait(self, *processes, timeout=TIMEOUT):
        """Waits until these processes have exited, or all of them if none are named."""
        processes = processes or self.processes
        names = ", ".join(process.log.stem for process in processes)
        self.wait_until(lambda: all(p.exit_code is not None for p in processes), f"the exit of {names}", timeout)

    def wait_for_words(self, process, pattern):
        """Returns the first line of the output that matches, from now on."""
        start = len(process.output)
        return self.wait_until(lambda: re.search(f".*{pattern}.*", process.output[start:]), repr(pattern))[0]

    def status(self):
        """The board of the replay role that `start` started, or None if it does not answer."""
        self._connection = self._connection or Connection(self.address)
        with contextlib.suppress(Unreachable, NoSuchTable):
            return read_status(self._connection)
        return None

    @contextlib.contextmanager
    def braked(self):
        """Slows the toy envs to a crawl after their first steps, so that the run lasts while a test acts on it."""
        (self.folder / toy_envs.BRAKE).touch()
        try:
            yield
        finally:
            (self.folder / toy_envs.BRAKE).unlink()

    def journal(self, key, **where):
        """What the toy envs have noted under `key`, oldest first. `where` picks by `pid` or `task`."""
        path = self.folder / toy_envs.JOURNAL
        entries = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        return [entry[key] for entry in entries if key in entry and where.items() <= entry.items()]

    def logs(self):
        paths = sorted(self.folder.rglob("*.log"))
        return "\n".join(f"--- {path}\n{path.read_text(errors='replace')[-2000:]}" for path in paths)

    def _launch(self, command, flags, name, variables, terminal=False):
        # What quiets TensorFlow must come from distrl, and not from whoever runs the tests.
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("TF_", "GRPC_"))}
        for key in ("JOB_COMPLETION_INDEX", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
            environment.pop(key, None)
        environment |= {"PYTHONPATH": str(CHECKOUT), "TERM": "xterm", "COLUMNS": "120"}
        environment |= {toy_envs.FOLDER_VARIABLE: str(self.folder), **(variables or {})}
        root, log = self.folder / name, self.folder / f"{len(self.processes)}-{name}.log"
        process = Process([*command, *self.flags, *flags, f"--root_dir={root}"], root, log, environment, terminal)
        self.processes.append(process)
        return process
