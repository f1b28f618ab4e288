"""The Reverb server and its tables."""

import contextlib
import logging
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from distrl.core.algorithm import Pool, ReplaySpec
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.process import native_output_hidden
from distrl.replay import tables
from distrl.replay.ports import port_reserved, shut_out_other_hosts
from distrl.replay.restore import fit_checkpoint

_MAILBOX_SIZE = 100_000

log = logging.getLogger(__name__)


def limiter_arguments(spec: ReplaySpec) -> dict[str, Any]:
    """Reverb keeps `inserts * samples_per_insert - samples` between `min_diff` and `max_diff`."""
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
    specs: Mapping[str, ReplaySpec], signatures: Mapping[str, Nest], frozen: Sequence[str], members: Sequence[str]
) -> list[Any]:
    tf.nest  # noqa: B018 - Reverb would import it the slow way.
    import reverb

    def fifo(name: str, size: int, times_sampled: int) -> Any:
        limiter = reverb.rate_limiters.RateLimiter(1.0, 1, -sys.float_info.max, sys.float_info.max)
        selectors = (reverb.selectors.Fifo(), reverb.selectors.Fifo())
        return reverb.Table(name, *selectors, size, limiter, times_sampled, signature=signatures.get(name))

    def sampler(pool: Pool, spec: ReplaySpec) -> Any:
        if pool.kind == "prioritized":
            return reverb.selectors.Prioritized(spec.priority_exponent)
        return reverb.selectors.Fifo() if spec.is_queue else reverb.selectors.Uniform()

    newest, mailboxes, made = [tables.CONFIG, tables.SPACES, tables.STATUS, tables.ENDED], [tables.HEARTBEATS], []
    for policy in (*specs, *frozen):
        newest += [tables.variables(policy), tables.candidates(policy)]
        newest += [tables.standings(policy), tables.states(policy)] if policy in members else []
        newest += signatures.keys() & {tables.variable_container(policy)}
        mailboxes += [tables.reports(policy)]
    for policy, spec in specs.items():
        for name, pool in zip(tables.pools(policy, spec), spec.pools, strict=True):
            limiter = reverb.rate_limiters.MinSize(min(spec.min_size, pool.capacity))
            if pool == spec.pools[0]:
                limiter = reverb.rate_limiters.RateLimiter(**limiter_arguments(spec))
            table = reverb.Table(
                name,
                sampler=sampler(pool, spec),
                remover=reverb.selectors.Fifo(),
                max_size=pool.capacity,
                rate_limiter=limiter,
                max_times_sampled=int(spec.is_queue),
                signature=signatures.get(name),
            )
            made.append(table)
        if spec.held_out:
            selectors = (reverb.selectors.Uniform(), reverb.selectors.Fifo())
            name, limiter = tables.held_out(policy), reverb.rate_limiters.MinSize(1)
            made.append(reverb.Table(name, *selectors, spec.held_out, limiter, signature=signatures.get(name)))
    return made + [fifo(name, 1, 0) for name in newest] + [fifo(name, _MAILBOX_SIZE, 1) for name in mailboxes]


@contextlib.contextmanager
def serve(
    specs: Mapping[str, ReplaySpec],
    signatures: Mapping[str, Nest],
    port: int,
    loopback: bool,
    scratch: Path,
    snapshot: Path | None = None,
    frozen: Sequence[str] = (),
    members: Sequence[str] = (),
) -> Iterator[None]:
    """Runs the server, with the experience in `snapshot`. It owns the folder `scratch`, and checkpoints into it.

    `specs` has the policies that train, and `members` those of them that clone each other. `signatures` is by table.
    """
    with port_reserved(port), contextlib.ExitStack() as stack:
        made = _make_tables(specs, signatures, frozen, members)
        import reverb

        shutil.rmtree(scratch, ignore_errors=True)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        if snapshot:
            by_name = {table.name: table for table in made}
            lasting = [
                [by_name[n] for n in tables.pools(name, spec)] for name, spec in specs.items() if not spec.is_queue
            ]
            log.info(f"restoring {fit_checkpoint(snapshot, scratch / 'start', lasting):,} items from {snapshot}.")
        start = str(scratch / "start") if snapshot else None
        with native_output_hidden():
            checkpointer = reverb.checkpointers.DefaultCheckpointer(
                str(scratch / "new"), fallback_checkpoint_path=start
            )
            server = reverb.Server(made, port, checkpointer)
        try:
            if loopback:
                shut_out_other_hosts(port)
            yield
        finally:
            with native_output_hidden():
                server.stop()
