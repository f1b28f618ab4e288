"""`distrl fetch`."""

import contextlib
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from absl import flags as absl_flags

from distrl.cli import flags
from distrl.cli.k8s import checked_name
from distrl.core.errors import ConfigError, Interrupted, RunError
from distrl.core.files import local_path
from distrl.launch.fetch.kubectl import Kubectl
from distrl.launch.fetch.volumes import STOP_SIGNALS, Volumes
from distrl.launch.fetch.waits import wait_for_the_end


def _define_flags(values: Any) -> None:
    absl_flags.DEFINE_string("name", None, "The run's --name in `distrl k8s`, such as ppo-cartpole. Required.", values)
    words = "A new or empty folder, or one that this run was fetched to before. Default: runs/<name>."
    absl_flags.DEFINE_string("out", None, words, values)
    absl_flags.DEFINE_bool("now", False, "Take what there is, without waiting for the run to end.", values)
    absl_flags.DEFINE_string("namespace", None, "The run's namespace. Default: kubectl's.", values)
    absl_flags.DEFINE_string("context", None, "The kubeconfig's context. Default: the current one.", values)


def command(usage: str, arguments: list[str]) -> int:
    values, _ = flags.parse(usage, arguments, _define_flags)
    if not values.name:
        raise ConfigError("--name is missing. Give what the run's Jobs start with, such as --name=ppo-cartpole.")
    name = checked_name(values.name)
    from distrl.launch.fetch.folder import Destination, merge

    out = local_path(values.out, "--out") if values.out else Path("runs") / name
    destination = Destination(out, name)
    options = [f"--{flag}={values[flag].value}" for flag in ("context", "namespace") if values[flag].value]
    kubectl = Kubectl(name, options)
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _interrupt)
    volumes = Volumes(kubectl, _say)
    if not values.now:
        wait_for_the_end(kubectl, volumes.parts, _say)
    with destination.staging() as staging:
        merged = staging / "merged"
        merge(volumes.copy_to(staging), merged)
        if not any(merged.iterdir()):
            raise RunError(f"The run {name} has written nothing. `{kubectl.text('get', 'pods')}` shows how far it is.")
        destination.take(merged)
    print(f"The results of {name} are in {out}.")
    return 0


def _interrupt(number: int, _frame: object) -> NoReturn:
    raise Interrupted(number)


def _say(words: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have gone, and there is still cleaning up to do.
        print(f"distrl: {words}", file=sys.stderr, flush=True)
