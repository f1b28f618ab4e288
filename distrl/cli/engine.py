"""`distrl engine`."""

import os
import sys

from distrl.cli import flags
from distrl.core.errors import ConfigError, did_you_mean
from distrl.engine import install
from distrl.engine import python as engine

_VERBS = ("install", "path", "remove")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def command(usage: str, arguments: list[str]) -> int:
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
