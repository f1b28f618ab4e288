"""`distrl-replay`, `distrl-train`, `distrl-collect` and `distrl-eval`."""

import contextlib
import logging
import os
import secrets
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from absl import flags as absl_flags

from distrl.cli import environment, flags
from distrl.core.errors import ConfigError, Interrupted, RunError
from distrl.core.files import root_dir
from distrl.core.lazy import set_tensorflow_threads
from distrl.core.notices import PARENT_VARIABLE, SETUP_VARIABLE
from distrl.core.process import die_with_parent, usable_cores
from distrl.core.stop import Ended, Stop

if TYPE_CHECKING:
    from distrl.config.run_spec import RunSpec

_STUCK_SECONDS = 4.0

log = logging.getLogger("distrl")
_at_exit = contextlib.ExitStack()  # os._exit skips atexit.


def replay() -> NoReturn:
    def define(values: Any) -> None:
        flags.define_count(values, "port", 8008, "The port to listen on.", least=1, most=65535)
        absl_flags.DEFINE_enum("listen", "loopback", ["loopback", "all"], "Who may connect: this host, or any.", values)

    def run(values: Any, stop: Stop) -> None:
        run_spec = _run_spec(values, "replay")
        from distrl.roles.replay.loop import serve

        serve(run_spec, values.port, values.listen == "loopback", _root(values), stop)

    _main("replay", "Serves a run's Reverb tables.", [define], run)


def train() -> NoReturn:
    def define(values: Any) -> None:
        words = "The policies to train, by name (a,b) or as the I-th of N shares (I/N). Default: all."
        absl_flags.DEFINE_string("policies", None, words, values)

    def run(values: Any, stop: Stop) -> None:
        addresses, run_spec = flags.servers(values), _run_spec(values, "train")
        environment.prepare(run_spec.share(values.policies)[0])
        from distrl.roles.train.loop import train

        train(run_spec, addresses, _root(values), stop, values.policies)

    _main("train", "Trains on what collectors write, and publishes weights.", [flags.server_flag, define], run)


def collect() -> NoReturn:
    def define(values: Any) -> None:
        flags.define_count(
            values, "task", None, "This collector's number. Default: JOB_COMPLETION_INDEX, or a unique one."
        )

    def run(values: Any, stop: Stop) -> None:
        task = _task(values.task)
        environment.prepare(f"collect-{task}")
        addresses, run_spec = flags.servers(values), _run_spec(values, "collect")
        from distrl.roles.collect.loop import collect

        _exit_if_stuck(stop)
        collect(run_spec, addresses, task, _root(values), stop)

    _main("collect", "Steps envs with the newest weights, and writes what happens.", [flags.server_flag, define], run)


def evaluate() -> NoReturn:
    def run(values: Any, stop: Stop) -> None:
        addresses, run_spec = flags.servers(values), _run_spec(values, "eval")
        from distrl.roles.evaluate.loop import evaluate

        _exit_if_stuck(stop)
        evaluate(run_spec, addresses[0], _root(values), stop)

    _main("eval", "Plays the newest weights greedily, and logs their return.", [flags.server_flag], run)


def _root(values: Any) -> Path:
    return root_dir(values.root_dir, values.gin_file)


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
    return 10**8 + secrets.randbelow(9 * 10**8)


def _run_spec(values: Any, role: str) -> "RunSpec":
    is_learner, cores = role == "train", usable_cores()
    if not is_learner:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # The user's modules and networks may start TensorFlow at any point, so the counts are set as soon as each is known.
    set_tensorflow_threads(*((cores, 2) if is_learner else (1, 1)))
    from distrl.config import gin_config, handoff
    from distrl.config.setup import build_run_spec
    from distrl.learning import NeuralPolicy

    descriptor = os.environ.pop(SETUP_VARIABLE, None)
    if descriptor:
        setup = handoff.unpack(int(descriptor))
    else:
        setup = gin_config.bind(gin_config.read_config(values.gin_file, flags.bindings(values)))
    if is_learner and setup.runtime.learner_threads:
        set_tensorflow_threads(setup.runtime.learner_threads, inter_op=2)
    run_spec = build_run_spec(setup)
    policies = [spec.policy for spec in run_spec.trained.values()]
    has_images = any(isinstance(policy, NeuralPolicy) and policy.is_heavy for policy in policies)
    if is_learner and not setup.runtime.learner_threads and not has_images:
        # Small products run best side by side on a thread each. Convolutions are large enough to share out.
        set_tensorflow_threads(max(1, cores // 2), inter_op=2)
    _prepare_monitoring(run_spec, role)
    return run_spec


def _prepare_monitoring(run_spec: "RunSpec", role: str) -> None:
    from distrl.monitoring import metrics, prometheus
    from distrl.monitoring.sinks import Sinks

    if run_spec.runtime.prometheus_port:
        prometheus.client()  # A missing extra is told before the slow part of the start.
    if run_spec.runtime.metrics_sinks:
        sinks = Sinks(role, run_spec.runtime.metrics_sinks)
        _at_exit.callback(sinks.drain)
        _at_exit.enter_context(metrics.listening(sinks.offer))


def _exit_if_stuck(stop: Stop) -> None:
    """A role that has nothing to save need not wait for an env step that may never return."""

    def watch() -> None:
        while not stop.reason:
            time.sleep(0.2)
        time.sleep(_STUCK_SECONDS)
        _exit(stop.reason)

    threading.Thread(target=watch, name="exit if stuck", daemon=True).start()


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
    parent = os.environ.pop(PARENT_VARIABLE, None)
    if parent:
        _stop_with_parent(int(parent), stop)
    try:
        usage = f"Usage: distrl-{name} [flags]\n\n{purpose} Give every role of a run the same gin flags."
        values, _ = flags.parse(usage, sys.argv[1:], *definitions, flags.config_flags, flags.root_flag)
        run(values, stop)
    except RunError as error:
        _exit(error, error.__cause__)
    except Exception as error:
        _exit(RunError(f"{type(error).__name__}: {error}"), error)
    _exit(Ended("finished."))


def _exit(reason: RunError, cause: BaseException | None = None) -> NoReturn:
    trace = "".join(traceback.format_exception(cause)) if cause else ""
    with contextlib.suppress(OSError):
        sys.stderr.write(trace)
    _at_exit.close()  # First, so that the reason stays the last line of the log.
    log.log(
        logging.INFO if isinstance(reason, Ended | Interrupted) else logging.ERROR, reason, extra={"traceback": trace}
    )
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        # Everything is saved by now. Threads that are still inside gRPC or an env can abort a normal shutdown.
        os._exit(reason.exit_code)


if __name__ == "__main__":
    _ROLES = {"distrl-replay": replay, "distrl-train": train, "distrl-collect": collect, "distrl-eval": evaluate}
    _ROLES[sys.argv.pop(1)]()
