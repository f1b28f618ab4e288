"""`distrl status`: what a run is doing, as its replay server sees it."""

import json
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from distrl.core.errors import RunError
from distrl.monitoring import explain
from distrl.monitoring.status import Status, read_status
from distrl.replay import lobby
from distrl.replay.client.connection import Connection, NoConnection, NoSuchTable, Unreachable

HEALTHY, NO_SERVER, UNHEALTHY = 0, 1, 4
_WATCH_SECONDS = 1.0


class _NoTablesYet(RunError):
    """The server is alive, and waits for other roles."""


def _read(connection: Connection) -> Status:
    try:
        status = read_status(connection)
    except Unreachable as error:
        connection.reconnect()
        answer = lobby.knock(connection.address) if isinstance(error, NoConnection) else None
        if answer:
            raise _NoTablesYet(f"The replay server at {connection.address} has no tables yet: {answer}.") from None
        advice = "Check the address, and that distrl-replay is running and not frozen."
        raise RunError(f"Cannot reach the replay server at {connection.address}: {error}. {advice}") from None
    except NoSuchTable:
        raise RunError(f"The Reverb server at {connection.address} is not distrl's.") from None
    if status is None:
        raise _NoTablesYet(f"The replay server at {connection.address} is still starting.")
    return status


def report(shards: Sequence[Connection]) -> Status:
    """The first server's status, the other shards' tables, and the conclusions that follow."""
    status = _read(shards[0])
    problems, bottleneck = explain.problems(status), explain.bottleneck(status)
    for shard in shards[1:]:
        try:
            status["tables"] |= {f"{name} at {shard.address}": table for name, table in _read(shard)["tables"].items()}
        except RunError:
            if not status["outcome"]:
                problems.append(f"the shard at {shard.address} does not answer")
                bottleneck = f"Not healthy: {'; '.join(problems[:3])}; start, resume or restart what is missing."
    verdict = {"healthy": not problems, "problems": problems, "bottleneck": bottleneck}
    return {"server": shards[0].address, **verdict, "policy_lag": explain.policy_lags(status), **status}


def _grid(*headings: str) -> Table:
    return Table(*headings, box=None, pad_edge=False, header_style="bold")


def render(status: Status) -> RenderableType:
    tables = _grid("table", "steps", "capacity", "in/s", "out/s", "out/in (target)", "lag")
    for name, table in status["tables"].items():
        steps = (
            table[key] * table["steps_per_item"]
            for key in ("size", "max_size", "inserts_per_second", "samples_per_second")
        )
        ratio, lag = table["actual_samples_per_insert"], status["policy_lag"][table["policy"]]
        ratios = f"{'-' if ratio is None else f'{ratio:.3g}'} ({table['samples_per_insert']:g})"
        tables.add_row(name, *(f"{count:,.0f}" for count in steps), ratios, "-" if lag is None else f"{lag:.1f}")
    roles = _grid("role", "doing", "heartbeat", "steps", "steps/s", "updates/s")
    for role in status["roles"]:
        doing = role["activity"] if role["state"] == "alive" else role["state"]
        updates = f"{role['updates_per_second']:,.0f}" if role["role"] == "train" else ""
        numbers = (
            f"{role['heartbeat_age']:.1f} s ago",
            f"{role['env_steps']:,}",
            f"{role['env_steps_per_second']:,.0f}",
        )
        roles.add_row(
            Text(role["name"]), Text(doing), *numbers, updates, style="red" if explain.trouble(role) else None
        )
    return Group(tables, "", roles, "", Text(status["bottleneck"]))


def _exit_code(status: Status, probe: str) -> int:
    if probe == "server":
        return HEALTHY
    if probe == "run":
        return HEALTHY if status["healthy"] else UNHEALTHY
    named = [role for role in status["roles"] if role["name"] == probe and role["state"] == "alive"]
    return HEALTHY if named else UNHEALTHY


def show(addresses: Sequence[str], as_json: bool, watch: bool, probe: str) -> int:
    # A probe of one process has no need to wait for the other shards.
    shards, console = [Connection(address) for address in addresses[: None if probe == "run" else 1]], Console()

    def look() -> tuple[Any, int]:
        try:
            status = report(shards)
        except RunError as error:
            failure = {"server": addresses[0], "healthy": False, "problems": [str(error)]}
            code = NO_SERVER
            if isinstance(error, _NoTablesYet):
                code = HEALTHY if probe == "server" else UNHEALTHY
            return json.dumps(failure) if as_json else Text(str(error)), code
        return json.dumps(status) if as_json else render(status), _exit_code(status, probe)

    # A shell starts a background job with SIGINT ignored, and then nothing would end a watch.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if watch and console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(look()[0], refresh=True)
                time.sleep(_WATCH_SECONDS)
    while True:
        output, code = look()
        if as_json:
            print(output, flush=True)
        elif code == NO_SERVER:
            print(output.plain, file=sys.stderr)
        else:
            console.print(output, soft_wrap=isinstance(output, Text))
        if not watch:
            return code
        time.sleep(_WATCH_SECONDS)
