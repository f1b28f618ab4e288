"""Which Python is the engine, and how to run this distrl's code in it."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from distrl.core.errors import ConfigError
from distrl.core.lazy import is_whole_install
from distrl.engine import install

VARIABLE = "DISTRL_ENGINE"
_LENT_VARIABLE = "DISTRL_ENGINE_LENT"  # entry.py reads it.
_NEEDS = (
    "reverb",
    "tensorflow",
    "tf_agents",
    "gymnasium",
    "cramjam",
    "cryptography",
    "google_crc32c",
    "psutil",
    "rich",
)
_ASK = (
    "import importlib.util, json, sys;"
    "print(json.dumps([sys.version_info[:2], [x for x in sys.argv[1:] if not importlib.util.find_spec(x)]]))"
)


class Command(NamedTuple):
    """What starts a process."""

    arguments: list[str]
    environment: dict[str, str]


def is_needed() -> bool:
    """Returns whether the server and the learner run in another Python than this one."""
    return bool(os.environ.get(VARIABLE)) or not is_whole_install()


def version() -> tuple[int, ...]:
    """Returns the version of the engine's Python. It is known before the engine is built."""
    if os.environ.get(VARIABLE):
        return _given(os.environ[VARIABLE])[1]
    return install.PYTHON if is_needed() else sys.version_info[:2]


def find() -> Path | None:
    """Returns the engine's Python, or None if it has yet to be built."""
    if os.environ.get(VARIABLE):
        return _given(os.environ[VARIABLE])[0]
    return install.installed() if is_needed() else Path(sys.executable)


def ensure(say: Callable[[str], None], check: Callable[[], None] = lambda: None) -> Path:
    """Returns the engine's Python, and first builds it if need be."""
    return find() or install.install(say, check)


def command(python: Path, function: str, arguments: Sequence[str], modules: Iterable[str]) -> Command:
    """Returns the command that calls `module:function` in the engine, with `arguments` as `sys.argv`.

    The engine can import the user's `modules`, wherever they are installed.
    """
    lent = {"folders": _own_folders(), "modules": dict(filter(None, map(_located, modules)))}
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    entry = str(Path(__file__).with_name("entry.py"))
    return Command(
        [str(python), "-I", "-u", entry, function, *arguments], environment | {_LENT_VARIABLE: json.dumps(lent)}
    )


def switch(function: str, modules: Iterable[str], say: Callable[[str], None], check: Callable[[], None]) -> NoReturn:
    """Replaces this process with one of the engine, which calls `function` with the same arguments."""
    arguments, environment = command(ensure(say, check), function, sys.argv, modules)
    check()
    os.execve(arguments[0], arguments, environment)


def advice_on_imports() -> str:
    """Returns what to do about a module that this process cannot import."""
    if _LENT_VARIABLE not in os.environ:
        return "Install it, or put it on PYTHONPATH."
    return (
        "The server and the learner run in the engine, which has none of your other packages. Keep an algorithm or a "
        f"network in a module apart from the env, or add the package: uv pip install --python {sys.executable} NAME"
    )


@functools.cache
def _given(value: str) -> tuple[Path, tuple[int, ...]]:
    """Checks the Python that `DISTRL_ENGINE` names, and returns its path and its version."""
    path = Path(value).expanduser().absolute()  # Not resolved, since a venv's Python is a link.
    python = path / "bin" / "python" if path.is_dir() else path
    way_out = "Name a Python, or its venv, that has a whole install of distrl. Or unset it, and distrl builds its own."
    if not path.exists():
        raise ConfigError(f"{VARIABLE} is {value!r}, which does not exist. {way_out}")
    try:
        reply = subprocess.run([python, "-I", "-c", _ASK, *_NEEDS], capture_output=True, check=True, timeout=60)
        found, missing = json.loads(reply.stdout)
    except (OSError, subprocess.SubprocessError, ValueError):
        raise ConfigError(f"{VARIABLE} is {value!r}, which is not a Python that runs. {way_out}") from None
    if missing:
        raise ConfigError(f"{VARIABLE} is {value!r}, which lacks {', '.join(missing)}. {way_out}")
    return python, tuple(found)


def _own_folders() -> list[str]:
    """Returns the folders on this process's path that hold neither the standard library nor installed packages."""
    standard = Path(sysconfig.get_path("stdlib"))
    folders = [Path(entry).absolute() for entry in dict.fromkeys(sys.path)]
    ours = [folder for folder in folders if folder.is_dir() and not folder.is_relative_to(standard)]
    return [str(folder) for folder in ours if not any(folder.glob("*.dist-info"))]


def _located(module: str) -> tuple[str, str] | None:
    """Returns a module's top-level name and the folder that holds that, or None."""
    name = module.partition(".")[0]
    spec = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    if not spec:
        return None
    place = next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None)
    return (name, str(Path(place).parent)) if place else None
