"""The commands `distrl-replay`, `distrl-train`, `distrl-collect`, `distrl-eval` and `distrl-env`.

Each reads its flags and its settings, makes its envs or takes its devices, and runs its role. Imports are inside the
functions, so that `--help` answers at once and each role loads only what it needs.
"""

import logging
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from absl import flags as absl_flags

from distrl.backends.workers import WorkerPlace, worker_name
from distrl.cli import environment, flags
from distrl.core.errors import ConfigError, as_run_error
from distrl.gateway import ports
from distrl.roles.runner import RoleProcess
from distrl.system.files import root_dir
from distrl.system.process import keep_freed_memory
from distrl.system.stop import Ended

if TYPE_CHECKING:
    from distrl.config.run_spec import RunSpec
    from distrl.replay.tables import Tables

_FIRST_UNIQUE_TASK = 10**8

Start = Callable[[Any, Path, RoleProcess], None]  # Runs a role, given its flags, its folder and its process.

log = logging.getLogger("distrl")


def replay() -> NoReturn:
    """Runs `distrl-replay`. It opens no gin file: a role registers the config with it."""

    def define(values: Any) -> None:
        flags.define_count(values, "port", 8008, "The port to listen on.", least=1, most=65535)

    def start(values: Any, root: Path, process: RoleProcess) -> None:
        everywhere = flags.listens_everywhere(values)
        from distrl.core.lazy import set_role_threads
        from distrl.engine import python as engine

        if engine.is_needed():
            engine.switch("distrl.cli.roles:replay", (), log.info, process.stop.check)
        # It needs TensorFlow only to read a snapshot.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        set_role_threads(1, 1)
        from distrl.roles.replay.server import serve

        serve(values.port, everywhere, root, _gin_flags(values), process.stop)

    _main("replay", "Serves a run's Reverb tables.", [define, flags.listen_flag], start)


def train() -> NoReturn:
    """Runs `distrl-train`."""

    def define(values: Any) -> None:
        words = "The policies to train, by name (a,b) or as the I-th of N shares (I/N). Default: all."
        absl_flags.DEFINE_string("policies", None, words, values)
        words = (
            "HOST:PORT of each of this learner's workers, with commas, the same for all of them. Default: it is alone."
        )
        absl_flags.DEFINE_string("workers", None, words, values)
        flags.define_count(values, "worker", None, "Which of --workers this is, from 0. Only 0 publishes and saves.")
        words = "With Runtime.repeatable: how many collectors the run has. Their tasks count from 0."
        flags.define_count(values, "num_collectors", 1, words, least=1)
        words = "With Runtime.repeatable: wait for callbacks after each row. Only a launcher that has some passes this."
        absl_flags.DEFINE_bool("callbacks", False, words, values)

    def start(values: Any, root: Path, process: RoleProcess) -> None:
        addresses = flags.servers(values)
        place = _worker_place(values)
        stop = process.stop
        from distrl.cli.role_setup import choose_learner_threads, read_settings, take_devices

        settings = read_settings(values, "train", root, process)
        from distrl.backends.workers import WorkerLost
        from distrl.config.build import run_spec_without_env
        from distrl.monitoring.link import await_description, register
        from distrl.replay.reverb.client import connect_role
        from distrl.roles.processes import train
        from distrl.roles.repeatable import Participants

        listeners = ports.take(place.port, not place.is_loopback, "--workers") if place.count > 1 else []
        shards = connect_role(addresses, root)
        description = await_description(settings, shards[0], root, stop)
        device, peers = take_devices(settings.runtime, place, listeners, shards[0].dialer.run, stop)
        if peers:
            process.at_exit.callback(peers.close)
        run_spec = run_spec_without_env(settings, description)
        choose_learner_threads(run_spec)
        register(shards, run_spec, root, _gin_flags(values))
        environment.prepare(worker_name(run_spec.share(values.policies)[0], place.index))
        participants = Participants(values.num_collectors, values.callbacks)
        try:
            train(run_spec, shards, root, stop, values.policies, device, peers, participants)
        except WorkerLost as error:
            if not isinstance(stop.reason, WorkerLost):
                stop.check()
            log.warning(f"{error} This one starts over from the last checkpoint, once all are back.")
            process.restart()

    purpose = "Trains on what collectors write, and publishes weights."
    _main("train", purpose, [flags.server_flag, define, flags.listen_flag], start)


def collect() -> NoReturn:
    """Runs `distrl-collect`."""

    def define(values: Any) -> None:
        _task_flag(values, "collector")
        words = "Where it takes clients, if the run has any. Default: Runtime.client_port, plus its --task."
        flags.define_count(values, "client_port", None, words, least=1, most=65535)

    def start(values: Any, root: Path, process: RoleProcess) -> None:
        task = _task(values.task)
        environment.prepare(f"collect-{task}")
        addresses = flags.servers(values)
        from distrl.cli.role_setup import read_settings

        settings = read_settings(values, "collect", root, process)
        from distrl.roles.processes import collect, open_source

        if settings.experiment.is_offline:
            raise Ended("this run learns from Experiment.dataset, and needs no collector.")
        port = values.client_port or settings.runtime.client_port + (task if task < _FIRST_UNIQUE_TASK else 0)
        with open_source(settings, task, port, root, process.stop) as (run_spec, source):
            shards = _connect(addresses, run_spec, root, values)
            collect(run_spec, source, shards, task, root, process.stop)

    _main("collect", "Steps envs with the newest weights, and writes what happens.", [flags.server_flag, define], start)


def env() -> NoReturn:
    """Runs `distrl-env`."""

    def define(values: Any) -> None:
        words = "HOST:PORT of a collector, or a comma-separated list, which the tasks take in turn. Required."
        absl_flags.DEFINE_string("collector", None, words, values)
        words = "Ask for greedy actions, for the eval of a distrl.External run."
        absl_flags.DEFINE_bool("greedy", False, words, values)
        _task_flag(values, "process")

    def start(values: Any, root: Path, process: RoleProcess) -> None:
        task = _task(values.task)
        environment.prepare(f"env-{task}")
        if not values.collector:
            raise ConfigError(
                "--collector is missing. Give a collector's HOST:PORT, such as --collector=localhost:8100."
            )
        addresses = values.collector.split(",")
        address = addresses[task % len(addresses)].strip()
        from distrl.cli.role_setup import read_settings

        settings = read_settings(values, "env", root, process)
        from distrl.config.env_description import EnvDescription
        from distrl.roles.env_host import host
        from distrl.roles.envs import open_collector_envs

        with open_collector_envs(settings, task, process.stop) as (envs, *_):
            description = EnvDescription.of(settings.experiment, settings.config, envs).with_starts(
                settings.experiment, envs
            )
            host(envs, description, address, values.greedy, settings.runtime.connect_timeout, process.stop)

    _main("env", "Steps envs, and asks a collector for their actions.", [define], start)


def evaluate() -> NoReturn:
    """Runs `distrl-eval`."""

    def start(values: Any, root: Path, process: RoleProcess) -> None:
        addresses = flags.servers(values)
        from distrl.cli.role_setup import read_settings

        settings = read_settings(values, "eval", root, process)
        from distrl.roles.envs import open_eval_envs
        from distrl.roles.processes import evaluate

        if not settings.experiment.has_eval:
            has_env = settings.experiment.env
            raise Ended("eval is off (Experiment.num_eval_envs = 0)." if has_env else "this run has no env.")
        with open_eval_envs(settings, process.stop) as (run_spec, envs):
            (server,) = _connect(addresses[:1], run_spec, root, values)
            evaluate(run_spec, envs, server, root, process.stop)

    _main("eval", "Plays the newest weights greedily, and logs their return.", [flags.server_flag], start)


def _main(name: str, purpose: str, definitions: list[flags.Define], start: Start) -> NoReturn:
    """Reads the flags of `distrl-<name>`, calls `start`, and exits."""
    process = RoleProcess(has_env=name not in ("replay", "train"), can_restart=name == "train")
    environment.prepare(name)
    if name in ("collect", "train"):
        keep_freed_memory()
    usage = f"Usage: distrl-{name} [flags]\n\n{purpose} Give every role of a run the same gin flags."
    try:
        values, _ = flags.parse(usage, sys.argv[1:], *definitions, flags.config_flags, flags.root_flag, flags.key_flag)
        root = process.first_folder / root_dir(values.root_dir, values.gin_file)
    except Exception as error:
        process.exit(as_run_error(error))
    process.run(lambda: start(values, root, process))


def _connect(addresses: list[str], run_spec: "RunSpec", root: Path, values: Any) -> "Sequence[Tables]":
    """Returns a role's connections to the servers, which register the run with any that has no tables yet."""
    from distrl.monitoring.link import register
    from distrl.replay.reverb.client import connect_role

    shards = connect_role(addresses, root)
    register(shards, run_spec, root, _gin_flags(values))
    return shards


def _gin_flags(values: Any) -> dict[str, str]:
    """Returns a role's gin flags in the form in which the server compares them."""
    from distrl.replay.registration import flags_by_name

    return flags_by_name(values.gin_file, flags.bindings(values))


def _task_flag(values: Any, what: str) -> None:
    flags.define_count(values, "task", None, f"This {what}'s number. Default: JOB_COMPLETION_INDEX, or a unique one.")


def _task(given: int | None) -> int:
    """Returns this process's number: `--task`, or its index in a Kubernetes job, or a large random one."""
    if given is not None:
        return given
    index = os.environ.get("JOB_COMPLETION_INDEX")
    if not index:
        return _FIRST_UNIQUE_TASK + secrets.randbelow(9 * _FIRST_UNIQUE_TASK)
    if not index.isdecimal():
        raise ConfigError(f"JOB_COMPLETION_INDEX is {index!r}, but must be a whole number. Unset it, or pass --task.")
    return int(index)


def _worker_place(values: Any) -> WorkerPlace:
    """Returns which of a learner's workers this process is, by `--workers` and `--worker`."""
    if values.workers is None and not values.worker:
        return WorkerPlace()
    advice = "Give the HOST:PORT of every worker, such as --workers=localhost:8200,localhost:8201."
    addresses = flags.addresses("workers", values.workers, advice, "worker")
    if values.worker is None or values.worker >= len(addresses):
        given = "missing" if values.worker is None else values.worker
        raise ConfigError(f"--worker is {given}. Say which of --workers this is, from 0 to {len(addresses) - 1}.")
    return WorkerPlace(values.worker, tuple(addresses), not flags.listens_everywhere(values))


if __name__ == "__main__":
    _ROLES = {"replay": replay, "train": train, "collect": collect, "eval": evaluate, "env": env}
    _ROLES[sys.argv.pop(1).removeprefix("distrl-")]()
