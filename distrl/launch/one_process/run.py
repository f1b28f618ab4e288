"""Runs a run in the caller's process, with its folder, its display, its callbacks and its trackers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from distrl.config import limits
from distrl.config.build import RunSettings
from distrl.config.gin.resolve import checked, own_gin_state
from distrl.config.python import changes
from distrl.config.run_settings import bind, call_digest
from distrl.core.errors import Interrupted
from distrl.core.settings import name_of
from distrl.launch import folders
from distrl.launch.callbacks import Callback, Callbacks
from distrl.launch.local.display import Display, open_display
from distrl.launch.one_process.caller import StopInCaller, borrowing_process, logging_to
from distrl.launch.one_process.roles import Roles
from distrl.monitoring import metrics
from distrl.monitoring.sinks import delivering
from distrl.roles.runner import take_turns
from distrl.roles.train.learner import Stage
from distrl.system.stop import Stop
from distrl.system.waits import WaitTimer

_STATUS_SECONDS = 0.5


def run_in_one_process(
    setup: RunSettings, root: Path, num_collectors: int, callbacks: Sequence[Callback], sweep: Stop | None
) -> None:
    """Trains, and raises the reason if training does not finish. An error of the user's code stays what it is."""
    calls = Callbacks(callbacks, setup.experiment, root)
    call = call_digest(setup)
    limits.check_counts(setup.experiment)
    stop = StopInCaller()
    with contextlib.ExitStack() as stack:
        stack.enter_context(borrowing_process(setup, stop))
        if not setup.is_from_python:
            stack.enter_context(own_gin_state())
            statements = setup.config.statements()
            stack.enter_context(changes.installed(changes.recorded(statements)))
            setup = bind(checked(statements))
        stack.enter_context(folders.claiming(root, setup, call))
        display = stack.enter_context(open_display(setup.experiment, root, in_log=bool(sweep), as_lines=True))
        stack.enter_context(logging_to(root / "logs" / "run.log", display))
        call_back = stack.enter_context(calls.in_turn())
        start_trackers = stack.enter_context(_trackers(setup, root, display))
        stack.enter_context(folders.recording_the_end(root, lambda: {"env_steps": 0, "train_steps": 0}))
        stack.callback(metrics.write_backlog)
        stack.enter_context(delivering(setup.runtime.metrics_sinks))
        run = Roles(setup, num_collectors, root, stop, stack)
        display.announce({name: name_of(spec.algorithm) for name, spec in run.run_spec.trained.items()}, None)
        calls.connect(run.tables, run.run_spec.trained)
        start_trackers()
        record_start = stack.enter_context(folders.recording_the_start(root, call))
        timer = WaitTimer(first=0.0, every=_STATUS_SECONDS)

        def after_each_turn() -> bool:
            call_back()
            if sweep:
                sweep.check()
            if run.learner.stage is not Stage.OPENING and timer.is_due():
                record_start()
                display.show(run.status(), [(name, None) for name in run.reporters])
            return run.learner.done

        try:
            take_turns(run.in_turn, after_each_turn, stop)
        except Interrupted as error:
            if sweep:  # The signal was meant for all of it.
                sweep.request(error)
            raise


@contextlib.contextmanager
def _trackers(setup: RunSettings, root: Path, display: Display) -> Iterator[Callable[[], None]]:
    """Yields a function that starts the run's trackers, and waits for them at the end."""
    if not (setup.runtime.wandb_project or setup.runtime.mlflow_experiment):
        yield lambda: None
        return
    from distrl.launch.trackers import Trackers  # Late, since child processes need Linux or macOS.

    trackers = Trackers(setup.runtime, root)
    try:
        yield trackers.start
    finally:
        trackers.finish(display.say)
