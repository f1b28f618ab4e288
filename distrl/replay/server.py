"""The Reverb server and its tables."""

import contextlib
import logging
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from distrl.core.algorithm import Pool, ReplaySpec
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.process import native_output_hidden, native_output_sifted
from distrl.replay import tables
from distrl.replay.ports import port_reserved, shut_out_other_hosts
from distrl.replay.restore import Start, fit_checkpoint

_MAILBOX_SIZE = 100_000
_MOST_ITEMS = 2**31 - 1  # Reverb takes no more, and no memory would hold them.
_NOTICES = rb"\[reverb/"

log = logging.getLogger(__name__)


def limiter_arguments(spec: ReplaySpec) -> dict[str, Any]:
    """Reverb keeps `inserts * samples_per_insert - samples` between `min_diff` and `max_diff`."""
    if spec.is_queue and spec.drops:
        most = sys.float_info.max
        return {"samples_per_insert": 1.0, "min_size_to_sample": 1, "min_diff": -most, "max_diff": most}
    if spec.is_queue:
        return {"samples_per_insert": 1.0, "min_size_to_sample": 1, "min_diff": 0.0, "max_diff": float(spec.capacity)}
    ratio = spec.samples_per_insert * spec.pools[0].batch / spec.batch
    # The warm-up earns no samples. With room for one insert and one sample, one of the two can always go ahead.
    least, room = ratio * spec.min_size, max(ratio * spec.slack, ratio + 2)
    return {
        "samples_per_insert": ratio,
        "min_size_to_sample": spec.min_size,
        "min_diff": least,
        "max_diff": least + room,
    }


def _make_tables(
    specs: Mapping[str, ReplaySpec],
    signatures: Mapping[str, Nest],
    frozen: Sequence[str],
    members: Sequence[str],
    companions: Collection[str],
) -> list[Any]:
    tf.nest  # noqa: B018 - Reverb would import it the slow way.
    import reverb

    def fifo(name: str, size: int, times_sampled: int) -> Any:
        limiter = reverb.rate_limiters.RateLimiter(1.0, 1, -sys.float_info.max, sys.float_info.max)
        selectors = (reverb.selectors.Fifo(), reverb.selectors.Fifo())
        return reverb.Table(name, *selectors, size, limiter, times_sampled, signature=signatures.get(name))

    def companion(name: str, sampler: Any, spec: ReplaySpec) -> Any:
        limiter = reverb.rate_limiters.MinSize(1)
        capacity = min(spec.pools[0].capacity, _MOST_ITEMS)
        return reverb.Table(name, sampler, reverb.selectors.Fifo(), capacity, limiter, max_times_sampled=1)

    def sampler(pool: Pool, spec: ReplaySpec) -> Any:
        if pool.kind == "prioritized":
            return reverb.selectors.Prioritized(spec.priority_exponent)
        return reverb.selectors.Fifo() if pool.is_served_once else reverb.selectors.Uniform()

    newest, mailboxes, made = [tables.CONFIG, tables.SPACES, tables.STATUS, tables.ENDED], [tables.HEARTBEATS], []
    for policy in (*specs, *frozen):
        newest += [tables.variables(policy), tables.candidates(policy)]
        newest += [tables.standings(policy), tables.states(policy)] if policy in members else []
        newest += signatures.keys() & {tables.variable_container(policy)}
        mailboxes += [tables.reports(policy)]
    for policy, spec in specs.items():
        for name, pool in zip(tables.pools(policy, spec), spec.pools, strict=True):
            limiter = reverb.rate_limiters.MinSize(1 if pool.is_served_once else min(spec.min_size, pool.capacity))
            if pool == spec.pools[0]:
                limiter = reverb.rate_limiters.RateLimiter(**limiter_arguments(spec))
            table = reverb.Table(
                name,
                sampler=sampler(pool, spec),
                remover=reverb.selectors.Fifo(),
                max_size=min(pool.capacity, _MOST_ITEMS),
                rate_limiter=limiter,
                max_times_sampled=int(pool.is_served_once),
                signature=signatures.get(name),
            )
            made.append(table)
        orders = {tables.unsaved(policy): reverb.selectors.Lifo, tables.oldest(policy): reverb.selectors.Fifo}
        made += [companion(name, order(), spec) for name, order in orders.items() if name in companions]
        if spec.held_out:
            selectors = (reverb.selectors.Uniform(), reverb.selectors.Fifo())
            name, limiter = tables.held_out(policy), reverb.rate_limiters.MinSize(1)
            made.append(
                reverb.Table(name, *selectors, min(spec.held_out, _MOST_ITEMS), limiter, signature=signatures.get(name))
            )
    return made + [fifo(name, 1, 0) for name in newest] + [fifo(name, _MAILBOX_SIZE, 1) for name in mailboxes]


def without_notices(scratch: Path) -> contextlib.AbstractContextManager[None]:
    """Reverb announces each checkpoint that it loads or saves. It prints its errors in the same way."""
    scratch.parent.mkdir(parents=True, exist_ok=True)
    return native_output_sifted(scratch.with_name(".output"), _NOTICES)


@contextlib.contextmanager
def serve(
    specs: Mapping[str, ReplaySpec],
    signatures: Mapping[str, Nest],
    port: int,
    loopback: bool,
    scratch: Path,
    snapshot: Start | None = None,
    frozen: Sequence[str] = (),
    members: Sequence[str] = (),
    companions: Collection[str] = (),
) -> Iterator[None]:
    """Runs the server, with the experience in `snapshot`. It owns the folder `scratch`, and checkpoints into it.

    `specs` has the policies that train, and `members` those of them that clone each other. `signatures` is by table.
    `companions` are those of the `unsaved` and `oldest` tables that are wanted.
    """
    with port_reserved(port), contextlib.ExitStack() as stack:
        made = _make_tables(specs, signatures, frozen, members, companions)
        import reverb

        shutil.rmtree(scratch, ignore_errors=True)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        if snapshot:
            by_name = {table.name: table for table in made}
            lasting = [
                [by_name[table] for table in (*tables.pools(name, spec), tables.oldest(name)) if table in by_name]
                for name, spec in specs.items()
                if not spec.is_queue
            ]
            count = fit_checkpoint(snapshot, scratch / "start", lasting)
            log.info(f"restoring {count:,} items from {snapshot.parts[-1]}.")
        start = str(scratch / "start") if snapshot else None
        with without_notices(scratch):
            checkpointer = reverb.checkpointers.DefaultCheckpointer(
                str(scratch / "new"), fallback_checkpoint_path=start
            )
            server = reverb.Server(made, port, checkpointer)
        shutil.rmtree(scratch / "start", ignore_errors=True)
        try:
            if loopback:
                shut_out_other_hosts(port)
            yield
        finally:
            with native_output_hidden():
                server.stop()
