"""Runs a Reverb server in this process, behind a gateway."""

import contextlib
import ctypes
import importlib.util
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from distrl.gateway.server import Gateway
from distrl.gateway.unix_socket import moving_to
from distrl.replay.registration import TableSpec
from distrl.replay.reverb.checkpoints import RestorePoint, fit_checkpoint
from distrl.replay.reverb.client import Connection
from distrl.system.process import native_output_filtered, native_output_hidden

_MOST_ITEMS = 2**31 - 1  # Reverb takes no more, and no memory would hold them.
_NOTICES = rb"\[reverb/"
_NATIVE_MODULE = "reverb.libpybind"


@contextlib.contextmanager
def serve(
    gateway: Gateway, specs: Sequence[TableSpec], scratch: Path, snapshot: RestorePoint | None = None
) -> Iterator[Connection]:
    """Serves the tables, with the experience in `snapshot`, and yields a connection to them.

    It writes checkpoints to `scratch`.
    """
    native = _load_native_module()
    made = [_make_table(native, spec) for spec in specs]
    start = scratch / "start"
    if snapshot:
        fit_checkpoint(snapshot, start, specs, made)
    with _without_notices(scratch), moving_to(gateway.path) as port:
        checkpointer = native.create_default_checkpointer(str(scratch / "new"), "", str(start) if snapshot else None)
        server = native.Server(made, port, checkpointer)
    shutil.rmtree(start, ignore_errors=True)
    try:
        gateway.is_ready = True
        with contextlib.closing(_OwnConnection(gateway.port, scratch)) as connection:
            yield connection
    finally:
        with native_output_hidden():
            server.Stop()


class _OwnConnection(Connection):
    """A connection to the server in this process, whose snapshots print nothing."""

    def __init__(self, port: int, scratch: Path) -> None:
        super().__init__(f"127.0.0.1:{port}")
        self._scratch = scratch

    def snapshot(self) -> Path:
        with _without_notices(self._scratch):
            return super().snapshot()


def _without_notices(scratch: Path) -> contextlib.AbstractContextManager[None]:
    """Hides what Reverb prints about each checkpoint that it loads or saves, and lets its errors through."""
    scratch.parent.mkdir(parents=True, exist_ok=True)
    return native_output_filtered(scratch.with_name(".output"), _NOTICES)


def _make_table(native: Any, spec: TableSpec) -> Any:
    samplers = {
        "fifo": native.FifoSelector,
        "lifo": native.LifoSelector,
        "uniform": native.UniformSelector,
        "prioritized": lambda: native.PrioritizedSelector(spec.priority_exponent),
    }
    sampler = samplers[spec.sampler]()
    remover = native.FifoSelector()
    capacity = min(spec.capacity, _MOST_ITEMS)
    limiter = native.RateLimiter(**spec.limits._asdict())
    return native.Table(spec.name, sampler, remover, capacity, int(spec.serves_once), limiter, [], spec.signature)


def _load_native_module() -> Any:
    """Returns Reverb's C++ module, without the Python package around it.

    That package imports TensorFlow, which would cost a server most of its start and 400 MB. The module needs only one
    of TensorFlow's shared libraries, and both versions are pinned. It is registered under its usual name, so that a
    later `import reverb` does not load it a second time.
    """
    if _NATIVE_MODULE not in sys.modules:
        ctypes.CDLL(_file_in_package("tensorflow", "libtensorflow_framework.so.2"))
        spec = importlib.util.spec_from_file_location(_NATIVE_MODULE, _file_in_package("reverb", "libpybind.so"))
        assert spec
        sys.modules[_NATIVE_MODULE] = importlib.util.module_from_spec(spec)
    return sys.modules[_NATIVE_MODULE]


def _file_in_package(package: str, name: str) -> str:
    spec: Any = importlib.util.find_spec(package)
    return str(Path(spec.origin).with_name(name))
