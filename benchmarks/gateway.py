"""The rate of each way to a replay server, beside Reverb's own TCP port with no gateway. All are on this host."""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.runs import free_ports
from distrl.core.algorithm import Limiter, ReplaySpec
from distrl.gateway import keys, ports
from distrl.gateway.client import DIAL_SECONDS, Dialer, Route
from distrl.gateway.server import Gateway
from distrl.replay import tables
from distrl.replay.registration import table_specs
from distrl.replay.reverb import server
from distrl.replay.reverb.client import Connection
from distrl.replay.tables import Unreachable

TABLE, ITEM_BYTES, ITEMS_AT_ONCE = tables.episodes("main"), 1 << 16, 32
REPLAY = ReplaySpec("pack", 1, 1, capacity=1000, limiter=Limiter("ratio", samples_per_insert=1000, slack=10**9))


class FixedDialer(Dialer):
    """Takes a slower way than it could."""

    def __init__(self, address: str, **without: None) -> None:
        super().__init__(address)
        self._without = without

    def route(self, seconds: float = DIAL_SECONDS) -> Route:
        return super().route(seconds)._replace(**self._without)


def serve(port: int, has_gateway: bool, folder: Path) -> None:
    gateway = Gateway(ports.take(port if has_gateway else 0, False, "the port"), "benchmark")
    if not has_gateway:
        server.moving_to = lambda _: contextlib.nullcontext(port)
    with server.serve(table_specs({"main": REPLAY}, {}), gateway, folder / str(port) / "scratch"):
        time.sleep(3600)


def rate(work: Callable[[], float], seconds: float) -> float:
    started, done = time.monotonic(), 0.0
    while time.monotonic() < started + seconds:
        done += work()
    return done / (time.monotonic() - started)


def measure(connection: Connection, seconds: float) -> tuple[float, float, float]:
    """MB/s in, MB/s out, and round trips of one small item a second."""
    items = np.random.default_rng(0).integers(0, 256, (ITEMS_AT_ONCE, ITEM_BYTES), np.uint8)
    large, small = connection.writer(TABLE), connection.writer(tables.variables("main"))

    def insert() -> float:
        large.write([items])
        large.flush(60, leave=2 * ITEMS_AT_ONCE)
        return items.nbytes / 1e6

    def sample() -> float:
        return sum(map(len, connection.sample(TABLE, 8 * ITEMS_AT_ONCE, wait=10))) * ITEM_BYTES / 1e6

    def round_trip() -> float:
        small.write_bytes(b"item")
        return small.flush(60)

    with contextlib.closing(large), contextlib.closing(small):
        inserted = rate(insert, seconds)
        large.flush(60)
        return inserted, rate(sample, seconds), rate(round_trip, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ[keys.VARIABLE] = keys.new()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["TMPDIR"] = str(folder)  # For the servers' sockets.
        bare, gated = free_ports(2)
        for port in (bare, gated):
            process = multiprocessing.get_context("spawn").Process(target=serve, args=(port, port == gated, folder))
            process.start()
            stack.callback(process.kill)
        dialers = {
            "Reverb's own port": Dialer(f"127.0.0.1:{bare}", takes_stock=True),
            "the private socket": Dialer(f"127.0.0.1:{gated}"),
            "the gateway, plain": FixedDialer(f"127.0.0.1:{gated}", path=None, key=None),
            "the gateway, TLS": FixedDialer(f"127.0.0.1:{gated}", path=None),
        }
        connections = {name: Connection(dialer.address, dialer) for name, dialer in dialers.items()}
        for connection in connections.values():
            while not _answers(connection):
                time.sleep(0.1)
        rounds = [[measure(one, arguments.seconds) for one in connections.values()] for _ in range(arguments.rounds)]
    rates = np.array(rounds)  # [round, way, measure]
    for index, name in enumerate(connections):
        shares = np.median(rates[:, index] / rates[:, 0], axis=0)
        cells = zip(rates[:, index].T, ("MB/s in", "MB/s out", "round trips/s"), shares, strict=True)
        print(f"{name:<20}", *(f"{statistics.median(one):7,.0f} {unit} ({share:.2f})" for one, unit, share in cells))


def _answers(connection: Connection) -> bool:
    with contextlib.suppress(Unreachable):
        return bool(connection.info())
    return False


if __name__ == "__main__":
    main()
