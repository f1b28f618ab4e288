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
    arguments: list[str]
    environment: dict[str, str]


def is_needed() -> bool:
    """Whether the server and the learner run in another Python than this one."""
    return bool(os.environ.get(VARIABLE)) or not is_whole_install()


def version() -> tuple[int, ...]:
    """Of the Python that the server and the learner run in. It is known before the engine is built."""
    if os.environ.get(VARIABLE):
        return _given(os.environ[VARIABLE])[1]
    return install.PYTHON if is_needed() else sys.version_info[:2]


def find() -> Path | None:
    if os.environ.get(VARIABLE):
        return _given(os.environ[VARIABLE])[0]
    return install.installed() if is_needed() else Path(sys.executable)


def ensure(say: Callable[[str], None], check: Callable[[], None] = lambda: None) -> Path:
    return find() or install.install(say, check)


def command(python: Path, function: str, arguments: Sequence[str], modules: Iterable[str]) -> Command:
    """Calls `module:function` with `arguments` as `sys.argv`. The user's `modules` are lent wherever they are."""
    lent = {"folders": _own_folders(), "modules": dict(filter(None, map(_located, modules)))}
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    entry = str(Path(__file__).with_name("entry.py"))
    return Command(
        [str(python), "-I", "-u", entry, function, *arguments], environment | {_LENT_VARIABLE: json.dumps(lent)}
    )


def switch(function: str, modules: Iterable[str], say: Callable[[str], None], check: Callable[[], None]) -> NoReturn:
    """Makes this process the engine's, with the same arguments."""
    arguments, environment = command(ensure(say, check), function, sys.argv, modules)
    check()
    os.execve(arguments[0], arguments, environment)


def advice_on_imports() -> str:
    """The way out for a module that cannot be imported in this process."""
    if _LENT_VARIABLE not in os.environ:
        return "Install it, or put it on PYTHONPATH."
    return (
        "The server and the learner run in the engine, which has none of your other packages. Keep an algorithm or a "
        f"network in a module apart from the env, or add the package: uv pip install --python {sys.executable} NAME"
    )


@functools.cache
def _given(value: str) -> tuple[Path, tuple[int, ...]]:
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
    """Those on this process's path that hold neither the standard library nor installed packages."""
    standard = Path(sysconfig.get_path("stdlib"))
    folders = [Path(entry).absolute() for entry in dict.fromkeys(sys.path)]
    ours = [folder for folder in folders if folder.is_dir() and not folder.is_relative_to(standard)]
    return [str(folder) for folder in ours if not any(folder.glob("*.dist-info"))]


def _located(module: str) -> tuple[str, str] | None:
    """Its top-level name, and the folder that holds that."""
    name = module.partition(".")[0]
    spec = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    if not spec:
        return None
    place = next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None)
    return (name, str(Path(place).parent)) if place else None
