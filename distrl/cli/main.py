"""`distrl COMMAND`."""

import json
import sys
from collections.abc import Callable
from typing import Any

import distrl
from distrl.cli import environment, flags
from distrl.core.errors import ConfigError, Interrupted, RunError, did_you_mean


def _run(usage: str, arguments: list[str]) -> int:
    """Train with all four roles on this machine."""

    def define(values: Any) -> None:
        flags.define_count(values, "num_collectors", 1, "Collector processes.", least=1)

    values, _ = flags.parse(usage, arguments, flags.config_flags, flags.root_flag, define)
    from distrl.cli.supervisor import supervise

    root = flags.root_dir(values.root_dir, values.gin_file)
    try:
        supervise(values.gin_file, flags.bindings(values), root, values.num_collectors)
    except Interrupted as error:
        print(f"Interrupted. The same command resumes from the last checkpoint in {root}.", file=sys.stderr)
        return error.exit_code
    summary = json.loads((root / "summary.json").read_text())
    result = "" if summary["return_mean"] is None else f" Final return: {summary['return_mean']:,.1f}."
    print(f"Finished {summary['env_steps']:,} steps in {summary['seconds']:,.0f} s.{result} Results are in {root}.")
    return 0


def _presets(usage: str, arguments: list[str]) -> int:
    """List the presets that --gin_file takes."""
    flags.parse(usage, arguments)
    from distrl.runtime.gin_files import PRESETS, preset_names

    width = max(map(len, preset_names()))
    for name in preset_names():
        print(f"{name:<{width}}  {(PRESETS / name).read_text().splitlines()[0].removeprefix('# ')}")
    return 0


_COMMANDS: dict[str, Callable[[str, list[str]], int]] = {"run": _run, "presets": _presets}


def _dispatch(arguments: list[str]) -> int:
    name = arguments[0] if arguments else "--help"
    if name == "--version":
        print(f"distrl {distrl.__version__}")
        return 0
    if name in ("--help", "-h", "help"):
        commands = "\n".join(f"  {name:<10}{command.__doc__}" for name, command in _COMMANDS.items())
        roles = "distrl-replay, distrl-train, distrl-collect and distrl-eval each run one role."
        print(f"Usage: distrl COMMAND [flags]\n\n{commands}\n\nEach command takes --help.\n{roles}")
        return 0
    if name not in _COMMANDS:
        hint = did_you_mean(name, _COMMANDS) or f" The commands are {', '.join(_COMMANDS)}."
        raise ConfigError(f"Unknown command {name!r}.{hint}")
    return _COMMANDS[name](f"Usage: distrl {name} [flags]\n\n{_COMMANDS[name].__doc__}", arguments[1:])


def main() -> None:
    environment.prepare("distrl")
    try:
        sys.exit(_dispatch(sys.argv[1:]))
    except RunError as error:
        print(f"distrl: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
