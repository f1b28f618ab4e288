"""The run's key. It travels in the environment, which other users cannot read, and no message repeats it."""

import json
import os
import re
import secrets
from pathlib import Path

from distrl.core.errors import ConfigError

VARIABLE = "DISTRL_KEY"
FILE_VARIABLE = "DISTRL_KEY_FILE"  # Compose sets it, so that `docker compose exec` has the key too.
HOW_TO_GIVE = f"Set {VARIABLE} to the run's key, or pass --key_file"
_HOW_TO_GET = "To join a run, copy its key. For a new run, `distrl key` prints one."

# Whoever reaches a port can test guesses against its certificate, so a password would not do.
_FORM = re.compile(r"[!-~]{32,4096}")
_MOST_FILE_BYTES = 1 << 16


def new() -> str:
    """Returns a random key of 256 bits."""
    return secrets.token_hex(32)


def current() -> str | None:
    """Returns this process's key, or None if it has none."""
    if text := os.environ.get(VARIABLE):
        return _checked(text, VARIABLE)
    if path := os.environ.get(FILE_VARIABLE):
        return read(path, FILE_VARIABLE)
    return None


def read(path: str, name: str) -> str:
    """Returns the key in the file that the flag or variable `name` gives."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MOST_FILE_BYTES)
    except OSError as error:  # The path is left out, since it may be the key itself.
        raise ConfigError(f"Cannot read the file that {name} names: {error.strerror}. {_HOW_TO_GET}") from None
    return _checked(data.decode(json.detect_encoding(data), errors="replace"), f"The file that {name} names")


def require(setting: str) -> None:
    """Refuses `setting`, which opens a port to other hosts, unless there is a key."""
    if not current():
        raise ConfigError(
            f"{setting} lets other hosts connect, so the run needs a key. Make one, and copy the file to each host:\n"
            "  distrl key > run.key\n"
            "Then, before you start any role or client:\n"
            f"  export {VARIABLE}=$(cat run.key)"
        )


def _checked(text: str, source: str) -> str:
    key = text.strip().removeprefix(f"{VARIABLE}=").strip("'\"")  # As in a .env file.
    if not _FORM.fullmatch(key):
        raise ConfigError(
            f"{source} does not hold a key, which is one word of 32 or more ASCII characters. "
            f"{VARIABLE} takes the key itself, and --key_file a file with it. {_HOW_TO_GET}"
        )
    return key
