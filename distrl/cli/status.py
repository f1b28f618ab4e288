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
from distrl.monitoring.status import RoleStatus, Status, read_status
from distrl.replay.reverb.client import Connection
from distrl.replay.tables import NoSuchTable, NotStarted, Unreachable

HEALTHY, NO_SERVER, UNHEALTHY = 0, 1, 4  # Exit codes.
_WATCH_SECONDS = 1.0
_MOST_ROWS = 8  # Of collectors.


class _NoTablesYet(RunError):
    """The server is alive, and waits for other roles."""


def _read(connection: Connection) -> Status:
    """Returns a server's status, or raises a `RunError` that says why there is none."""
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
    """Returns the first server's status, with the other shards' tables and the conclusions that follow."""
    status = _read(shards[0])
    others = {}
    lost = []
    for shard in shards[1:]:
        try:
            others[shard.address] = _read(shard)
        except RunError:
            if not status["outcome"]:
                lost.append(f"the shard at {shard.address} does not answer")
    status["roles"] = _freshest_records(status["roles"], others.values())
    problems = explain.problems(status) + lost
    bottleneck = explain.bottleneck(status)
    if lost:
        bottleneck = f"Not healthy: {'; '.join(problems[:3])}; start, resume or restart what is missing."
    for address, other in others.items():
        status["tables"] |= {f"{name} at {address}": table for name, table in other["tables"].items()}
    verdict = {"healthy": not problems, "problems": problems, "bottleneck": bottleneck}
    return {"server": shards[0].address, **verdict, "policy_lag": explain.policy_lags(status), **status}


def _freshest_records(roles: list[RoleStatus], shards: Iterable[Status]) -> list[RoleStatus]:
    """Returns each role's record from the shard that hears from it most often, which in a large run is its home."""
    known = {role["instance"]: role for role in roles}
    for role in (role for shard in shards for role in shard["roles"]):
        if role["instance"] in known and role["period"] < known[role["instance"]]["period"]:
            known[role["instance"]] = role
    return list(known.values())


def _grid(*headings: str) -> Table:
    return Table(*headings, box=None, pad_edge=False, header_style="bold")


def render(status: Status) -> RenderableType:
    """Returns what `report` gives as a screen: the tables, the roles and the bottleneck."""
    return Group(_table_grid(status), "", _role_grid(status), "", Text(status["bottleneck"]))


def _table_grid(status: Status) -> Table:
    tables = _grid("table", "steps", "capacity", "in/s", "out/s", "out/in (target)", "lag")
    for name, table in status["tables"].items():
        steps = (
            table[key] * table["steps_per_item"]
            for key in ("size", "max_size", "inserts_per_second", "samples_per_second")
        )
        ratio = table["actual_samples_per_insert"]
        lag = status["policy_lag"][table["policy"]]
        ratios = f"{'-' if ratio is None else f'{ratio:.3g}'} ({table['samples_per_insert']:g})"
        tables.add_row(name, *(f"{count:,.0f}" for count in steps), ratios, "-" if lag is None else f"{lag:.1f}")
    return tables


def _role_grid(status: Status) -> Table:
    roles = _grid("role", "doing", "heartbeat", "steps", "steps/s", "updates/s", "device")
    for name, alike in _group_roles(status["roles"]):
        role = max(alike, key=lambda role: role["heartbeat_age"])
        steps = (f"{sum(one[key] for one in alike):,.0f}" for key in ("env_steps", "env_steps_per_second"))
        updates = f"{role['updates_per_second']:,.0f}" if role["role"] == "train" else ""
        cells = (name, _doing(role), f"{role['heartbeat_age']:.1f} s ago", *steps, updates, role["device"] or "")
        roles.add_row(*map(Text, cells), style="red" if explain.trouble(role) else None)
    return roles


def _doing(role: RoleStatus) -> str:
    return str(role["activity"] if role["state"] == "alive" else role["state"])


def _group_roles(roles: list[RoleStatus]) -> list[tuple[str, list[RoleStatus]]]:
    """Returns the label and the roles of each row of the screen.

    Many collectors are summed by what they are doing, but the first few in trouble keep their own rows.
    """
    collectors = [role for role in roles if role["role"] == "collect"]
    if len(collectors) <= _MOST_ROWS:
        return [(role["name"], [role]) for role in roles]
    named = {role["instance"] for role in list(filter(explain.trouble, collectors))[:_MOST_ROWS]}
    groups = collections.defaultdict(list)
    for role in collectors:
        if role["instance"] not in named:
            groups[_doing(role), bool(explain.trouble(role))].append(role)
    summed = [(f"collect x{len(alike):,}", alike) for _, alike in sorted(groups.items())]
    alone = [role for role in roles if role["role"] != "collect" or role["instance"] in named]
    return summed + [(role["name"], [role]) for role in alone]


def _exit_code(status: Status, probe: str) -> int:
    """Returns the exit code for `--probe`, which is `server`, `run` or the name of a role."""
    if probe == "server":
        return HEALTHY
    if probe == "run":
        return HEALTHY if status["healthy"] else UNHEALTHY
    named = [role for role in status["roles"] if role["name"] == probe and role["state"] == "alive"]
    return HEALTHY if named else UNHEALTHY


def show(addresses: Sequence[str], as_json: bool, watch: bool, probe: str) -> int:
    """Prints the status, once or until Ctrl-C, and returns the exit code."""
    # A probe of one process has no need to wait for the other shards.
    shards = [Connection(address) for address in (addresses if probe == "run" else addresses[:1])]
    console = Console()

    def look() -> tuple[Any, int]:
        """Returns what to print, and the exit code."""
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
