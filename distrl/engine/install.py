"""Builds the engine in the user's cache, and removes it. An engine holds no distrl code, so only its pins date it."""

import contextlib
import fcntl
import hashlib
import importlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from distrl.core.errors import ConfigError, Interrupted
from distrl.system import files

PYTHON = (3, 11)
_PINS = Path(__file__).with_name("pins.txt")
_SIZE = "a download of about 0.7 GB, and 2.1 GB on disk"
_POLL_SECONDS, _PROGRESS_SECONDS = 0.1, 15.0


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "distrl" / "engines"


def _engine_folder() -> Path:
    return _cache_folder() / hashlib.sha256(_PINS.read_bytes()).hexdigest()[:12]


def installed() -> Path | None:
    """The engine's Python, unless its install never finished or the Python that it was made from has gone."""
    python = _engine_folder() / "bin" / "python"
    return python if (_engine_folder() / "ready").exists() and python.exists() else None


def check_platform() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise ConfigError(
            f"The engine needs Reverb, which has no build for {platform.system()} on {platform.machine()}. Run the "
            "server and the learner in Docker: in a checkout, `python launch/split.py` takes the flags of "
            "`distrl run`. Its policy must be one that acts without TensorFlow."
        )


def install(say: Callable[[str], None], check: Callable[[], None] = lambda: None) -> Path:
    """Returns the engine's Python, once there is one. `check` is called all the while, and raises to give up."""
    check_platform()
    try:
        with _locked(say, check) as lock:
            return installed() or _Build(say, check, lock).run()
    except OSError as error:
        raise ConfigError(
            f"Cannot build the engine in {_cache_folder()}: {error.strerror}. Set XDG_CACHE_HOME to a folder with room for it."
        ) from None


def remove(say: Callable[[str], None]) -> None:
    """Those of other releases of distrl go too."""
    if not _cache_folder().is_dir() or not _engines():
        say(f"There is no engine in {_cache_folder()}.")
        return
    with _locked(say, lambda: None):
        for home in _engines():
            descriptor = os.open(home, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (home / "ready").unlink(missing_ok=True)
                shutil.rmtree(home)
            except BlockingIOError:
                raise ConfigError(
                    f"A run is using the engine in {home}, or a loaded policy is. Stop it, and try again."
                ) from None
            finally:
                os.close(descriptor)
            say(f"Removed {home}.")


def _engines() -> list[Path]:
    return sorted(path for path in _cache_folder().iterdir() if path.is_dir())


@contextlib.contextmanager
def _locked(say: Callable[[str], None], check: Callable[[], None]) -> Iterator[int]:
    """Yields the descriptor of a lock, which lasts as long as any process has it open."""
    _cache_folder().mkdir(parents=True, exist_ok=True)
    with (_cache_folder() / ".lock").open("a") as lock:
        word_due = 0.0
        while not files.try_lock(lock):
            if time.monotonic() > word_due:
                say(f"Waiting for another process, which is building the engine in {_cache_folder()}.")
                word_due = time.monotonic() + _PROGRESS_SECONDS
            check()
            time.sleep(_POLL_SECONDS)
        yield lock.fileno()


class _Build:
    """Starts from nothing each time. What an interrupted one had downloaded is in uv's cache."""

    def __init__(self, say: Callable[[str], None], check: Callable[[], None], lock: int) -> None:
        self._say, self._check, self._lock = say, check, lock
        self._started = time.monotonic()

    def run(self) -> Path:
        home, python, uv = _engine_folder(), _engine_folder() / "bin" / "python", _find_uv()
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
        word_due = time.monotonic() + _PROGRESS_SECONDS
        while process.poll() is None:
            self._check()
            if time.monotonic() > word_due:
                word_due += _PROGRESS_SECONDS
                size = _gigabytes(_engine_folder())
                so_far = f"{size:.1f} GB in place" if size > 0.05 else "downloading"
                self._say(f"  Engine: still {doing}, {so_far}, after {time.monotonic() - self._started:.0f} s.")
            time.sleep(_POLL_SECONDS)


def _gigabytes(folder: Path) -> float:
    """Files come and go while uv is at work."""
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
