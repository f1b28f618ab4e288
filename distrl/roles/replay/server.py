"""The replay server, from its start to its exit."""

import contextlib
import dataclasses
import json
import logging
import threading
import time
from pathlib import Path
from typing import Any

from distrl.config import limits
from distrl.config.build import RunSettings, run_spec_without_env
from distrl.config.env_description import EnvDescription, env_settings
from distrl.config.gin.resolve import GinConfig
from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.gateway import ports
from distrl.gateway.server import Gateway
from distrl.monitoring import explain, prometheus
from distrl.monitoring.resources import Meter
from distrl.monitoring.status import HeartbeatRate, Status, StatusTracker
from distrl.replay import messages, tables
from distrl.replay.items import RunSignature
from distrl.replay.messages import Heartbeat
from distrl.replay.readers import Mailbox
from distrl.replay.reverb import server
from distrl.replay.reverb.client import Connection, record_port
from distrl.replay.tables import Unreachable
from distrl.replay.variables import stock_signature
from distrl.roles.replay.experience import (
    MemoryGuard,
    Prefill,
    Snapshotter,
    saved_in_pieces,
    snapshots_of,
    starting_point,
)
from distrl.saving.snapshots import Snapshots
from distrl.system import files
from distrl.system.notices import Topic
from distrl.system.stop import Stop

_STATUS_SECONDS = 0.5
_EXPLAIN_SECONDS = 10.0
_LONGEST_TICK = 3.0

log = logging.getLogger(__name__)


def serve(setup: RunSettings, port: int, everywhere: bool, root: Path, stop: Stop) -> None:
    reception = Reception(setup.config, setup.experiment.has_envs)
    with contextlib.ExitStack() as stack:
        stack.enter_context(files.exclusive(root / "replay", "distrl-replay"))
        run = record_port(root, port)  # Before the port, which another run may have.
        gateway = Gateway(ports.take(port, everywhere, "--port"), run, reception.about, reception.receive)
        stack.callback(gateway.close)
        run_spec = run_spec_without_env(setup, reception.wait(root, stop))
        limits.check_server(run_spec)
        scratch, snapshots = root / "replay" / ".scratch", snapshots_of(run_spec, root)
        start = starting_point(run_spec, snapshots, root) if snapshots else None
        prefills = {} if start else _prefills(run_spec, stop)
        held_out, guard = run_spec.experiment.held_out_steps, MemoryGuard(run_spec)
        replay_specs = {name: spec.replay.holding_out(held_out) for name, spec in run_spec.trained.items()}
        replay_specs |= {name: prefill.with_room(replay_specs[name]) for name, prefill in prefills.items()}
        # In this order, since a restore and a writer both number the tables that share an item.
        companions = [*map(tables.oldest, guard.policies), *map(tables.unsaved, saved_in_pieces(run_spec))]
        written = {name: _with_companions(spec, companions) for name, spec in run_spec.trained.items()}
        tables_of_run = (run_spec.frozen, run_spec.members, companions)
        stack.enter_context(
            server.serve(replay_specs, _signatures(run_spec, written), gateway, scratch, start, *tables_of_run)
        )
        log.info(f"serving on port {port}.")
        connection = stack.enter_context(contextlib.closing(Connection(f"127.0.0.1:{port}")))
        stack.enter_context(guard.running(connection, written))
        for prefill in prefills.values():
            prefill.write(connection)
        tracker = StatusTracker(
            {name: spec.replay for name, spec in run_spec.trained.items()},
            run_spec.experiment.max_env_steps,
        )
        if snapshots:
            snapshotter = Snapshotter(run_spec, snapshots, connection, scratch, root)
            stack.enter_context(snapshotter.running(has_time=lambda: tracker.outcome == "finished"))
            stack.callback(_mark_if_diverged, snapshots, tracker)
        meter = stack.enter_context(Meter(run_spec.runtime.resource_seconds).running())
        stack.enter_context(
            prometheus.serving(run_spec.runtime, "replay", "replay", lambda: prometheus.of_server(tracker.latest))
        )
        _publish_status(run_spec, tracker, meter, connection, Ending(run_spec, root / "replay"), stop)


def _mark_if_diverged(snapshots: Snapshots, tracker: StatusTracker) -> None:
    if tracker.outcome == "diverged":
        with contextlib.suppress(OSError):
            snapshots.mark_diverged()


def _publish_status(
    run_spec: RunSpec, tracker: StatusTracker, meter: Meter, connection: Connection, ending: "Ending", stop: Stop
) -> None:
    config, has_ended = run_spec.fingerprint() | {"arguments": run_spec.arguments()}, False
    heartbeats = Mailbox(connection, tables.HEARTBEATS, messages.decode)
    writers = {table: connection.writer(table) for table in (tables.CONFIG, tables.SPACES, tables.STATUS, tables.ENDED)}
    spaces, spaces_due = run_spec.env.encode(), 0.0
    now, status_due, news_due, word_due = 0.0, 0.0, 0.0, _EXPLAIN_SECONDS / 2
    before = time.monotonic()
    while True:
        received = [beat for beat in heartbeats.take(_STATUS_SECONDS / 2) if isinstance(beat, Heartbeat)]
        # This clock stands still while the process is frozen, or every role would look silent afterwards.
        now, before = now + min(time.monotonic() - before, _LONGEST_TICK), time.monotonic()
        news = [tracker.hear(beat, now) for beat in received]
        stop.check()  # After those, since one may say how training ended.
        status_due = min(status_due, news_due) if any(news) else status_due
        if now < status_due:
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
        news_due = now + HeartbeatRate(len(status["roles"])).home_period
        status_due = max(news_due, now + _STATUS_SECONDS)
        if ending.has_come(status, now):
            return
        if not (problems := explain.problems(status)):
            word_due = max(word_due, now + 1.5)  # A restart that is quick needs no word.
        elif now >= word_due:
            log.warning(f"{'; '.join(problems[:5])}.", extra={"topic": Topic.WAIT})
            word_due = now + _EXPLAIN_SECONDS


def _prefills(run_spec: RunSpec, stop: Stop) -> dict[str, Prefill]:
    if not (path := run_spec.experiment.prefill):
        return {}
    return {
        name: Prefill(path, spec, stop, run_spec.env.starts)
        for name, spec in run_spec.trained.items()
        if not spec.replay.is_queue
    }


def _with_companions(spec: PolicySpec, companions: list[str]) -> RunSignature:
    ours = [name for name in companions if name in (tables.oldest(spec.name), tables.unsaved(spec.name))]
    return dataclasses.replace(spec.signature, other_tables=(*spec.signature.other_tables, *ours))


def _signatures(run_spec: RunSpec, written: dict[str, RunSignature]) -> dict[str, bytes]:
    """By table."""
    signatures: dict[str, bytes] = {}
    for name, spec in run_spec.trained.items():
        signatures |= dict.fromkeys(tables.pools(name, spec.replay), written[name].encode())
        alone = dataclasses.replace(spec.signature, other_tables=(), reports=None)
        signatures[tables.held_out(name)] = alone.encode()
    for name, spec in run_spec.policies.items():
        if spec.by_field:
            signatures[tables.variable_container(name)] = stock_signature(spec.blank_acting_weights)
    return signatures


_GONE_SECONDS = 15.0  # Nobody waits longer for a silent role.


class Ending:
    """The first server of a run that goes on waits for its roles as long as it takes. A further shard does not."""

    def __init__(self, run_spec: RunSpec, folder: Path) -> None:
        self._runtime, self._env = run_spec.runtime, run_spec.env
        self._marker = folder / ".further-shard"  # Only roles can tell it, and after a restart there may be none.
        self._is_shard = self._marker.exists()
        self._running_at = self._visited_at = 0.0

    def has_come(self, status: Status, now: float) -> bool:
        present = (role for role in status["roles"] if role["state"] != "left")
        here = [role for role in present if role["heartbeat_age"] < _GONE_SECONDS + role["period"]]
        if here:
            self._visited_at = now
            self._note_place(any(role["shard"] for role in here))
        if not status["outcome"]:
            self._running_at = now
        elif not here and now >= self._running_at + self._runtime.linger_seconds:
            log.info(f"training has {status['outcome']}, and every role has left.")
            return True
        is_partly_over = not status["outcome"] and any(table["outcome"] for table in status["tables"].values())
        patience = self._runtime.connect_timeout
        if (is_partly_over or (self._is_shard and not status["outcome"])) and now > self._visited_at + patience:
            log.warning(f"no role has come for {patience:g} s (Runtime.connect_timeout), so the run must be over.")
            return True
        return False

    def _note_place(self, is_shard: bool) -> None:
        if is_shard != self._is_shard:
            self._is_shard = is_shard
            with contextlib.suppress(OSError):
                self._marker.unlink(missing_ok=True)
                if is_shard:
                    self._marker.touch()
                    self._env.save(self._marker.parent)  # Or it would wait for the spaces instead.


_POLL_SECONDS, _FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS = 0.1, 3.0, 10.0
_START_COLLECTOR = "no collector is connected. Start distrl-collect or distrl-eval"
_NO_SPACES = (
    "it needs the env's spaces, and no collector or eval has brought them. "
    "Start distrl-collect with the same --server and gin flags"
)


class Reception:
    def __init__(self, config: GinConfig, has_envs: bool = True) -> None:
        self._advice = _START_COLLECTOR if has_envs else "they come from the dataset. Start distrl-train"
        self._config, self._settings = config, env_settings(config)
        self._offers: list[EnvDescription] = []
        self._arrived = threading.Event()

    def about(self) -> dict[str, Any]:
        """Returns the arguments of a caller's `NotStarted`. A role with another env learns so from them, and leaves."""
        return {"settings": self._settings} | ({} if self._offers else {"waiting": _NO_SPACES})

    def receive(self, data: bytes) -> None:
        """Takes a role's description of its env, if it is the first that fits the config."""
        offer = None if self._offers else EnvDescription.decode(data)
        if offer and offer.settings == self._settings:
            self._take(offer)

    def wait(self, root: Path, stop: Stop) -> EnvDescription:
        for folder in (root, root / "replay"):
            stored = EnvDescription.load(folder, self._config)
            if stored:
                self._take(stored)
        word_due = time.monotonic() + _FIRST_WORD_SECONDS
        while not self._arrived.wait(_POLL_SECONDS):
            stop.check()
            if time.monotonic() > word_due:
                word_due = time.monotonic() + _NEXT_WORD_SECONDS
                advice = f"{self._advice} with the same gin flags"
                words = f"waiting for the env's spaces, which the tables are made from; {advice}."
                log.warning(words, extra={"topic": Topic.WAIT})
        return self._offers[0]

    def _take(self, offer: EnvDescription) -> None:
        self._offers.append(offer)
        self._arrived.set()
