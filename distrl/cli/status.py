"""`distrl status`: what a run is doing, as its replay server sees it."""

import collections
import json
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from distrl.core.errors import RunError
from distrl.monitoring import explain
from distrl.monitoring.explain import Role
from distrl.monitoring.status import Status, read_status
from distrl.replay.reverb.client import Connection
from distrl.replay.tables import NoSuchTable, NotStarted, Unreachable

HEALTHY, NO_SERVER, UNHEALTHY = 0, 1, 4
_WATCH_SECONDS = 1.0
_MOST_ROWS = 8  # Of collectors.


class _NoTablesYet(RunError):
    """The server is alive, and waits for other roles."""


def _read(connection: Connection) -> Status:
    try:
        status = read_status(connection)
    except NotStarted as error:
        raise _NoTablesYet(f"The replay server at {connection.address} has no tables yet: {error}.") from None
    except Unreachable as error:
        connection.reconnect()
        advice = "Check the address, and that distrl-replay is running and not frozen. Other hosts need --listen=all."
        raise RunError(f"Cannot reach the replay server at {connection.address}: {error}. {advice}") from None
    except NoSuchTable:
        raise RunError(f"The Reverb server at {connection.address} is not distrl's.") from None
    if status is None:
        raise _NoTablesYet(f"The replay server at {connection.address} is still starting.")
    return status


def report(shards: Sequence[Connection]) -> Status:
    """The first server's status, the other shards' tables, and the conclusions that follow."""
    status, lost, others = _read(shards[0]), [], {}
    for shard in shards[1:]:
        try:
            others[shard.address] = _read(shard)
        except RunError:
            lost += [] if status["outcome"] else [f"the shard at {shard.address} does not answer"]
    status["roles"] = _as_their_homes_know_them(status["roles"], others.values())
    problems, bottleneck = explain.problems(status) + lost, explain.bottleneck(status)
    if lost:
        bottleneck = f"Not healthy: {'; '.join(problems[:3])}; start, resume or restart what is missing."
    for address, other in others.items():
        status["tables"] |= {f"{name} at {address}": table for name, table in other["tables"].items()}
    verdict = {"healthy": not problems, "problems": problems, "bottleneck": bottleneck}
    return {"server": shards[0].address, **verdict, "policy_lag": explain.policy_lags(status), **status}


def _as_their_homes_know_them(roles: list[Role], shards: Iterable[Status]) -> list[Role]:
    """In a large run, the first server hears from most collectors only now and then."""
    known = {role["instance"]: role for role in roles}
    for role in (role for shard in shards for role in shard["roles"]):
        if role["instance"] in known and role["period"] < known[role["instance"]]["period"]:
            known[role["instance"]] = role
    return list(known.values())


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
    roles = _grid("role", "doing", "heartbeat", "steps", "steps/s", "updates/s", "device")
    for name, alike in _rows(status["roles"]):
        role = max(alike, key=lambda role: role["heartbeat_age"])
        steps = (f"{sum(one[key] for one in alike):,.0f}" for key in ("env_steps", "env_steps_per_second"))
        updates = f"{role['updates_per_second']:,.0f}" if role["role"] == "train" else ""
        cells = (name, _doing(role), f"{role['heartbeat_age']:.1f} s ago", *steps, updates, role["device"] or "")
        roles.add_row(*map(Text, cells), style="red" if explain.trouble(role) else None)
    return Group(tables, "", roles, "", Text(status["bottleneck"]))


def _doing(role: Role) -> str:
    return str(role["activity"] if role["state"] == "alive" else role["state"])


def _rows(roles: list[Role]) -> list[tuple[str, list[Role]]]:
    """Many collectors are summed by what they are doing, but the first few in trouble keep their own rows."""
    collectors = [role for role in roles if role["role"] == "collect"]
    if len(collectors) <= _MOST_ROWS:
        return [(role["name"], [role]) for role in roles]
    named = {role["instance"] for role in list(filter(explain.trouble, collectors))[:_MOST_ROWS]}
    groups = collections.defaultdict(list)
    for role in collectors:
        if role["instance"] not in named:
            groups[_doing(role), bool(explain.trouble(role))].append(role)
    summed = [(f"collect x{len(alike):,}", alike) for _, alike in sorted(groups.items())]
    return summed + [(x["name"], [x]) for x in roles if x["role"] != "collect" or x["instance"] in named]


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
