"""Command-line flags. This module is light, so that `--help` and flag mistakes answer at once."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from distrl.core.errors import ConfigError, did_you_mean
from distrl.gateway import keys
from distrl.system.files import local_path
from distrl.system.process import exit_if_stdout_closes

Define = Callable[[flags.FlagValues], Any]


class _CountParser(flags.IntegerParser):
    def convert(self, argument: Any) -> int:
        """Parses a whole number, which may be written as 1e5."""
        with contextlib.suppress(ValueError):
            return int(argument)
        with contextlib.suppress(ValueError):
            if float(argument).is_integer():
                return int(float(argument))
        raise ValueError("write a whole number, such as 100000, 100_000 or 1e5.")


class _CountOrAutoParser(_CountParser):
    def parse(self, argument: Any) -> Any:
        try:
            return argument if argument == "auto" else super().parse(argument)
        except ValueError:
            raise ValueError("write a whole number, 1 or more, or auto.") from None


def define_count(
    values: flags.FlagValues, name: str, default: int | None, words: str, least: int = 0, most: int | None = None
) -> None:
    """Defines a flag that takes a whole number from `least` to `most`."""
    flags.DEFINE(_CountParser(least, most), name, default, words, values, flags.ArgumentSerializer())


def config_flags(values: flags.FlagValues) -> None:
    """Defines the flags that make up a config: gin files, bindings and their shortcuts."""
    flags.DEFINE_multi_string(
        "gin_file", [], "A gin file, or a preset (`distrl presets` lists them). Repeatable.", values
    )
    flags.DEFINE_multi_string("gin_bindings", [], "A binding, such as PPO.gamma=0.9. Repeatable.", values)
    flags.DEFINE_alias("gin_param", "gin_bindings", values)
    flags.DEFINE_string("env", None, "A gymnasium id or module:Id. Sets Experiment.env.", values)
    flags.DEFINE_string("dataset", None, "A table, a recording or a Minari dataset. Sets Experiment.dataset.", values)
    define_count(values, "steps", None, "Env steps to train for. Sets Experiment.max_env_steps.", least=1)
    define_count(values, "seed", None, "Sets Experiment.seed.")


def root_flag(values: flags.FlagValues) -> None:
    flags.DEFINE_string("root_dir", None, "The folder for results. Default: runs/<name of the last gin file>.", values)


def required_root_flag(values: flags.FlagValues) -> None:
    flags.DEFINE_string("root_dir", None, "The folder of a run. Required.", values)


def process_flags(values: flags.FlagValues) -> None:
    words = "Collector processes. For one run, `auto` adds them for as long as they help and fit."
    flags.DEFINE(_CountOrAutoParser(1), "num_collectors", 1, words, values, flags.ArgumentSerializer())
    define_count(values, "num_learners", 1, "Learner processes, which divide the policies.", least=1)


def one_process_flag(values: flags.FlagValues) -> None:
    words = "Run every role in this process, where a debugger works. Sets Runtime.one_process."
    flags.DEFINE_bool("one_process", False, words, values)


def server_flag(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "server",
        None,
        "HOST:PORT of distrl-replay, or a comma-separated list of shards, the same for every role. Required.",
        values,
    )


def key_flag(values: flags.FlagValues) -> None:
    words = f"A file with the run's key, which `distrl key` makes. Default: the key in {keys.VARIABLE}, if any."
    flags.DEFINE_string("key_file", None, words, values)


def listen_flag(values: flags.FlagValues) -> None:
    words = "Where callers may come from: this host, or any. The latter needs a key."
    flags.DEFINE_enum("listen", "loopback", ["loopback", "all"], words, values)


def listens_everywhere(values: Any) -> bool:
    """Returns whether `--listen` lets other hosts in, and refuses that without a key."""
    if values.listen == "all":
        keys.require("--listen=all")
    return bool(values.listen == "all")


def parse(
    usage: str, arguments: Sequence[str], *definitions: Define, positional: bool = False
) -> tuple[Any, list[str]]:
    """Returns the flags and the other arguments. Prints the help and exits if that was asked for."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for define in definitions:
        define(values)
    if {"--help", "-h", "--helpfull"} & set(arguments):
        with exit_if_stdout_closes():
            print(_help(usage, values))
        sys.exit(0)
    try:
        rest = values(["distrl", *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        hint = did_you_mean(f"--{error.flagname}", [f"--{name}" for name in values]) or " --help lists the flags."
        raise ConfigError(f"Unknown flag --{error.flagname}.{hint}") from None
    except flags.Error as error:
        raise ConfigError(f"Bad {error}".replace("Bad flag --", "Bad --")) from None
    if rest and not positional:
        raise ConfigError(
            f"Unexpected argument {rest[0]!r}. Write flags as --name=value, and quote a value with spaces."
        )
    if "key_file" in values:
        if values.key_file is not None:  # From there it reaches this process's children too.
            os.environ[keys.VARIABLE] = keys.read(values.key_file, "--key_file")
        keys.current()  # A malformed one is refused before anything slow.
    return values, rest


def _help(usage: str, values: flags.FlagValues) -> str:
    lines = [usage.strip(), ""]
    for name in values:
        flag = values[name]
        default = f" Default: {flag.default}." if flag.default not in (None, [], False) else ""
        lines.append(flags.text_wrap(f"{flag.help.split(';')[0]}{default}", 100, " " * 20, f"  --{name:<16}"))
    return "\n".join(lines)


def bindings(values: Any) -> list[str]:
    """Returns `--gin_bindings`, followed by the bindings that shortcuts such as `--env` stand for."""
    shortcuts = {"env": values.env, "dataset": values.dataset, "max_env_steps": values.steps, "seed": values.seed}
    return [
        *values.gin_bindings,
        *(f"Experiment.{key} = {value!r}" for key, value in shortcuts.items() if value is not None),
        *(["Runtime.one_process = True"] if getattr(values, "one_process", False) else []),
    ]


def required_root_dir(values: Any) -> Path:
    if not values.root_dir:
        raise ConfigError("--root_dir is missing. Give the folder of a run, such as --root_dir=runs/ppo_cartpole.")
    return local_path(values.root_dir, "--root_dir")


def servers(values: Any) -> list[str]:
    """Returns the addresses in `--server`."""
    advice = "Give the HOST:PORT of distrl-replay, such as --server=localhost:8008."
    return addresses("server", values.server, advice, "shard")


def addresses(flag: str, text: str | None, advice: str, what: str) -> list[str]:
    """Parses a flag's comma-separated HOST:PORT list. `what` is what one address names, for the error."""
    listed = [address.strip() for address in (text or "").split(",")]
    for address in listed:
        match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", address)
        if not match or not 0 < int(match[2]) < 65536:
            raise ConfigError(f"--{flag} {f'is {text!r}' if text else 'is missing'}. {advice}")
        if listed.count(address) > 1:
            raise ConfigError(f"--{flag} names {address} twice. Name each {what} once.")
    return listed
