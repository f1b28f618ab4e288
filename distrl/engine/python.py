"""Finds or builds the engine's Python, and runs this distrl's code in it."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from distrl.core.errors import ConfigError, Interrupted
from distrl.core.lazy import is_whole_install
from distrl.system import files
from distrl.system.waits import WaitTimer

PYTHON = (3, 11)
_PINS = Path(__file__).with_name("pins.txt")
_SIZE = "a download of about 0.8 GB, and 2.3 GB on disk"
_POLL_SECONDS = 0.1
_PROGRESS_SECONDS = 15.0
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
    return PYTHON if is_needed() else sys.version_info[:2]


def find() -> Path | None:
    """Returns the engine's Python, or None if it has yet to be built."""
    if os.environ.get(VARIABLE):
        return _given(os.environ[VARIABLE])[0]
    return installed() if is_needed() else Path(sys.executable)


def ensure(say: Callable[[str], None], check: Callable[[], None] = lambda: None) -> Path:
    """Returns the engine's Python, and first builds it if need be."""
    return find() or install(say, check)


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


def _cache_folder() -> Path:
    return files.cache_folder() / "engines"


def _engine_folder() -> Path:
    """Returns this release's engine. An engine holds no distrl code, so only its pins tell it from another."""
    return _cache_folder() / hashlib.sha256(_PINS.read_bytes()).hexdigest()[:12]


def installed() -> Path | None:
    """Returns the built engine's Python, unless the build never finished or its base Python has gone."""
    python = _engine_folder() / "bin" / "python"
    return python if (_engine_folder() / "ready").exists() and python.exists() else None


def check_platform() -> None:
    """Refuses a machine that Reverb has no build for."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise ConfigError(
            f"The engine needs Reverb, which has no build for {platform.system()} on {platform.machine()}. Run the "
            "server and the learner in Docker: in a checkout, `python launch/split.py` takes the flags of "
            "`distrl run`. Its policy must be one that acts without TensorFlow."
        )


def install(say: Callable[[str], None], check: Callable[[], None] = lambda: None) -> Path:
    """Builds the engine, or waits for another process to, and returns its Python. `check` raises to give up."""
    check_platform()
    try:
        with _locked(say, check) as lock:
            return installed() or _Build(say, check, lock).run()
    except OSError as error:
        fix = "Set XDG_CACHE_HOME to a folder with room for it."
        raise ConfigError(f"Cannot build the engine in {_cache_folder()}: {error.strerror}. {fix}") from None


def remove(say: Callable[[str], None]) -> None:
    """Removes the engine, and those of other releases of distrl. It refuses one that is in use."""
    if not _cache_folder().is_dir() or not _engines():
        say(f"There is no engine in {_cache_folder()}.")
        return
    with _locked(say, lambda: None):
        for home in _engines():
            descriptor = os.open(home, os.O_RDONLY)
            try:
                if not files.try_lock(descriptor):
                    raise ConfigError(
                        f"A run is using the engine in {home}, or a loaded policy is. Stop it, and try again."
                    )
                (home / "ready").unlink(missing_ok=True)
                shutil.rmtree(home)
            finally:
                os.close(descriptor)
            say(f"Removed {home}.")


def _engines() -> list[Path]:
    return sorted(path for path in _cache_folder().iterdir() if path.is_dir())


@contextlib.contextmanager
def _locked(say: Callable[[str], None], check: Callable[[], None]) -> Iterator[int]:
    """Locks the cache folder, and yields the descriptor. The lock lasts as long as any process has that open."""
    _cache_folder().mkdir(parents=True, exist_ok=True)
    with (_cache_folder() / ".lock").open("a") as lock:
        timer = WaitTimer(first=0.0, every=_PROGRESS_SECONDS)
        while not files.try_lock(lock):
            if timer.is_due():
                say(f"Waiting for another process, which is building the engine in {_cache_folder()}.")
            check()
            time.sleep(_POLL_SECONDS)
        yield lock.fileno()


class _Build:
    """One build of the engine, from nothing. What an interrupted one had downloaded is in uv's cache."""

    def __init__(self, say: Callable[[str], None], check: Callable[[], None], lock: int) -> None:
        self._say = say
        self._check = check
        self._lock = lock
        self._started = time.monotonic()

    def run(self) -> Path:
        """Builds the engine, and returns its Python."""
        uv = _find_uv()
        home = _engine_folder()
        python = home / "bin" / "python"
        self._say(f"Building distrl's engine (Reverb and TensorFlow) in {home}. This happens once: {_SIZE}.")
        shutil.rmtree(home, ignore_errors=True)
        base = sys.executable if sys.version_info[:2] == PYTHON else ".".join(map(str, PYTHON))
        self._step(
            "finding Python 3.11",
            [uv, "venv", "--no-project", "--python", base, home],
            "Put a python3.11 on PATH, or connect to the network so that uv can fetch one.",
        )
        self._step(
            "installing its packages and compiling them",
            [uv, "pip", "install", "--python", python, "--no-deps", "--compile-bytecode", "--requirements", _PINS],
            "Check the network and the disk, and try again. For a mirror of PyPI, set UV_DEFAULT_INDEX.",
        )
        self._step(
            "trying Reverb",
            [python, "-I", "-c", "import reverb"],
            "Reverb needs Python's shared library (libpython3.11 on Debian). Install it, or set UV_MANAGED_PYTHON=1.",
        )
        (home / "ready").touch()
        self._say(f"The engine is ready, after {time.monotonic() - self._started:.0f} s.")
        if len(_engines()) > 1:
            self._say(
                f"{_cache_folder()} also holds engines of other releases. `distrl engine remove` clears them all."
            )
        return python

    def _step(self, doing: str, command: Sequence[str | Path], way_out: str) -> None:
        """Runs one command of the build. If it fails, the error has its last lines and `way_out`."""
        self._say(f"  Engine: {doing}.")
        with tempfile.TemporaryFile() as output:
            # In a folder of our own, uv reads no settings of the user's project. If it outlives us, it keeps the lock.
            streams = {"stdin": subprocess.DEVNULL, "stdout": output.fileno(), "stderr": output.fileno()}
            process = subprocess.Popen(command, cwd=_cache_folder(), pass_fds=[self._lock], **streams)  # type: ignore[call-overload]
            try:
                self._wait(process, doing)
                self._check()
            except (Interrupted, KeyboardInterrupt):
                self._say("The engine is unfinished. The next start builds it again; `distrl engine remove` clears it.")
                raise
            finally:
                process.kill()
                process.wait()
            if process.returncode:
                output.seek(0)
                last_lines = "\n".join(output.read().decode(errors="replace").splitlines()[-8:])
                raise ConfigError(
                    f"The engine could not be built: {doing} failed.\n{last_lines}\n{way_out} "
                    "Or set DISTRL_ENGINE to a Python that has a whole install of distrl."
                )

    def _wait(self, process: subprocess.Popen, doing: str) -> None:
        """Waits for a command, and says from time to time how far it has come."""
        timer = WaitTimer(_PROGRESS_SECONDS, _PROGRESS_SECONDS)
        while process.poll() is None:
            self._check()
            if timer.is_due():
                size = _gigabytes(_engine_folder())
                so_far = f"{size:.1f} GB in place" if size > 0.05 else "downloading"
                self._say(f"  Engine: still {doing}, {so_far}, after {time.monotonic() - self._started:.0f} s.")
            time.sleep(_POLL_SECONDS)


def _gigabytes(folder: Path) -> float:
    """Returns the size of a folder in which uv is adding and removing files."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total / 1e9


def _find_uv() -> str:
    try:
        return str(importlib.import_module("uv").find_uv_bin())
    except (ImportError, FileNotFoundError):
        raise ConfigError("The engine is built with uv, which is not installed. Run: pip install uv") from None
