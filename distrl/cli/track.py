"""`distrl track`."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from absl import flags as absl_flags

from distrl.cli import flags
from distrl.core.errors import ConfigError, RunError
from distrl.core.notices import PARENT_VARIABLE
from distrl.core.process import die_with_parent
from distrl.core.stop import Stop

_ROUND_SECONDS, _SLOW_SECONDS, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2.0, 20.0, 10.0, 300.0

log = logging.getLogger(__name__)


def _define(values: Any) -> None:
    absl_flags.DEFINE_string("root_dir", None, "The folder of a run. Required.", values)
    absl_flags.DEFINE_string("wandb_project", None, "Default: the run's Runtime.wandb_project.", values)
    absl_flags.DEFINE_string("mlflow_experiment", None, "Default: the run's Runtime.mlflow_experiment.", values)
    absl_flags.DEFINE_bool("watch", False, "Follow the run until Ctrl-C.", values)


def command(usage: str, arguments: list[str]) -> int:
    values, _ = flags.parse(usage, arguments, _define)
    root, stop = flags.required_root_dir(values), Stop()
    restore_signals = stop.on_signals()
    if PARENT_VARIABLE in os.environ:  # A launcher's, which must not outlive it.
        die_with_parent(signal.SIGKILL)
    from distrl.config.history import stored_bindings
    from distrl.launch.trackers import check_installed
    from distrl.trackers.services import SERVICES
    from distrl.trackers.upload import Upload

    stored = {binding.key: binding.value for binding in stored_bindings(root)}
    given = {kind: values[kind.setting].value for kind in SERVICES}
    places = given if any(given.values()) else {kind: stored.get(f"Runtime.{kind.setting}") for kind in SERVICES}
    if not (stored or values.watch):
        raise ConfigError(f"{root} holds no run. Pass the --root_dir of `distrl run` or of distrl-train.")
    if not any(places.values()):
        raise ConfigError(f"The run in {root} names no tracker. Pass --wandb_project or --mlflow_experiment.")
    check_installed(kind for kind, place in places.items() if place)
    uploads = {kind.module: Upload(kind, place, root) for kind, place in places.items() if place}
    pause = _ROUND_SECONDS
    while values.watch and not stop.reason:
        went_well = [_attempt(name, upload.send_news) for name, upload in uploads.items()]
        pause = _ROUND_SECONDS if all(went_well) else min(max(2 * pause, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
        deadline = time.monotonic() + pause
        while time.monotonic() < deadline and not stop.reason:
            time.sleep(0.1)
    if not values.watch:
        restore_signals()
    went_well = [_attempt(name, upload.finish) for name, upload in uploads.items()]
    if not all(went_well):
        raise RunError(f"Not all was sent. To try again: distrl track --root_dir={root}")
    print(f"{' and '.join(uploads)}: up to date with {root}.")
    return 0


def _attempt(name: str, send: Callable[[], Any]) -> bool:
    """Both libraries retry for minutes without a word."""
    words = f"{name} has not answered for {_SLOW_SECONDS:g} s. Training does not wait for it, and nothing is lost."
    timer = threading.Timer(_SLOW_SECONDS, log.warning, [words])
    timer.daemon = True
    timer.start()
    try:
        send()
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
        log.warning(f"cannot send to {name} ({cause}). Training does not wait for it, and nothing is lost.")
        return False
    finally:
        timer.cancel()
    return True
