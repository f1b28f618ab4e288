"""The Reverb server and its tables."""

import contextlib
import ctypes
import importlib.util
import logging
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from distrl.core.algorithm import Pool, ReplaySpec
from distrl.gateway.server import Gateway
from distrl.gateway.unix_socket import moving_to
from distrl.replay import tables
from distrl.replay.reverb.checkpoints import Start, fit_checkpoint
from distrl.system.process import native_output_hidden, native_output_sifted

_MAILBOX_SIZE = 100_000
_MOST_ITEMS = 2**31 - 1  # Reverb takes no more, and no memory would hold them.
_NOTICES = rb"\[reverb/"

log = logging.getLogger(__name__)


def _min_size(items: int) -> dict[str, Any]:
    """Limits that hold back nothing but samples from a table with fewer items."""
    most = sys.float_info.max
    return {"samples_per_insert": 1.0, "min_size_to_sample": items, "min_diff": -most, "max_diff": most}


def limiter_arguments(spec: ReplaySpec) -> dict[str, Any]:
    """Reverb keeps `inserts * samples_per_insert - samples` between `min_diff` and `max_diff`."""
    if spec.is_queue and spec.limiter.drops:
        return _min_size(1)
    if spec.is_queue:
        return {"samples_per_insert": 1.0, "min_size_to_sample": 1, "min_diff": 0.0, "max_diff": float(spec.capacity)}
    ratio = spec.limiter.samples_per_insert * spec.pools[0].batch / spec.batch
    # The warm-up earns no samples. With room for one insert and one sample, one of the two can always go ahead.
    least, room = ratio * spec.limiter.min_size, max(ratio * spec.limiter.slack, ratio + 2)
    return {
        "samples_per_insert": ratio,
        "min_size_to_sample": spec.limiter.min_size,
        "min_diff": least,
        "max_diff": least + room,
    }


def _make_tables(
    specs: Mapping[str, ReplaySpec],
    signatures: Mapping[str, bytes],
    frozen: Sequence[str],
    members: Sequence[str],
    companions: Collection[str],
) -> list[Any]:
    core = reverb_core()

    def table(name: str, sampler: Any, size: int, limits: dict[str, Any], times_sampled: int) -> Any:
        limiter, size = core.RateLimiter(**limits), min(size, _MOST_ITEMS)
        return core.Table(name, sampler, core.FifoSelector(), size, times_sampled, limiter, [], signatures.get(name))

    def sampler(pool: Pool, spec: ReplaySpec) -> Any:
        if pool.kind == "prioritized":
            return core.PrioritizedSelector(spec.mixture.priority_exponent)
        return core.FifoSelector() if pool.is_served_once else core.UniformSelector()

    newest, mailboxes, made = [tables.CONFIG, tables.SPACES, tables.STATUS, tables.ENDED], [tables.HEARTBEATS], []
    for policy in (*specs, *frozen):
        newest += [tables.variables(policy), tables.candidates(policy)]
        newest += [tables.standings(policy), tables.states(policy)] if policy in members else []
        newest += signatures.keys() & {tables.variable_container(policy)}
        mailboxes += [tables.reports(policy)]
    for policy, spec in specs.items():
        for name, pool in zip(tables.pools(policy, spec), spec.pools, strict=True):
            limits = _min_size(1 if pool.is_served_once else min(spec.limiter.min_size, pool.capacity))
            limits = limiter_arguments(spec) if pool == spec.pools[0] else limits
            made.append(table(name, sampler(pool, spec), pool.capacity, limits, int(pool.is_served_once)))
        orders = {tables.unsaved(policy): core.LifoSelector, tables.oldest(policy): core.FifoSelector}
        for name, order in orders.items():
            if name in companions:
                made.append(table(name, order(), spec.pools[0].capacity, _min_size(1), 1))
        if spec.held_out:
            made.append(table(tables.held_out(policy), core.UniformSelector(), spec.held_out, _min_size(1), 0))
    made += [table(name, core.FifoSelector(), 1, _min_size(1), 0) for name in newest]
    return made + [table(name, core.FifoSelector(), _MAILBOX_SIZE, _min_size(1), 1) for name in mailboxes]


def without_notices(scratch: Path) -> contextlib.AbstractContextManager[None]:
    """Reverb announces each checkpoint that it loads or saves. It prints its errors in the same way."""
    scratch.parent.mkdir(parents=True, exist_ok=True)
    return native_output_sifted(scratch.with_name(".output"), _NOTICES)


@contextlib.contextmanager
def serve(
    specs: Mapping[str, ReplaySpec],
    signatures: Mapping[str, bytes],
    gateway: Gateway,
    scratch: Path,
    snapshot: Start | None = None,
    frozen: Sequence[str] = (),
    members: Sequence[str] = (),
    companions: Collection[str] = (),
) -> Iterator[None]:
    """Runs Reverb behind `gateway`, with the experience in `snapshot`. It checkpoints into `scratch`, which it owns.

    `specs` has the policies that train, and `members` those of them that clone each other. `signatures` is by table.
    `companions` are those of the `unsaved` and `oldest` tables that are wanted.
    """
    with contextlib.ExitStack() as stack:
        made = _make_tables(specs, signatures, frozen, members, companions)
        shutil.rmtree(scratch, ignore_errors=True)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        if snapshot:
            by_name = {table.name(): table for table in made}
            lasting = [
                [by_name[table] for table in (*tables.pools(name, spec), tables.oldest(name)) if table in by_name]
                for name, spec in specs.items()
                if not spec.is_queue
            ]
            count = fit_checkpoint(snapshot, scratch / "start", lasting)
            log.info(f"restoring {count:,} items from {snapshot.parts[-1]}.")
        start = str(scratch / "start") if snapshot else None
        with without_notices(scratch), moving_to(gateway.path) as port:
            checkpointer = reverb_core().create_default_checkpointer(str(scratch / "new"), "", start)
            server = reverb_core().Server(made, port, checkpointer)
        shutil.rmtree(scratch / "start", ignore_errors=True)
        try:
            gateway.is_ready = True
            yield
        finally:
            with native_output_hidden():
                server.Stop()


_NAME = "reverb.libpybind"


def _file(package: str, name: str) -> str:
    spec: Any = importlib.util.find_spec(package)
    return str(Path(spec.origin).with_name(name))


def reverb_core() -> Any:
    """It is registered under its usual name, so that a later `import reverb` does not load it a second time."""
    if _NAME not in sys.modules:
        ctypes.CDLL(_file("tensorflow", "libtensorflow_framework.so.2"))
        spec = importlib.util.spec_from_file_location(_NAME, _file("reverb", "libpybind.so"))
        assert spec
        sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    return sys.modules[_NAME]
