"""Round trips of `distrl.Client` to a live PPO run, beside those of the same processes to an empty gRPC echo."""

import argparse
import contextlib
import multiprocessing
import queue
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from gymnasium import spaces

import distrl
from benchmarks.runs import DISTRL, free_ports

ENV = distrl.External(spaces.Box(-1, 1, (4,)), spaces.Discrete(2))
EPISODE_STEPS, WARM_UP_SECONDS = 100, 2.0


def serve_echo(port: int) -> None:
    methods = {"Echo": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests)}
    server = grpc.server(ThreadPoolExecutor(64), [grpc.method_handlers_generic_handler("echo", methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination()


@contextlib.contextmanager
def echoing(address: str) -> Iterator[Callable[[int], object]]:
    """A stream, as the client has. It is faster than a call for each message."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        requests = queue.SimpleQueue()
        replies = channel.stream_stream("/echo/Echo")(iter(requests.get, None), wait_for_ready=True)
        yield lambda _: (requests.put(b""), next(replies))
        requests.put(None)


@contextlib.contextmanager
def playing(address: str) -> Iterator[Callable[[int], object]]:
    observation = np.zeros(4, np.float32)
    with distrl.Client(address) as client:
        calls = [lambda observation, _: client.start(observation), *[client.step] * (EPISODE_STEPS - 1), client.end]
        yield lambda number: calls[number % len(calls)](observation, 1.0)


def rate(connect: Callable, address: str, barrier, seconds: float) -> float:
    with connect(address) as ask:
        ask(0)
        barrier.wait()
        asked, marks = 1, []
        for period in (WARM_UP_SECONDS, seconds):
            until = time.monotonic() + period
            while time.monotonic() < until:
                ask(asked)
                asked += 1
            marks.append(asked)
    return (marks[1] - marks[0]) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clients", nargs="*", type=int, default=[1, 32])
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--pairs", type=int, default=3)
    arguments = parser.parse_args()
    ports = dict(zip((echoing, playing), free_ports(2), strict=True))
    flags = ["--gin_file=ppo.gin", "--env=benchmarks.round_trips:ENV", "--steps=1e9"]
    with contextlib.ExitStack() as stack:
        multiprocessing.Process(target=serve_echo, args=(ports[echoing],), daemon=True).start()
        flags += [f"--root_dir={stack.enter_context(tempfile.TemporaryDirectory())}"]
        flags += [f"--gin_bindings=Runtime.client_port={ports[playing]}"]
        run = stack.enter_context(subprocess.Popen([DISTRL, "run", *flags], stderr=subprocess.DEVNULL))
        stack.callback(run.terminate)
        manager = stack.enter_context(multiprocessing.Manager())
        for count in arguments.clients:
            with multiprocessing.Pool(count) as pool:

                def total(connect: Callable, count: int = count, pool=pool) -> float:
                    job = (connect, f"127.0.0.1:{ports[connect]}", manager.Barrier(count), arguments.seconds)
                    return sum(pool.starmap(rate, [job] * count, chunksize=1))

                total(playing)  # The learner traces its update.
                pairs = [(total(playing), total(echoing)) for _ in range(arguments.pairs)]
            ours, echo = map(statistics.median, zip(*pairs, strict=True))
            shares = ", ".join(f"{one / other:.0%}" for one, other in pairs)
            print(f"{count} clients: {ours:,.0f} round trips/s, echo {echo:,.0f}: {ours / echo:.0%} ({shares})")


if __name__ == "__main__":
    main()
