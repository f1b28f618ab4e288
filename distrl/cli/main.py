"""`distrl COMMAND`: the table of commands, and those that start or reach a run.

A command's docstring is its help. Each imports what it needs after parsing its flags, so `--help` answers at once.
"""

import contextlib
import inspect
import logging
import os
import shlex
import stat
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import flags as absl_flags

import distrl
from distrl.cli import environment, flags
from distrl.cli.kubernetes import fetch_command, k8s_command
from distrl.cli.results import export_command, play_command, plot_command, track_command
from distrl.cli.slurm import slurm_command
from distrl.core.errors import ConfigError, Interrupted, RunError, did_you_mean, trace_of
from distrl.core.lazy import is_whole_install
from distrl.gateway import keys
from distrl.system.files import root_dir
from distrl.system.process import exit_if_stdout_closes, say
from distrl.system.stop import Stop

_ENGINE_VERBS = ("install", "path", "remove")
_RUN_FLAGS = (flags.config_flags, flags.root_flag, flags.process_flags, flags.one_process_flag, flags.key_flag)

log = logging.getLogger("distrl")


def run_command(usage: str, arguments: list[str]) -> int:
    """Train with all four roles on this machine."""
    values, _ = flags.parse(usage, arguments, *_RUN_FLAGS)
    root = root_dir(values.root_dir, values.gin_file)
    # TensorFlow's import starts first, and the slower imports here overlap with it.
    with contextlib.nullcontext() if values.one_process or not is_whole_install() else _preloaded() as preloaded:
        from distrl.launch.folders import default_folder
        from distrl.launch.local.display import closing_words
        from distrl.launch.start import read_setup, run_setup

        try:
            setup = read_setup(values.gin_file, flags.bindings(values))
            root = root if values.root_dir else default_folder(root, setup)
            run_setup(setup, root, values.num_collectors, values.num_learners, preloaded=preloaded)
        except Interrupted as error:
            print(closing_words(root, arguments), file=sys.stderr)
            return error.exit_code
    print(closing_words(root, arguments))
    return 0


def _preloaded() -> contextlib.AbstractContextManager[Any]:
    from distrl.engine import python as engine
    from distrl.launch.children import Preloaded

    return contextlib.nullcontext() if engine.is_needed() else contextlib.closing(Preloaded())


def status_command(usage: str, arguments: list[str]) -> int:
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


def key_command(usage: str, arguments: list[str]) -> int:
    """Print a new key, which lets roles and clients on other hosts, or of other users, into a run.

    Give it to each in DISTRL_KEY, or in a file that --key_file names. A file that takes this output is made private.
    """
    flags.parse(usage.replace(" [flags]", " > FILE"), arguments)
    if stat.S_ISREG(os.fstat(1).st_mode):
        with contextlib.suppress(PermissionError):  # Some file systems have no modes.
            os.fchmod(1, 0o600)
    print(keys.new())
    return 0


def _sweep_flags(values: Any) -> None:
    words = "A setting and its values: 'PPO.gamma=[0.9, 0.99]', or uniform(LOW, HIGH) or log(LOW, HIGH). Repeatable."
    absl_flags.DEFINE_multi_string("vary", [], words, values)
    flags.define_count(values, "seeds", 1, "Runs in each trial. Without --vary there is one trial.", least=1)
    flags.define_count(values, "trials", None, "How many to search through. Default: the whole grid, or 20.", least=1)
    flags.define_count(values, "jobs", None, "Runs at a time. Default: as the cores and the memory allow.", least=1)
    absl_flags.DEFINE_bool("prune", None, "End trials that fall below the median. Default: in a search only.", values)
    absl_flags.DEFINE_string("metric", "return_mean", "The field of the final eval's row to maximise.", values)
    absl_flags.DEFINE_string("storage", None, "The URL of an Optuna database that several machines share.", values)


def sweep_command(usage: str, arguments: list[str]) -> int:
    """Train with many settings and seeds, and rank them. The same command resumes."""
    values, _ = flags.parse(usage, arguments, _sweep_flags, *_RUN_FLAGS)
    from distrl.config.build import RunSettings
    from distrl.config.run_settings import call_digest
    from distrl.launch import folders
    from distrl.launch.start import read_setup
    from distrl.sweeps.runner import Runner, Sweep
    from distrl.sweeps.space import Values, corners, read_flags

    def make_setup(varied: Values) -> RunSettings:
        varied_bindings = [f"{key} = {value!r}" for key, value in varied.items()]
        return read_setup(values.gin_file, [*flags.bindings(values), *varied_bindings])

    root = root_dir(values.root_dir, values.gin_file)
    space = read_flags(values.vary)
    call = None
    if not values.root_dir:
        first = make_setup(next(corners(space)))
        root = folders.default_folder(Path(f"{root}_sweep"), first, space)
        call = call_digest(first, space)
    sweep = Sweep(**{name: values[name].value for name in Sweep.__dataclass_fields__})
    try:
        Runner(sweep, space, make_setup, root, call).run()
    except Interrupted as error:
        print("Interrupted. The same command resumes the sweep.", file=sys.stderr)
        return error.exit_code
    print(f"Results are in {root / 'results.csv'} and {root / 'results.png'}.")
    print(f"  Train   {shlex.join(['distrl', 'run', f'--gin_file={root}/best.gin'])}")
    print(f"  Plot    {shlex.join(['distrl', 'plot', str(root)])}")
    if (root / "best").exists():
        print(f"  Play    {shlex.join(['distrl', 'play', f'--root_dir={root}/best'])}")
    return 0


def presets_command(usage: str, arguments: list[str]) -> int:
    """List the presets that --gin_file takes, or print one in full, to copy and edit."""
    usage = usage.replace("[flags]", "[NAME] [flags]")
    values, names = flags.parse(usage, arguments, flags.config_flags, positional=True)
    from distrl.config.gin.statements import PRESETS, preset_names

    if not (files := [*names, *values.gin_file]):
        if flags.bindings(values):
            raise ConfigError("Name the preset that these flags change, as in `distrl presets ppo --env=CartPole-v1`.")
        width = max(map(len, preset_names()))
        for name in preset_names():
            print(f"{name:<{width}}  {(PRESETS / name).read_text().splitlines()[0].removeprefix('# ')}")
        return 0
    known = [name.removesuffix(".gin") for name in preset_names()]
    for name in names:
        if (stem := name.removesuffix(".gin")) not in known:
            hint = did_you_mean(stem, known) or " `distrl presets` lists them."
            raise ConfigError(f"There is no preset {name!r}.{hint} A file of your own goes in --gin_file.")
    from distrl.config.gin.resolve import full_text, read_config

    # A preset by its path, since a user's copy in this folder often has its name.
    files[: len(names)] = [PRESETS / f"{name.removesuffix('.gin')}.gin" for name in names]
    print(full_text(read_config(files, flags.bindings(values))), end="")
    return 0


def engine_command(usage: str, arguments: list[str]) -> int:
    """Build, find or remove the engine, which runs the server and the learner for a light install.

    install builds it now, path prints its Python, and remove deletes it. DISTRL_ENGINE names a Python in its place.
    """
    _, words = flags.parse(usage.replace("[flags]", "install|path|remove"), arguments, positional=True)
    from distrl.engine import python as engine

    verb = " ".join(words)
    if verb not in _ENGINE_VERBS:
        raise ConfigError(f"Write distrl engine install, path or remove.{did_you_mean(verb, _ENGINE_VERBS)}")
    if verb == "remove":
        engine.remove(say)
    elif verb == "install":
        python = engine.ensure(say)
        if os.environ.get(engine.VARIABLE):
            say(f"{engine.VARIABLE} names the engine, and it has what distrl needs: {python}")
        else:
            say(f"The engine is {python}" if engine.is_needed() else "This install is whole, and is its own engine.")
    elif found := engine.find():
        print(found)
    else:
        raise ConfigError("There is no engine yet. `distrl engine install` builds it, and so does the first run.")
    return 0


def _tunnel_flags(values: Any) -> None:
    absl_flags.DEFINE_string("server", None, "HOST:PORT of a replay server or a collector. Required.", values)
    flags.define_count(values, "port", None, "The port to open here. Default: that of --server.", least=1, most=65535)


def tunnel_command(usage: str, arguments: list[str]) -> int:
    """Open a port on this host that leads to a run, for your programs that cannot use its key.

    A stock Reverb client, for example, then connects to localhost:PORT. It runs until Ctrl-C.
    """
    values, _ = flags.parse(usage, arguments, _tunnel_flags, flags.key_flag)
    from distrl.gateway import ports
    from distrl.gateway.client import Dialer
    from distrl.gateway.tunnel import tunnel

    address, *others = flags.servers(values)
    if others:
        raise ConfigError("--server names several shards, and a tunnel leads to one. Start a tunnel for each.")
    stop = Stop()
    stop.on_signals()
    try:
        Dialer(address).route()  # A wrong key ends this command at once.
    except OSError:
        log.warning(f"nothing answers at {address} so far. Check that the run has started, and takes other hosts.")
    port = values.port or int(address.rpartition(":")[2])
    with tunnel(ports.take(port, False, "--port"), lambda: address):
        log.info(f"localhost:{port} leads to {address}, for your own programs.")
        while not stop.reason:
            time.sleep(0.1)
    return stop.reason.exit_code


_COMMANDS: dict[str, Callable[[str, list[str]], int]] = {
    "run": run_command,
    "sweep": sweep_command,
    "presets": presets_command,
    "status": status_command,
    "key": key_command,
    "tunnel": tunnel_command,
    "play": play_command,
    "plot": plot_command,
    "export": export_command,
    "track": track_command,
    "k8s": k8s_command,
    "fetch": fetch_command,
    "slurm": slurm_command,
    "engine": engine_command,
}


def _help(command: Callable) -> str:
    return inspect.getdoc(command) or ""


def _dispatch(arguments: list[str]) -> int:
    """Runs the command that the first argument names, and returns its exit code."""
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
    command = _COMMANDS[name]
    return command(f"Usage: distrl {name} [flags]\n\n{_help(command)}", arguments[1:])


def main() -> None:
    run_and_exit(_dispatch)


def run_and_exit(command: Callable[[list[str]], int]) -> None:
    """Calls `command` with this process's arguments, and turns its result or its error into an exit code."""
    environment.prepare("distrl")
    try:
        with exit_if_stdout_closes():
            sys.exit(command(sys.argv[1:]))
    except RunError as error:
        print(f"{trace_of(error.__cause__).rstrip()}\ndistrl: {error}".lstrip(), file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
