"""The replay role: serves the tables, keeps the board of roles, and ends when the others have."""

import json
import logging
import time

from distrl.replay import messages, server, tables
from distrl.replay.connection import Connection, Unreachable
from distrl.replay.messages import Heartbeat
from distrl.replay.readers import Mailbox
from distrl.replay.writer import Writer
from distrl.runtime.board import Board
from distrl.runtime.config import Plan
from distrl.runtime.stop import Stop

_STATUS_SECONDS = 0.5
_GONE_SECONDS = 15.0  # Once training is over, nobody waits longer for a silent role.

log = logging.getLogger(__name__)


def serve(plan: Plan, port: int, loopback: bool, stop: Stop) -> None:
    server.claim_port(port)
    if not loopback:
        log.warning(
            "listening on every interface. Reverb has no authentication: whoever reaches this port can read and "
            "change the run's data and weights. Keep it on a private network."
        )
    plans = {name: own.replay for name, own in plan.policies.items()}
    item_bytes = {name: own.layout.item_bytes for name, own in plan.policies.items()}
    with server.serve(plans, item_bytes, port, loopback):
        log.info(f"serving on port {port}.")
        connection = Connection(f"127.0.0.1:{port}")
        Writer(connection, tables.CONFIG).write_bytes(json.dumps(plan.fingerprint()).encode())
        try:
            _keep_board(Board(plans, plan.experiment.max_env_steps), connection, stop)
        finally:
            connection.close()


def _keep_board(board: Board, connection: Connection, stop: Stop) -> None:
    heartbeats = Mailbox(connection, tables.HEARTBEATS, messages.decode)
    status_writer, ended_writer = Writer(connection, tables.STATUS), Writer(connection, tables.ENDED)
    due, announced = 0.0, None
    while True:
        stop.check()
        received = [beat for beat in heartbeats.take(_STATUS_SECONDS / 2) if isinstance(beat, Heartbeat)]
        now = time.monotonic()
        if not any([board.hear(beat, now) for beat in received]) and now < due:  # noqa: C419 - all must be heard.
            continue
        try:
            status = board.status(connection.info(), now)
        except Unreachable:  # A machine that was suspended or is swamped.
            continue
        status_writer.write_bytes(json.dumps(status).encode())
        due = now + _STATUS_SECONDS
        if board.outcome and board.outcome != announced:
            announced = board.outcome
            ended_writer.write_bytes(json.dumps({"outcome": announced}).encode())
        if board.outcome and all(r["state"] == "left" or r["heartbeat_age"] > _GONE_SECONDS for r in status["roles"]):
            log.info(f"training has {board.outcome}, and every role has left.")
            return
