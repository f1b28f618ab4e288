"""The replay server, from its start to its exit."""

import contextlib
import dataclasses
import json
import logging
import time
from pathlib import Path

from distrl.config.run_spec import RunSpec
from distrl.config.setup import Setup, run_spec_without_env
from distrl.core import files
from distrl.core.lazy import tf
from distrl.core.nests import Nest
from distrl.core.stop import Stop
from distrl.monitoring import explain, prometheus
from distrl.monitoring.resources import Meter
from distrl.monitoring.status import Status, StatusTracker
from distrl.replay import lobby, messages, server, tables
from distrl.replay.client.connection import Connection, Unreachable
from distrl.replay.client.writer import Writer
from distrl.replay.messages import Heartbeat
from distrl.replay.ports import claim_port
from distrl.replay.readers import Mailbox
from distrl.replay.variables import stock_signature
from distrl.roles.replay.prefill import Prefill
from distrl.roles.replay.snapshotter import Snapshotter, snapshots_of
from distrl.roles.replay.spaces import Reception

_STATUS_SECONDS = 0.5
_GONE_SECONDS = 15.0  # Once training is over, nobody waits longer for a silent role.
_EXPLAIN_SECONDS = 10.0
_LONGEST_TICK = 3.0

log = logging.getLogger(__name__)


def serve(setup: Setup, port: int, loopback: bool, root: Path, stop: Stop) -> None:
    claim_port(port)
    if not loopback:
        log.warning(
            "listening on every interface. Reverb has no authentication: whoever reaches this port can read and "
            "change the run's data and weights. Keep it on a private network."
        )
    reception = Reception(setup.config)
    with contextlib.ExitStack() as stack:
        stack.enter_context(files.exclusive(root / "replay", "distrl-replay"))
        with lobby.serving(port, loopback, reception.receive):
            tf.nest  # noqa: B018 - the import takes seconds, in which the spaces can arrive.
            run_spec = run_spec_without_env(setup, reception.wait(root, stop))
            scratch, snapshots = root / "replay" / ".scratch", snapshots_of(run_spec, root)
            start = snapshots.latest() if snapshots else None
            prefills = {} if start else _prefills(run_spec, stop)
        held_out = run_spec.experiment.held_out_steps
        replay_specs = {name: spec.replay.holding_out(held_out) for name, spec in run_spec.trained.items()}
        replay_specs |= {name: prefill.with_room(replay_specs[name]) for name, prefill in prefills.items()}
        signatures, frozen, members = _signatures(run_spec), run_spec.frozen, run_spec.members
        stack.enter_context(server.serve(replay_specs, signatures, port, loopback, scratch, start, frozen, members))
        log.info(f"serving on port {port}.")
        connection = stack.enter_context(contextlib.closing(Connection(f"127.0.0.1:{port}")))
        for prefill in prefills.values():
            prefill.write(connection)
        if snapshots:
            stack.enter_context(Snapshotter(run_spec, snapshots, connection, scratch, root).running())
        tracker = StatusTracker(
            {name: spec.replay for name, spec in run_spec.trained.items()},
            run_spec.experiment.max_env_steps,
        )
        meter = stack.enter_context(Meter(run_spec.runtime.resource_seconds).running())
        stack.enter_context(
            prometheus.serving(run_spec.runtime, "replay", "replay", lambda: prometheus.of_server(tracker.latest))
        )
        _publish_status(run_spec, tracker, meter, connection, stop)


def _publish_status(
    run_spec: RunSpec, tracker: StatusTracker, meter: Meter, connection: Connection, stop: Stop
) -> None:
    config, running_at, has_ended = run_spec.fingerprint(), 0.0, False
    heartbeats = Mailbox(connection, tables.HEARTBEATS, messages.decode)
    writers = {
        table: Writer(connection, table) for table in (tables.CONFIG, tables.SPACES, tables.STATUS, tables.ENDED)
    }
    spaces, spaces_due = run_spec.env.encode(), 0.0
    now, status_due, word_due = 0.0, 0.0, _EXPLAIN_SECONDS / 2
    before = time.monotonic()
    while True:
        stop.check()
        received = [beat for beat in heartbeats.take(_STATUS_SECONDS / 2) if isinstance(beat, Heartbeat)]
        # This clock stands still while the process is frozen, or every role would look silent afterwards.
        now, before = now + min(time.monotonic() - before, _LONGEST_TICK), time.monotonic()
        if not any([tracker.hear(beat, now) for beat in received]) and now < status_due:  # noqa: C419 - hear them all.
            continue
        try:
            status = tracker.status(connection.info(), now, meter.latest)
        except Unreachable:
            continue
        if now >= spaces_due:  # Less often than the rest, since bounds can make it large.
            writers[tables.SPACES].write_bytes(spaces)
            spaces_due = now + _EXPLAIN_SECONDS
        # All are written each time, in case something else has written over one.
        # A learner that starts again takes back the end.
        has_ended |= tracker.outcome is not None
        ended = {tables.ENDED: {"outcome": tracker.outcome or "running"}} if has_ended else {}
        for table, document in {tables.CONFIG: config, tables.STATUS: status, **ended}.items():
            writers[table].write_bytes(json.dumps(document).encode())
        status_due = now + _STATUS_SECONDS
        running_at = running_at if tracker.outcome else now
        if tracker.outcome and not _still_here(status) and now >= running_at + run_spec.runtime.linger_seconds:
            log.info(f"training has {tracker.outcome}, and every role has left.")
            return
        if not (problems := explain.problems(status)):
            word_due = max(word_due, now + 1.5)  # A restart that is quick needs no word.
        elif now >= word_due:
            log.warning(f"{'; '.join(problems[:5])}.")
            word_due = now + _EXPLAIN_SECONDS


def _still_here(status: Status) -> bool:
    return any(role["state"] != "left" and role["heartbeat_age"] < _GONE_SECONDS for role in status["roles"])


def _prefills(run_spec: RunSpec, stop: Stop) -> dict[str, Prefill]:
    if not (path := run_spec.experiment.prefill):
        return {}
    return {
        name: Prefill(Path(path).expanduser(), spec, stop)
        for name, spec in run_spec.trained.items()
        if not spec.replay.is_queue
    }


def _signatures(run_spec: RunSpec) -> dict[str, Nest]:
    """By table."""
    signatures: dict[str, Nest] = {}
    for name, spec in run_spec.trained.items():
        signatures |= dict.fromkeys(tables.pools(name, spec.replay), spec.signature.tensor_specs())
        alone = dataclasses.replace(spec.signature, other_tables=(), reports=None)
        signatures[tables.held_out(name)] = alone.tensor_specs()
    for name, spec in run_spec.policies.items():
        if spec.by_field:
            signatures[tables.variable_container(name)] = stock_signature(spec.blank_acting_weights)
    return signatures
