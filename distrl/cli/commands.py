"""The small commands of `distrl`."""

import logging
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from absl import flags as absl_flags

from distrl.cli import flags
from distrl.core.errors import ConfigError, Interrupted, did_you_mean
from distrl.engine import install
from distrl.engine import python as engine
from distrl.gateway import ports
from distrl.gateway.client import Dialer
from distrl.gateway.tunnel import tunnel
from distrl.system.files import root_dir
from distrl.system.stop import Stop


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
    values, _ = flags.parse(
        usage, arguments, _sweep_flags, flags.config_flags, flags.root_flag, flags.process_flags, flags.key_flag
    )
    from distrl.config.build import RunSettings
    from distrl.launch import folders
    from distrl.launch.local.run import read_setup
    from distrl.sweeps.runner import Runner, Sweep
    from distrl.sweeps.space import Values, corners, read_flags

    def make_setup(varied: Values) -> RunSettings:
        return read_setup(values.gin_file, [*flags.bindings(values), *(f"{key} = {x!r}" for key, x in varied.items())])

    root, space, call = root_dir(values.root_dir, values.gin_file), read_flags(values.vary), None
    if not values.root_dir:
        first = make_setup(next(corners(space)))
        root, call = folders.default_folder(Path(f"{root}_sweep"), first, space), folders.call_of(first, space)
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


_VERBS = ("install", "path", "remove")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def engine_command(usage: str, arguments: list[str]) -> int:
    _, words = flags.parse(usage, arguments, positional=True)
    verb = " ".join(words)
    if verb not in _VERBS:
        raise ConfigError(f"Write distrl engine install, path or remove.{did_you_mean(verb, _VERBS)}")
    if verb == "remove":
        install.remove(say)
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


log = logging.getLogger(__name__)


def _tunnel_flags(values: Any) -> None:
    absl_flags.DEFINE_string("server", None, "HOST:PORT of a replay server or a collector. Required.", values)
    flags.define_count(values, "port", None, "The port to open here. Default: that of --server.", least=1, most=65535)


def tunnel_command(usage: str, arguments: list[str]) -> int:
    """Runs the tunnel until a signal comes."""
    values, _ = flags.parse(usage, arguments, _tunnel_flags, flags.key_flag)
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
