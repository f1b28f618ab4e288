"""One learner on several workers with torch: their ring, their shared updates, and a whole run."""

import concurrent.futures
import contextlib
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch

from distrl import networks
from distrl.backends import backend_named
from distrl.backends.protocol import Devices
from distrl.backends.torch.collectives import RingGroup, TorchPeers
from distrl.backends.torch.modules import TorchModule
from distrl.backends.workers import WorkerLost, WorkerPlace
from distrl.core import nests
from distrl.core.errors import ConfigError, Interrupted, RunError
from distrl.core.experiment import Runtime
from distrl.core.types import LAST
from distrl.gateway import client, keys, ports
from distrl.roles.train.workers import exchange_arrays
from distrl.system.stop import Stop
from distrl.testing.bench import assert_same_state
from tests.cluster import CHECKOUT, SMALL_DQN, TIMEOUT, as_flags
from tests.ports import free_ports
from tests.with_torch.cases import CASES, CHOICE, VECTOR, bench_for, ppo


def join(peers):
    def wait(_, is_ready):
        while not is_ready():
            time.sleep(0.01)

    peers.join(wait)


def at_once(function, *columns):
    with concurrent.futures.ThreadPoolExecutor(len(columns[0])) as pool:
        return list(pool.map(function, *columns, timeout=TIMEOUT))


@pytest.fixture
def workers():
    """Returns a function that makes worker `index` of `count` in this process."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(ports.reserve()) for _ in range(3)]
        addresses = tuple(f"127.0.0.1:{ports.number_of(one)}" for one in held)

        def make(index, count, run="test", stop=None, **settings):
            place = WorkerPlace(index, addresses[:count])
            peers = TorchPeers(place, [held[index]], run, Runtime(**settings), stop or Stop())
            return stack.enter_context(contextlib.closing(peers))

        yield make


@pytest.mark.parametrize(("count", "has_tls"), [(2, False), (3, False), (3, True)])
def test_the_ring_passes_on_messages_and_sums_tensors(workers, monkeypatch, count, has_tls):
    if has_tls:
        monkeypatch.setenv(keys.VARIABLE, keys.new())
        monkeypatch.setattr(client, "_usable", lambda _: None)  # As from another host.
    ring = [workers(index, count) for index in range(count)]
    at_once(join, ring)
    assert all(hasattr(peers._next, "cipher") == has_tls for peers in ring)

    messages = [b"", np.random.default_rng(0).bytes(5_000_000), b"short"][:count]
    assert at_once(TorchPeers.exchange, ring, messages) == [messages] * count

    for size in (1, 7, 2_000_003):  # From fewer numbers than workers to more than a socket's buffer holds.
        tensors = [torch.randn(size) for _ in ring]
        expected = sum(tensors)
        at_once(lambda peers, tensor: torch.distributed.all_reduce(tensor, group=RingGroup(peers)), ring, tensors)
        torch.testing.assert_close(tensors[0], expected)
        assert all(torch.equal(tensor, tensors[0]) for tensor in tensors)
    assert not torch.distributed.is_initialized()


def test_sums_of_different_sizes_are_refused(workers):
    def add_up(peers, size):
        with pytest.raises(ConfigError, match="results of different sizes"):
            peers.add_up(np.zeros(size, np.float32))

    ring = [workers(index, 2) for index in range(2)]
    at_once(join, ring)
    at_once(add_up, ring, [2, 4])


def test_a_worker_that_has_gone_fails_the_collectives_of_all(workers):
    def exchange(peers):
        with contextlib.closing(peers), pytest.raises(WorkerLost):
            peers.exchange()

    ring = [workers(index, 3) for index in range(3)]
    at_once(join, ring)
    ring.pop(1).close()
    at_once(exchange, ring)
    assert "worker 1 at" in str(ring[0]._lost)


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_frozen_worker_is_given_up_after_the_timeout_or_soon_after_a_stop(workers, is_stopped):
    stop = Stop()
    ring = [workers(0, 2, stop=stop, heartbeat_timeout=10**6 if is_stopped else 2), workers(1, 2)]
    at_once(join, ring)
    with contextlib.closing(ring[0]._dialers[1].stream()) as never_echoes:
        never_echoes.settimeout(0.01)
        never_echoes.sendall(b"\1" + bytes(8))  # A link of no ring, which is left unread.
        ring[0]._echoes[1] = never_echoes
        if is_stopped:
            stop.request(Interrupted(signal.SIGTERM))
        with pytest.raises(WorkerLost, match=r"worker 1 at .* has been silent for 2 s"):
            ring[0].exchange()


def test_another_run_is_told_at_once(workers):
    workers(1, 2, run="another")
    with pytest.raises(client.Denied, match="belongs to another run"):
        join(workers(0, 2))


def test_another_key_is_told_at_once(workers, monkeypatch):
    for index in (1, 0):
        monkeypatch.setenv(keys.VARIABLE, keys.new())
        peers = workers(index, 2)
    with pytest.raises(client.Denied, match="has another key"):
        join(peers)


def test_a_missing_worker_is_given_up(workers):
    with pytest.raises(RunError, match=r"connect_timeout\) on worker 1 at"):
        join(workers(0, 2, connect_timeout=0.2))


def test_workers_with_different_lists_never_join(workers):
    workers(1, 3)
    with pytest.raises(RunError, match="connect_timeout"):
        join(workers(0, 2, connect_timeout=1))


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += self.training
        return x + self.calls


def test_a_count_survives_the_rounding_of_its_mean_over_workers():
    layer = TorchModule("layer", Counting, np.zeros(1, np.float32))
    weights = dict.fromkeys(layer.initial_weights(np.random.default_rng(0)), torch.tensor(4.9999995))
    assert layer(backend_named("torch").ops, weights, torch.zeros(1)) == 5


def with_batch_norm():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.ReLU())


def compare(worker, addresses):
    """As one of the workers at `addresses`, which has this process to itself."""
    torch.set_num_threads(1)
    backend, place = backend_named("torch"), WorkerPlace(worker, addresses)
    peers = backend.connect_workers(place, ports.take(place.port, False, "--workers"), "test", Runtime(), Stop())
    join(peers)
    shared = Devices(["cpu"], worker, place.count)

    def first_workers(nest):
        arrays = {str(index): leaf for index, leaf in enumerate(nests.leaves(nest))}
        return nests.unflatten(nest, list(exchange_arrays(peers, arrays)[0].values()))

    def trained(devices, case, batches):
        backend.use_devices(devices)
        bench = bench_for(*case)
        return [bench.update(items) for items in batches], bench.learner.state()

    fewer_rows_than_workers = (ppo(batch_size=16, epochs=1, recurrent_core=networks.LSTM(4)), VECTOR, CHOICE)
    renormalized = (ppo(encoders={"observation": networks.TorchEncoder(with_batch_norm)}), VECTOR, CHOICE)
    for case in [*CASES.values(), fewer_rows_than_workers, renormalized]:
        bench = bench_for(*case)
        batches = [first_workers(bench.collect()) for _ in range(2)]
        batches[0].step_type[1:, 2:] = LAST  # Leaves the later workers almost nothing but masked rows.
        updates, state = trained(shared, case, batches)
        assert len(updates[1].losses), case
        assert_same_state(state, first_workers(state))
        if case is renormalized:  # Each share has its own batch statistics.
            assert any(array.any() for name, array in state.items() if "running_mean" in name)
            continue
        expected_updates, expected = trained(Devices(["cpu"]), case, batches)
        for update, alone in zip(updates, expected_updates, strict=True):
            np.testing.assert_allclose(update.losses, alone.losses, rtol=1e-4, atol=1e-5)
            if alone.priorities is not None:
                np.testing.assert_allclose(update.priorities, alone.priorities, rtol=1e-4)
        for name, array in state.items():
            np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=1e-5, err_msg=f"{case[0]} {name}")

    def draw_noise(rows, draw, hyper):
        outside = torch.rand(1)
        _, inside = backend.split(lambda _: ({}, torch.rand(1)), torch.zeros(place.count), False, 1)
        return {"outside": torch.cat([outside, torch.rand(1)]), "inside": inside}

    backend.use_devices(shared)
    noise = backend.fuse(draw_noise, False)({}, np.zeros(1), 1, {})
    assert_same_state(noise, first_workers(noise))
    assert len(np.unique(noise["inside"])) == place.count
    with contextlib.suppress(WorkerLost):
        peers.exchange()
    peers.close()


@pytest.mark.slow
def test_shared_updates_equal_those_of_one_worker_and_workers_stay_identical():
    addresses = tuple(f"127.0.0.1:{port}" for port in free_ports(3))
    with contextlib.ExitStack() as stack:
        processes = []
        for worker in range(len(addresses)):
            command = [sys.executable, "-c", f"from {__name__} import compare; compare{worker, addresses}"]
            process = subprocess.Popen(command, cwd=CHECKOUT, stderr=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        errors = [process.communicate(timeout=TIMEOUT)[1] for process in processes]
        assert [process.returncode for process in processes] == [0] * len(addresses), "\n".join(errors)


@pytest.mark.slow
def test_a_run_listens_only_at_its_gateways_and_outlives_a_worker(make_cluster):
    bindings = (*SMALL_DQN, "Runtime.backend = 'torch'", "Runtime.learner_workers = 2")
    with make_cluster(*as_flags(*bindings), "--steps=2000") as cluster:
        with cluster.braked():
            run = cluster.run()

            def has_trained_in(generation):
                return any(row["train_steps"] and row["generation"] >= generation for row in run.train_rows)

            cluster.wait_until(lambda: has_trained_in(1), "an update")
            learners = [one for one in psutil.Process(run.pid).children() if "distrl-train" in " ".join(one.cmdline())]
            assert len(learners) == 2
            for learner in learners:
                flags = dict(word.split("=", 1) for word in learner.cmdline() if word.startswith("--worker"))
                listening = [one.laddr for one in learner.net_connections("inet") if one.status == psutil.CONN_LISTEN]
                own = flags["--workers"].split(",")[int(flags["--worker"])]
                assert [f"{host}:{port}" for host, port in listening] == [own]
            next(one for one in learners if "--worker=1" in one.cmdline()).kill()
            cluster.wait_until(lambda: has_trained_in(2), "an update after the restart")
        cluster.wait()
        assert (run.exit_code, run.summary["status"], run.summary["return_mean"]) == (0, "finished", 10)
