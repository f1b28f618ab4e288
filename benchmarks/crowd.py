"""How soon a thousand collectors that start together have joined, and what they then cost the servers.

Each has the collector's own heartbeat, subscriber and writers, on connections of its own, and only its env is left out.
The learner is a publisher and readers. Many share a process, since a thousand would not fit.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import grpc._common
import numpy as np
import psutil

from benchmarks.runs import DISTRL, free_ports
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import read_config
from distrl.core import nests
from distrl.core.algorithm import Clock
from distrl.monitoring import explain
from distrl.monitoring.heartbeat import HeartbeatSender
from distrl.monitoring.link import register
from distrl.monitoring.reporter import Activity
from distrl.monitoring.status import read_status
from distrl.replay import messages, tables
from distrl.replay.messages import Publication
from distrl.replay.readers import BatchReader, Mailbox
from distrl.replay.reverb.client import Connection
from distrl.replay.tables import NoSuchTable, Unreachable
from distrl.replay.variables import ShardedPublisher
from distrl.roles.collect.policy_client import PolicyClient
from distrl.system.stop import Stop

IN_A_PROCESS, ITEMS_IN_A_ROUND = 50, 16


def bindings(width: int) -> list[str]:
    sizes = ["IMPALA.sequence_length = 64", "IMPALA.batch_size = 16384", f"IMPALA.hidden_sizes = [{width}, {width}]"]
    return ["Experiment.env = 'CartPole-v1'", "Runtime.resource_seconds = None", *sizes]


def spec_of(width: int):
    return make_run_spec(read_config(["impala.gin"], bindings(width)))


def collect(run_spec, addresses: list[str], task: int, period: float, rounds) -> None:
    shards, spec, rng = [Connection(x) for x in addresses], run_spec.policies["main"], np.random.default_rng(task)
    items = nests.map_leaves(lambda leaf: np.repeat(leaf[None], ITEMS_IN_A_ROUND, 0), spec.layout.blank)
    items.observation[:] = rng.normal(size=items.observation.shape)
    client, steps = PolicyClient(spec, spec.env_agents, shards, task), ITEMS_IN_A_ROUND * spec.replay.length
    with HeartbeatSender(shards, "collect", f"collect-{task}", run_spec, Stop(), task % len(shards)).beating() as beat:
        beat.stops_on = {"finished"}
        beat.join()
        beat.doing(Activity.COLLECTING)
        due = time.monotonic() + random.uniform(0, period)
        while True:
            time.sleep(max(0, due - time.monotonic()))
            due = max(due + period, time.monotonic())
            if client.has_room(period) and (publication := client.pull()):
                client.publication = publication._replace(weights={})  # Or they would not fit in memory.
                client.writer.add(items)
                client.send(steps, [], {})
                with rounds.get_lock():
                    rounds.value += 1


def host(width: int, addresses: list[str], tasks: range, period: float, rounds, start) -> None:
    # Each of gRPC's waiting threads wakes ten times a second. The server never hears of that, but it fills two cores.
    grpc._common.MAXIMUM_WAIT_TIMEOUT = 30
    sys.setswitchinterval(0.5)  # So do hundreds of threads that wait for one interpreter lock, every 5 ms.
    os.nice(5)  # These stand for other machines.
    run_spec = spec_of(width)
    start.wait()
    for task in tasks:
        threading.Thread(target=collect, args=(run_spec, addresses, task, period, rounds)).start()


def learn(width: int, addresses: list[str]) -> None:
    """New weights each second, so that every round pulls them."""
    run_spec, shards, arrived = spec_of(width), [Connection(address) for address in addresses], threading.Event()
    spec, rng = run_spec.policies["main"], np.random.default_rng(0)
    weights = {name: rng.normal(size=x.shape).astype(x.dtype) for name, x in spec.blank_acting_weights.items()}
    register(shards, run_spec, Path(), {})
    with HeartbeatSender(shards, "train", "train", run_spec, Stop()).beating() as heartbeat:
        heartbeat.counters = lambda: {"policies": {"main": {}}}
        heartbeat.join()
        publisher = ShardedPublisher(shards, tables.variables("main"))
        reader = BatchReader(shards, [tables.episodes("main")], spec.replay, spec.layout, arrived)
        mailboxes = [Mailbox(shard, tables.reports("main"), messages.decode) for shard in shards]
        for version in range(10**9):
            publisher.publish(Publication(Clock(version=version), weights))
            for _ in range(10):
                publisher.flush(0), reader.poll(), heartbeat.take_status(), [box.take() for box in mailboxes]
                time.sleep(0.1)


def alive(connection: Connection) -> int:
    with contextlib.suppress(Unreachable, NoSuchTable):
        return len(explain.alive(status, "collect")) if (status := read_status(connection)) else 0
    return 0


def measure(collectors: int, shards: int, width: int, period: float, seconds: float) -> None:
    context, ports = multiprocessing.get_context("spawn"), free_ports(shards)
    addresses, rounds = [f"127.0.0.1:{port}" for port in ports], context.Value("q", 0)
    with contextlib.ExitStack() as stack:
        root, servers = stack.enter_context(tempfile.TemporaryDirectory()), []
        for port in ports:
            command = [Path(DISTRL).with_name("distrl-replay"), f"--port={port}", f"--root_dir={root}/{port}"]
            servers.append(stack.enter_context(psutil.Popen(command, stderr=subprocess.DEVNULL)))
            stack.callback(servers[-1].kill)
        parts = [range(collectors)[first : first + IN_A_PROCESS] for first in range(0, collectors, IN_A_PROCESS)]
        start = context.Barrier(len(parts) + 1)
        for target, *own in [(learn,), *((host, tasks, period, rounds, start) for tasks in parts)]:
            process = context.Process(target=target, args=(width, addresses, *own))
            process.start()
            stack.callback(process.kill)
        start.wait()
        connections, started = [Connection(address) for address in addresses], time.monotonic()
        while (count := alive(connections[0])) < collectors:
            if time.monotonic() > started + 300:
                raise RuntimeError(f"Only {count} collectors have joined.")
            time.sleep(2)
        print(f"All have joined {time.monotonic() - started:.0f} s after they started together.", flush=True)
        time.sleep(2 * period)

        def counters() -> np.ndarray:
            cpu = [sum(server.cpu_times()[:2]) for server in servers]
            infos = [connection.info(30).tables for connection in connections]
            beats = [info[tables.HEARTBEATS].inserts for info in infos]
            pulls = [info[tables.variables("main")].samples for info in infos]
            return np.array([time.monotonic(), rounds.value, *cpu, *beats, *pulls])

        before = counters()
        time.sleep(seconds)
        change = counters() - before
        cores, beats, pulls = (change[2:] / change[0]).reshape(3, shards)
        megabytes = sum(x.nbytes for x in spec_of(width).policies["main"].blank_acting_weights.values()) / 1e6
        print(
            f"{alive(connections[0])} collectors, {megabytes:.2f} MB of weights, {change[1] / change[0]:.0f} rounds/s"
        )
        for index, server in enumerate(servers):
            load = f"{cores[index]:.2f} cores, {beats[index]:.0f} heartbeats/s, {pulls[index] * megabytes:.1f} MB/s out"
            print(f"  shard {index}: {load}, {server.memory_info().rss / 1e6:.0f} MB", flush=True)
        subprocess.run([DISTRL, "status", f"--server={','.join(addresses)}"], check=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectors", type=int, default=1000)
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--width", type=int, default=64, help="Of the two hidden layers. 1320 makes 7 MB of weights.")
    parser.add_argument("--period", type=float, default=20, help="Seconds in a collector's round.")
    parser.add_argument("--seconds", type=float, default=40)
    measure(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
