"""Runs a Reverb server in this process, behind a gateway."""

import collections
import contextlib
import ctypes
import importlib.util
import logging
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from distrl.gateway.server import Gateway
from distrl.gateway.unix_socket import moving_to
from distrl.replay.registration import TableSpec
from distrl.replay.reverb.checkpoints import RestorePoint, fit_checkpoint
from distrl.system.process import native_output_filtered, native_output_hidden

_MOST_ITEMS = 2**31 - 1  # Reverb takes no more, and no memory would hold them.
_NOTICES = rb"\[reverb/"
_NATIVE_MODULE = "reverb.libpybind"

log = logging.getLogger(__name__)


@contextlib.contextmanager
def serve(
    specs: Sequence[TableSpec], gateway: Gateway, scratch: Path, snapshot: RestorePoint | None = None
) -> Iterator[None]:
    """Serves the tables, with the experience in `snapshot`. It writes checkpoints to `scratch`, which it owns."""
    native = _load_native_module()
    made = [_make_table(native, spec) for spec in specs]
    start = scratch / "start"
    shutil.rmtree(scratch, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        if snapshot:
            groups = collections.defaultdict(list)
            for spec, table in zip(specs, made, strict=True):
                if spec.restored_from:
                    groups[spec.restored_from].append(table)
            count = fit_checkpoint(snapshot, start, list(groups.values()))
            log.info(f"restoring {count:,} items from {snapshot.parts[-1]}.")
        with without_notices(scratch), moving_to(gateway.path) as port:
            checkpointer = native.create_default_checkpointer(
                str(scratch / "new"), "", str(start) if snapshot else None
            )
            server = native.Server(made, port, checkpointer)
        shutil.rmtree(start, ignore_errors=True)
        try:
            gateway.is_ready = True
            yield
        finally:
            with native_output_hidden():
                server.Stop()


def without_notices(scratch: Path) -> contextlib.AbstractContextManager[None]:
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
