"""Runs one node's roles in a Slurm job. The first node leads: it shows the progress, and records how the run ended."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrl.config import run_settings
from distrl.config.build import RunSettings
from distrl.core.errors import ConfigError, Diverged, Interrupted, RunError
from distrl.core.settings import name_of
from distrl.engine import python as engine
from distrl.gateway import ports
from distrl.launch import folders
from distrl.launch.children import Child, role_command
from distrl.launch.local.display import open_display, result_words
from distrl.launch.local.run import file_with, shut_down_saved, supervisor_for, watch_training
from distrl.launch.local.watchdog import Watchdog
from distrl.launch.plan import LOOPBACK, Address, PlannedRole, plan
from distrl.launch.slurm.job import Job
from distrl.launch.start import read_setup
from distrl.launch.supervisor import Supervisor, have_finished
from distrl.launch.trackers import Trackers
from distrl.monitoring.status import Status
from distrl.replay.reverb.client import Connection
from distrl.saving.checkpoints import Checkpoints, saved_policies
from distrl.system import files
from distrl.system.process import say
from distrl.system.stop import Ended, Stop
from distrl.system.waits import WaitTimer

_POLL_SECONDS = 0.5
_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"


class SharedFolder(Stop):
    """The files through which a job's nodes share their addresses and their end.

    Its `check` raises once any node has ended, or `signals` has a reason to stop this one, which is node `index`.
    """

    def __init__(self, path: Path, index: int, signals: Stop) -> None:
        super().__init__()
        self.index = index
        self._path = path
        self._signals = signals
        self._timer = WaitTimer(0.0, _POLL_SECONDS)
        self._has_announced = False

    def write(self, topic: str, value: Any) -> None:
        files.write_text(self._path / f"{topic}-{self.index}", json.dumps(value))

    def read(self, topic: str) -> dict[int, Any]:
        """Returns what each node has written. It lists the folder, since NFS remembers that a name was missing."""
        paths = self._path.glob(f"{topic}-*")
        return {int(path.name.rpartition("-")[2]): json.loads(path.read_text()) for path in paths}

    @contextlib.contextmanager
    def announcing_the_end(self) -> Iterator[None]:
        """Tells the other nodes the exit code with which the block ends. Of nested blocks, the inner one counts."""
        code = 0
        try:
            yield
        except Exception as error:
            code = getattr(error, "exit_code", RunError.exit_code)
            raise
        finally:
            if not self._has_announced:
                self._has_announced = True
                with contextlib.suppress(OSError):  # Then srun ends them, after its --wait.
                    self.write("end", code)

    def check(self) -> None:
        self._signals.check()
        if self._timer.is_due():
            for index, code in self.read("end").items():
                self.request(self._reason(index, code))
        super().check()

    def _reason(self, index: int, code: int) -> RunError:
        """Returns what the end of another node means for this one. The first takes over its exit code."""
        if self.index:
            return Ended("the job is ending.")
        if code > 128:
            return Interrupted(code - 128)
        kind = {ConfigError.exit_code: ConfigError, Diverged.exit_code: Diverged}.get(code, RunError)
        return kind(f"Node {index} has failed. Its reason is in this output too.")


def run_node(root: Path, folder: Path, signals: Stop, num_collectors: int, num_learners: int, num_shards: int) -> None:
    """Runs the roles of the node that srun has started this process on, with the config in the shared `folder`.

    It returns or raises as the job ends. An error's exit code is meant to be the job's.
    """
    shared = SharedFolder(folder, int(os.environ["SLURM_PROCID"]), signals)
    # The first node hears that another has been stopped, and decides what that means.
    quiet_ends = (Ended, Interrupted) if shared.index else ()
    with contextlib.suppress(*quiet_ends), shared.announcing_the_end():
        setup = read_setup([str(folder / "config.gin")], [])
        signals.reclaim_signals()
        job = Job(setup, num_collectors, num_learners, num_shards, int(os.environ["SLURM_STEP_NUM_TASKS"]))
        if shared.index:
            _follow(job, root, shared)
        else:
            _lead_and_report(job, root, shared)


def _lead_and_report(job: Job, root: Path, shared: SharedFolder) -> None:
    """Runs the first node, and says how far the run has come. It fails a job that would be requeued for ever."""
    steps_before = _saved_steps(root)
    try:
        _lead(job, root, shared)
    except Interrupted as error:
        if _saved_steps(root) > steps_before:
            _say_result(root)
        elif error.exit_code == 128 + signal.SIGTERM and _is_at_time_limit():
            raise RunError(
                "The job's time was up before it had trained, so it is not requeued. Give it more --time."
            ) from None
        raise
    _say_result(root)


def _say_result(root: Path) -> None:
    say(result_words(root, json.loads((root / "summary.json").read_text())))


def _lead(job: Job, root: Path, shared: SharedFolder) -> None:
    """Runs the first node, which has the learners, until they have finished."""
    setup = job.setup
    call = run_settings.call_digest(setup)
    trackers = Trackers(setup.runtime, root)
    with contextlib.ExitStack() as stack:
        stack.enter_context(folders.claiming(root, setup, call))
        roles = _Roles(job, root, shared, stack)
        supervisor, watchdog = roles.supervisor, roles.watchdog
        display = stack.enter_context(open_display(setup.experiment, root))
        stack.callback(trackers.finish, say)
        stack.enter_context(folders.recording_the_end(root, watchdog.slowest_counters))
        try:
            with roles.running():
                supervisor.watch(lambda: watchdog.status or roles.have_trained, roles.monitor)
                if watchdog.status:
                    display.announce(_trained(setup, watchdog.status), roles.server)
                trackers.start()
                watch_training(supervisor, watchdog, display, trackers, root, call)
        except Interrupted:
            if not roles.have_trained:  # They may have finished as the signal came.
                raise


def _follow(job: Job, root: Path, shared: SharedFolder) -> None:
    """Runs any other node, until one has ended."""
    with contextlib.ExitStack() as stack:
        roles = _Roles(job, root, shared, stack)
        with roles.running():
            roles.supervisor.watch(lambda: False, roles.monitor)


class _Roles:
    """One node's roles, with their ports and their supervisor. Making it waits until every node has its ports."""

    def __init__(self, job: Job, root: Path, shared: SharedFolder, stack: contextlib.ExitStack) -> None:
        self._job = job
        self._root = root
        self._shared = shared
        self._listeners: dict[str, socket.socket] = {}  # This process holds them, so a restart finds its port free.
        addresses = self._share_addresses(stack)
        everyone = plan(job.counts, lambda role: addresses[role.name])
        names = {role.name for role in job.nodes[shared.index]}
        self._own = [role for role in everyone if role.name in names]
        self.server = str(everyone[0].address)
        connection = stack.enter_context(contextlib.closing(Connection(self.server)))
        self.watchdog = Watchdog(job.setup, connection, [role.name for role in everyone if role.kind == "train"])
        self.supervisor = supervisor_for(job.setup.runtime, say, self.watchdog, shared)

    @property
    def have_trained(self) -> bool:
        """Whether this node's learners have all finished."""
        names = {role.name for role in self._own if role.kind == "train" and role.saves}
        learners = [child for child in self.supervisor.children if child.name in names]
        return bool(learners) and have_finished(learners)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Starts the roles. As the block ends, it tells the other nodes, and has these roles save and exit."""
        setup = self._job.setup
        packed = run_settings.pack(setup)
        with file_with(packed.with_env) as with_env, file_with(packed.without_env) as without_env:
            try:
                with self._shared.announcing_the_end():
                    for role in self._own:
                        command = self._command(role, packed.modules)
                        log = self._root / "logs" / f"{role.name}.log"
                        file = with_env if role.has_env else without_env
                        port = self._listeners.get(role.name)
                        child = Child(role.name, role.kind, command, log, file, port=port, variables=self._gpus(role))
                        self.supervisor.children.append(child)
                    yield
            except (Ended, Interrupted):
                shut_down_saved(self.supervisor)
                raise
            finally:
                self.supervisor.shut_down()
            shut_down_saved(self.supervisor)

    def monitor(self) -> None:
        """Kills a role that has gone silent. The watchdog would take a further shard for the first server."""
        children = [child for child in self.supervisor.children if child.role != "replay" or not self._shared.index]
        self.watchdog.check(children, say)
        self.supervisor.server_is_starting = not self.watchdog.status
        self.supervisor.roles_are_starting = self.watchdog.are_starting(children)

    def _share_addresses(self, stack: contextlib.ExitStack) -> dict[str, Address]:
        """Takes a free port for each role here that listens, and returns the addresses of all nodes' roles by name."""
        job = self._job
        host = _own_address() if job.num_nodes > 1 else LOOPBACK
        own = {}
        for role in job.nodes[self._shared.index]:
            if role.address:
                is_open = job.num_nodes > 1 and role.kind != "train"  # A learner's workers share a node.
                takes_clients = role.kind == "collect" and job.setup.runtime.client_listen == "all"
                self._listeners[role.name] = stack.enter_context(ports.holding(is_open or takes_clients))
                own[role.name] = (host if is_open else LOOPBACK, ports.number_of(self._listeners[role.name]))
        self._shared.write("addresses", own)
        timer = WaitTimer()
        limit = job.setup.runtime.connect_timeout

        def give_up_if_late() -> None:
            if timer.seconds > limit:
                raise RunError(f"Not every node has started in {limit:g} s. All must share the folder {self._root}.")

        def have_all_written() -> bool:
            return len(self._shared.read("addresses")) == job.num_nodes

        Supervisor(say, outer=self._shared).watch(have_all_written, give_up_if_late, period=_POLL_SECONDS)
        return {name: Address(*pair) for node in self._shared.read("addresses").values() for name, pair in node.items()}

    def _command(self, role: PlannedRole, modules: set[str]) -> list[str] | engine.Command:
        """Returns a role's command, in the engine if it needs that. Each further shard has a folder of its own."""
        is_further_shard = role.kind == "replay" and role.index
        arguments = role.arguments(self._root / "shards" / str(role.index) if is_further_shard else self._root)
        if not (role.needs_engine(self._job.setup.backend) and engine.is_needed()):
            return role_command(role.kind, *arguments)
        python = engine.ensure(say, self._shared.check)
        return engine.command(python, f"distrl.cli.roles:{role.kind}", [f"distrl-{role.kind}", *arguments], modules)

    def _gpus(self, role: PlannedRole) -> dict[str, str]:
        """Returns the variable that limits a role to its share of the GPUs that Slurm has given this node."""
        if not (devices := os.environ.get(_GPUS_VARIABLE)):
            return {}
        return {_GPUS_VARIABLE: ",".join(self._job.share_gpus(self._own, devices.split(","))[role.name])}


def _trained(setup: RunSettings, status: Status) -> dict[str, str]:
    """Returns what `Display.announce` takes: the policies that train, each with the names of the run's algorithms."""
    algorithms = run_settings.algorithms_of(setup.experiment, setup.policies)
    names = " and ".join(dict.fromkeys(name_of(algorithm) for algorithm in algorithms))
    return {table["policy"]: names for table in status["tables"].values()}


def _saved_steps(root: Path) -> int:
    """Returns the steps in the newest checkpoints, summed over the policies."""
    return sum(int(path.stem) for policy in saved_policies(root) for path in Checkpoints(root, policy).paths()[:1])


def _ask_slurm(*command: str) -> str:
    """Returns what a Slurm command prints, or nothing if it fails. Its errors go to the job's output."""
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, errors="replace", check=False).stdout


def _own_address() -> str:
    """Returns the name or address at which Slurm itself reaches this node."""
    name = os.environ["SLURMD_NODENAME"]
    found = re.search(r"\bNodeAddr=(\S+)", _ask_slurm("scontrol", "show", "node", name))
    return found[1] if found else name


def _is_at_time_limit() -> bool:
    """Returns whether SIGTERM was the warning of the time limit: the job is neither cancelled nor preempted."""
    words = _ask_slurm("squeue", "--noheader", f"--jobs={os.environ['SLURM_JOB_ID']}", "--Format=State,PreemptTime")
    return words.split()[:2] == ["RUNNING", "N/A"]
