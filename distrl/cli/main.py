"""`distrl COMMAND`."""

import contextlib
import inspect
import os
import stat
import sys
from collections.abc import Callable
from typing import Any

from absl import flags as absl_flags

import distrl
from distrl.cli import environment, flags
from distrl.core.errors import ConfigError, Interrupted, RunError, did_you_mean, trace_of
from distrl.gateway import keys
from distrl.system.files import root_dir
from distrl.system.process import quiet_once_unread


def _run(usage: str, arguments: list[str]) -> int:
    """Train with all four roles on this machine."""
    values, _ = flags.parse(usage, arguments, flags.config_flags, flags.root_flag, flags.process_flags, flags.key_flag)
    from distrl.engine import python as engine
    from distrl.launch.preloaded import Standby

    root = root_dir(values.root_dir, values.gin_file)
    with contextlib.nullcontext() if engine.is_needed() else contextlib.closing(Standby()) as standby:
        from distrl.launch.folders import default_folder
        from distrl.launch.local.display import closing_words
        from distrl.launch.local.run import read_setup, run_setup

        try:
            setup = read_setup(values.gin_file, flags.bindings(values))
            root = root if values.root_dir else default_folder(root, setup)
            run_setup(setup, root, values.num_collectors, values.num_learners, standby=standby)
        except Interrupted as error:
            print(closing_words(root, arguments), file=sys.stderr)
            return error.exit_code
    print(closing_words(root, arguments))
    return 0


def _presets(usage: str, arguments: list[str]) -> int:
    """List the presets that --gin_file takes, or print one in full, to copy and edit."""
    from distrl.cli.commands import presets_command

    return presets_command(usage.replace("[flags]", "[NAME] [flags]"), arguments)


def _status(usage: str, arguments: list[str]) -> int:
    """Show a run's tables, roles and bottleneck.

    Exits 0 if the run is healthy, 1 if no server answers, and 4 if a role is missing, silent or hung.
    """

    def define(values: Any) -> None:
        absl_flags.DEFINE_bool("json", False, "Print JSON.", values)
        absl_flags.DEFINE_bool("watch", False, "Keep going until Ctrl-C.", values)
        words = "What the exit code is about: `run`, `server`, or one role by name, such as `train` or `collect-0`."
        absl_flags.DEFINE_string("probe", "run", words, values)

    values, _ = flags.parse(usage, arguments, flags.server_flag, define, flags.key_flag)
    from distrl.cli.status import show

    return show(flags.servers(values), values.json, values.watch, values.probe)


def _key(usage: str, arguments: list[str]) -> int:
    """Print a new key, which lets roles and clients on other hosts, or of other users, into a run.

    Give it to each in DISTRL_KEY, or in a file that --key_file names. A file that takes this output is made private.
    """
    flags.parse(usage.replace(" [flags]", " > FILE"), arguments)
    if stat.S_ISREG(os.fstat(1).st_mode):
        with contextlib.suppress(PermissionError):  # Some file systems have no modes.
            os.fchmod(1, 0o600)
    print(keys.new())
    return 0


def _tunnel(usage: str, arguments: list[str]) -> int:
    """Open a port on this host that leads to a run, for your programs that cannot use its key.

    A stock Reverb client, for example, then connects to localhost:PORT. It runs until Ctrl-C.
    """
    from distrl.cli.commands import tunnel_command

    return tunnel_command(usage, arguments)


def _k8s(usage: str, arguments: list[str]) -> int:
    """Print the Kubernetes manifests of a run, for `kubectl apply -f -`."""
    from distrl.cli import kubernetes as k8s

    values, _ = flags.parse(usage, arguments, flags.config_flags, k8s.define_flags)
    print(k8s.render(values), end="")
    return 0


def _fetch(usage: str, arguments: list[str]) -> int:
    """Copy the results of a run on Kubernetes into one folder, through kubectl, once it has ended."""
    from distrl.cli.kubernetes import fetch_command

    return fetch_command(usage, arguments)


def _play(usage: str, arguments: list[str]) -> int:
    """Play a trained policy, with no server, and optionally film it."""
    from distrl.cli.results import play_command

    return play_command(usage, arguments)


def _plot(usage: str, arguments: list[str]) -> int:
    """Draw the learning curves of the runs in the given folders."""
    from distrl.cli.results import plot_command

    return plot_command(usage.replace("[flags]", "RUN... [flags]"), arguments)


def _export(usage: str, arguments: list[str]) -> int:
    """Write a trained policy as a SavedModel or an ONNX file, or a recording as a Minari dataset."""
    from distrl.cli.results import export_command

    return export_command(usage, arguments)


def _sweep(usage: str, arguments: list[str]) -> int:
    """Train with many settings and seeds, and rank them. The same command resumes."""
    from distrl.cli.commands import sweep_command

    return sweep_command(usage, arguments)


def _track(usage: str, arguments: list[str]) -> int:
    """Send a run to Weights & Biases or MLflow, or what they still lack of it."""
    from distrl.cli.results import track_command

    return track_command(usage, arguments)


def _engine(usage: str, arguments: list[str]) -> int:
    """Build, find or remove the engine, which runs the server and the learner for a light install.

    install builds it now, path prints its Python, and remove deletes it. DISTRL_ENGINE names a Python in its place.
    """
    from distrl.cli.commands import engine_command

    return engine_command(usage.replace("[flags]", "install|path|remove"), arguments)


_COMMANDS: dict[str, Callable[[str, list[str]], int]] = {
    "run": _run,
    "sweep": _sweep,
    "presets": _presets,
    "status": _status,
    "key": _key,
    "tunnel": _tunnel,
    "play": _play,
    "plot": _plot,
    "export": _export,
    "track": _track,
    "k8s": _k8s,
    "fetch": _fetch,
    "engine": _engine,
}


def _help(command: Callable) -> str:
    return inspect.getdoc(command) or ""


def _dispatch(arguments: list[str]) -> int:
    name = arguments[0] if arguments else "--help"
    if name == "--version":
        print(f"distrl {distrl.__version__}")
        return 0
    if name in ("--help", "-h", "help"):
        commands = "\n".join(f"  {name:<10}{_help(command).splitlines()[0]}" for name, command in _COMMANDS.items())
        roles = "distrl-replay, distrl-train, distrl-collect, distrl-eval and distrl-env each run one role."
        print(f"Usage: distrl COMMAND [flags]\n\n{commands}\n\nEach command takes --help.\n{roles}")
        return 0
    if name not in _COMMANDS:
        hint = did_you_mean(name, _COMMANDS) or f" The commands are {', '.join(_COMMANDS)}."
        raise ConfigError(f"Unknown command {name!r}.{hint}")
    return _COMMANDS[name](f"Usage: distrl {name} [flags]\n\n{_help(_COMMANDS[name])}", arguments[1:])


def main() -> None:
    run_and_exit(_dispatch)


def run_and_exit(command: Callable[[list[str]], int]) -> None:
    """Calls `command` with this process's arguments, and turns its result or its error into an exit code."""
    environment.prepare("distrl")
    try:
        with quiet_once_unread():
            sys.exit(command(sys.argv[1:]))
    except RunError as error:
        print(f"{trace_of(error.__cause__).rstrip()}\ndistrl: {error}".lstrip(), file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
