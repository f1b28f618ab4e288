"""`distrl-replay`, `distrl-train`, `distrl-collect`, `distrl-eval` and `distrl-env`."""

import contextlib
import logging
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from absl import flags as absl_flags

from distrl.cli import environment, flags, workers
from distrl.core import tenancy, threads
from distrl.core.errors import ConfigError, Hung, Interrupted, NotSaved, RunError, as_run_error, trace_of
from distrl.core.files import root_dir
from distrl.core.notices import PARENT_VARIABLE
from distrl.core.process import die_with_parent, exit_at_once
from distrl.core.stop import Ended, Stop
from distrl.gateway import ports
from distrl.roles.train.workers.place import worker_name

if TYPE_CHECKING:
    from distrl.config.build import RunSettings

_STUCK_SECONDS = 4.0
_FIRST_UNIQUE_TASK = 10**8
_FIRST_FOLDER = Path.cwd()  # An env may move the process to another.

_PARENT = os.environ.get(PARENT_VARIABLE)

log = logging.getLogger("distrl")
_at_exit = contextlib.ExitStack()  # os._exit skips atexit.
_exiting = threading.Lock()  # The thread that ends a stuck role must not cut short the wait for a sink.


def replay() -> NoReturn:
    def define(values: Any) -> None:
        flags.define_count(values, "port", 8008, "The port to listen on.", least=1, most=65535)

    def run(values: Any, stop: Stop) -> None:
        everywhere, setup = flags.listens_everywhere(values), _setup(values, "replay", stop)
        from distrl.roles.replay.server import serve

        serve(setup, values.port, everywhere, _root(values), stop)

    _main("replay", "Serves a run's Reverb tables.", [define, flags.listen_flag], run)


def train() -> NoReturn:
    relaunch = workers.Relaunch()

    def define(values: Any) -> None:
        words = "The policies to train, by name (a,b) or as the I-th of N shares (I/N). Default: all."
        absl_flags.DEFINE_string("policies", None, words, values)

    def run(values: Any, stop: Stop) -> None:
        addresses, place, setup = flags.servers(values), workers.place_of(values), _setup(values, "train", stop)
        from distrl.cli.role_setup import choose_learner_threads, take_place
        from distrl.config.build import run_spec_without_env
        from distrl.monitoring.link import await_description
        from distrl.replay.reverb.client import connect_role
        from distrl.roles.train.start import train
        from distrl.roles.train.workers.peers import WorkerLost

        listeners = ports.take(place.port, not place.is_loopback, "--workers") if place.count > 1 else []
        shards = connect_role(addresses, _root(values))
        description = await_description(setup, shards[0], _root(values), stop)
        device, peers = take_place(setup.runtime, place, listeners, shards[0].dialer.run, stop)
        if peers:
            _at_exit.callback(peers.close)
        run_spec = run_spec_without_env(setup, description)
        choose_learner_threads(run_spec)
        environment.prepare(worker_name(run_spec.share(values.policies)[0], place.index))
        try:
            train(run_spec, shards, _root(values), stop, values.policies, device, peers)
        except WorkerLost as error:
            if not isinstance(stop.reason, WorkerLost):
                stop.check()
            log.warning(f"{error} This one starts over from the last checkpoint, once all are back.")
            _at_exit.close()
            relaunch()

    definitions: list[flags.Define] = [flags.server_flag, define, workers.define_flags]
    _main("train", "Trains on what collectors write, and publishes weights.", definitions, run)


def collect() -> NoReturn:
    def define(values: Any) -> None:
        _task_flag(values, "collector")
        words = "Where it takes clients, if the run has any. Default: Runtime.client_port, plus its --task."
        flags.define_count(values, "client_port", None, words, least=1, most=65535)

    def run(values: Any, stop: Stop) -> None:
        task = _task(values.task)
        environment.prepare(f"collect-{task}")
        addresses, setup = flags.servers(values), _setup(values, "collect", stop)
        from distrl.cli.role_setup import with_source
        from distrl.roles.collect.collector import collect

        if setup.experiment.is_offline:
            raise Ended("this run learns from Experiment.dataset, and needs no collector.")
        port = values.client_port or setup.runtime.client_port + (task if task < _FIRST_UNIQUE_TASK else 0)
        with with_source(setup, task, port, _root(values), stop) as (run_spec, source):
            collect(run_spec, source, addresses, task, _root(values), stop)

    _main("collect", "Steps envs with the newest weights, and writes what happens.", [flags.server_flag, define], run)


def env() -> NoReturn:
    def define(values: Any) -> None:
        words = "HOST:PORT of a collector, or a comma-separated list, which the tasks take in turn. Required."
        absl_flags.DEFINE_string("collector", None, words, values)
        absl_flags.DEFINE_bool(
            "greedy", False, "Ask for greedy actions, for the eval of a distrl.External run.", values
        )
        _task_flag(values, "process")

    def run(values: Any, stop: Stop) -> None:
        task = _task(values.task)
        environment.prepare(f"env-{task}")
        if not values.collector:
            raise ConfigError(
                "--collector is missing. Give a collector's HOST:PORT, such as --collector=localhost:8100."
            )
        addresses, setup = values.collector.split(","), _setup(values, "env", stop)
        from distrl.cli.role_setup import collectors_envs
        from distrl.config.env_description import EnvDescription
        from distrl.roles.env_host import host

        with collectors_envs(setup, task, stop) as (envs, *_):
            description = EnvDescription.of(setup.experiment, setup.config, envs).with_starts(setup.experiment, envs)
            address = addresses[task % len(addresses)].strip()
            host(envs, description, address, values.greedy, setup.runtime.connect_timeout, stop)

    _main("env", "Steps envs, and asks a collector for their actions.", [define], run)


def evaluate() -> NoReturn:
    def run(values: Any, stop: Stop) -> None:
        addresses, setup = flags.servers(values), _setup(values, "eval", stop)
        from distrl.cli.role_setup import with_eval_envs
        from distrl.roles.evaluate.evaluator import evaluate

        if not setup.experiment.has_eval:
            raise Ended(
                "eval is off (Experiment.num_eval_envs = 0)." if setup.experiment.env else "this run has no env."
            )
        with with_eval_envs(setup, stop) as (run_spec, envs):
            evaluate(run_spec, envs, addresses[0], _root(values), stop)

    _main("eval", "Plays the newest weights greedily, and logs their return.", [flags.server_flag], run)


def _task_flag(values: Any, what: str) -> None:
    flags.define_count(values, "task", None, f"This {what}'s number. Default: JOB_COMPLETION_INDEX, or a unique one.")


def _root(values: Any) -> Path:
    return _FIRST_FOLDER / root_dir(values.root_dir, values.gin_file)


def _task(given: int | None) -> int:
    if given is not None:
        return given
    index = os.environ.get("JOB_COMPLETION_INDEX")
    if index:
        if not index.isdecimal():
            raise ConfigError(
                f"JOB_COMPLETION_INDEX is {index!r}, but must be a whole number. Unset it, or pass --task."
            )
        return int(index)
    return _FIRST_UNIQUE_TASK + secrets.randbelow(9 * _FIRST_UNIQUE_TASK)


def _setup(values: Any, role: str, stop: Stop) -> "RunSettings":
    from distrl.cli.role_setup import read_setup

    return read_setup(values, role, stop, _at_exit)


def _exit_if_stuck(stop: Stop, has_env: bool) -> None:
    """A role with an env has nothing to save, and need not wait for a call that may never return."""
    while not (reason := stop.reason if has_env else stop.hung):
        time.sleep(0.2)
    time.sleep(0 if isinstance(reason, Hung) else _STUCK_SECONDS)
    _exit(reason)


def _stop_with_parent(parent: int, stop: Stop) -> None:
    def check(*_: Any) -> None:
        if os.getppid() != parent:
            stop.request(Interrupted(signal.SIGTERM))

    # Of the signals that allow a save, only SIGCONT reaches a role that is frozen.
    signal.signal(signal.SIGCONT, check)
    die_with_parent(signal.SIGCONT)
    check()


def _main(name: str, purpose: str, definitions: list[flags.Define], run: Callable[[Any, Stop], None]) -> NoReturn:
    stop = Stop()
    stop.on_signals()
    environment.prepare(name)
    threads.stop_if_one_fails(stop)
    if _PARENT:
        del os.environ[PARENT_VARIABLE]
        _stop_with_parent(int(_PARENT), stop)
    try:
        usage = f"Usage: distrl-{name} [flags]\n\n{purpose} Give every role of a run the same gin flags."
        values, _ = flags.parse(usage, sys.argv[1:], *definitions, flags.config_flags, flags.root_flag, flags.key_flag)
        _root(values)  # A URL is refused before anything slow.
        has_env = name not in ("replay", "train")
        threads.start_thread("exit if stuck", _exit_if_stuck, stop, has_env)
        if has_env:
            tenancy.make_exits_failures()
            tenancy.give_children_default_signals()
            _at_exit.callback(tenancy.end_children)
        with tenancy.sys_exit_refused():
            run(values, stop)
    except RunError as error:
        _exit(error)
    except Exception as error:
        _exit(as_run_error(error))
    _exit(Ended("finished."))


def _exit(reason: RunError) -> NoReturn:
    _exiting.acquire()
    # Everything is saved by now. Threads that are still inside gRPC or an env can abort a normal shutdown.
    try:
        trace = reason.stack if isinstance(reason, Hung) else trace_of(reason.__cause__)
        with contextlib.suppress(OSError):
            os.write(2, trace.encode(errors="backslashreplace"))
        try:
            _at_exit.close()  # First, so that the reason stays the last line of the log.
        except NotSaved as error:
            reason = error if isinstance(reason, Ended | Interrupted) else reason
        tenancy.revive_logging()
        level = logging.INFO if reason.exit_code == 0 or isinstance(reason, Interrupted) else logging.ERROR
        log.log(level, reason, extra={"traceback": trace})
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        exit_at_once(reason.supervised_exit_code if isinstance(reason, NotSaved) and _PARENT else reason.exit_code)


if __name__ == "__main__":
    _ROLES = {"distrl-replay": replay, "distrl-train": train, "distrl-collect": collect, "distrl-eval": evaluate}
    (_ROLES | {"distrl-env": env})[sys.argv.pop(1)]()
