"""Clients against a real port and driver, in this process."""

import contextlib
import re
import threading
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import distrl
from distrl.clients import protocol
from distrl.clients.port import Port
from distrl.clients.protocol import Reply, Request
from distrl.core.errors import ConfigError
from distrl.envs.external import ClientEnvs
from distrl.envs.spaces import to_spaces
from distrl.gateway import ports
from tests.acting.stored import Stored
from tests.envs.toys import Counter
from tests.ports import free_port
from tests.replay.helpers import eventually

COUNTER = to_spaces(Counter.observation_space, Counter.action_space)


def port_at(number, size=1):
    return Port(ports.take(number, False, "--port"), "test", size, None)


@contextlib.contextmanager
def serving(number=None, its_spaces=COUNTER, size=4, ending=None):
    port, batch, closed = (
        port_at(number or free_port(), size),
        ClientEnvs(its_spaces, size),
        threading.Event(),
    )
    stored = Stored(batch)
    stored.address, stored.batch, stored.episodes = port.address, batch, []

    def drive():
        while not closed.is_set():
            stored.episodes += [episode for _, episode in stored.driver.step()]

    thread = threading.Thread(target=drive, daemon=True)
    thread.start()
    port.open(batch, batch)
    try:
        yield stored
    finally:
        port.close(ending)
        closed.set()
        thread.join()
        batch.close()


def play(address, name, episodes=3):
    with distrl.Client(address) as client:
        for episode in range(episodes):
            assert client.start([name, episode, 0]) == 0
            for step in range(1, 5):
                client.step([name, episode, step], step)
            client.end([name, episode, 5], 5, terminated=episode != 1)


def test_every_step_of_clients_that_come_and_go_is_stored_once():
    with serving() as stored:
        for names in (range(4), range(4, 8)):
            threads = [threading.Thread(target=play, args=(stored.address, name)) for name in names]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
            eventually(lambda: not stored.batch.taken)
    expected = [(n, e, t, t + 1, t + 1, t < 4 or e == 1, t == 4) for n in range(8) for e in range(3) for t in range(5)]
    assert stored.steps() == expected
    assert [(one.length, one.returns) for one in stored.episodes] == [(5, {"agent": 15})] * 24


def test_an_episode_that_is_left_or_started_over_is_stored_as_truncated():
    with serving() as stored:
        client = distrl.Client(stored.address)
        for episode in range(2):
            client.start([0, episode, 0])
            client.step([0, episode, 1], 1.0)
        del client
        eventually(lambda: stored.driver.failure_counts["collect/lost_episodes"] == 2)
    assert stored.steps() == [(0, episode, 0, 1, 1, 1, True) for episode in range(2)]
    assert not stored.episodes


def test_a_client_may_come_first_and_outlives_a_restart_and_hears_of_the_end():
    number = free_port()
    client = distrl.Client(f"localhost:{number}")
    early = threading.Thread(target=client.start, args=([0, 0, 0],))
    early.start()
    with serving(number):
        early.join()
    with serving(number, ending="Training has finished.") as stored:
        client.step([1, 0, 0], 9.0)
        client.end([1, 0, 1], 1.0)
        client.start([1, 1, 0])
    stored.driver.end_episodes()
    assert stored.steps() == [(1, 0, 0, 1, 1, 0, True)]
    assert not stored.episodes  # The return of half an episode would mislead.
    for _ in range(2):
        with pytest.raises(distrl.Client.Finished, match="has finished"):
            client.step([1, 1, 1], 1.0)


def test_a_bad_observation_names_its_field_and_the_episode_goes_on():
    nested = spaces.Dict(arm=spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Discrete(3)]))
    with serving(its_spaces=to_spaces(nested, spaces.Discrete(2, start=5))) as stored:
        client, good = distrl.Client(stored.address), {"arm": ([0, 0], 2)}
        with pytest.raises(ValueError, match=r"Call start"):
            client.step(good, 0)
        assert client.start(good) == 5
        for bad, reward, words in [
            ({"arm": ([0, np.nan], 2)}, 0, "observation/arm/0 holds NaN"),
            ({"arm": ([0, 0, 0], 2)}, 0, "observation/arm/0 has shape"),
            ({"arm": ([0, 0], 3)}, 0, "observation/arm/1 left its space"),
            ({"leg": 1}, 0, "no observation/arm"),
            (good, float("inf"), "reward"),
            (good, "much", "reward"),
        ]:
            with pytest.raises(ValueError, match=words):
                client.step(bad, reward)
        client.end(good, np.float64(2))
        eventually(lambda: stored.episodes)
    assert [(one.length, one.returns) for one in stored.episodes] == [(1, {"agent": 2})]


def test_the_collector_checks_what_a_client_in_another_language_sends():
    def step(kinds=(0,), rewards=(0,), name="observation", values=(0, 0, 0), **more):
        observation = [{"name": name, "data": np.float32(values).tobytes()}]
        return Request(kinds=kinds, rewards=rewards, observation=observation, **more).SerializeToString()

    cases = {
        b"\xff\xff": "arsing",
        step(values=[0, 0]): "observation has 8 bytes, but needs 12",
        step(values=[0, 0, np.inf]): "observation holds NaN",
        step(name="obsevation"): "Did you mean 'observation'",
        step(rewards=()): "rewards has 0",
        step(kinds=[7]): "no Kind",
        step(envs=[1]): "from 0 to 0",
        step(): "^$",
        step(kinds=[2]): "^$",
        step(kinds=[1]): "has ended",
    }
    with serving() as stored, grpc.insecure_channel(stored.address) as channel:
        call = channel.stream_stream("/distrl.v1.Collector/Play", response_deserializer=Reply.FromString)
        welcome, *replies = (
            one for one in call(iter([Request(hello={}).SerializeToString(), *cases])) if not one.waiting
        )
        assert (welcome.welcome.observation[0].dtype, welcome.welcome.observation[0].shape) == ("float32", [3])
        for reply, words in zip(replies, cases.values(), strict=True):
            assert re.search(words, reply.error)
        for requests, words in [([step()], "must have a hello"), ([bytes(protocol.MOST_BYTES + 1)], "larger than max")]:
            with pytest.raises(grpc.RpcError, match=words):
                list(call(iter(requests)))
        play(stored.address, 0)


def test_the_limit_on_clients_is_told_at_once():
    with serving(size=1) as stored, distrl.Client(stored.address) as first:
        first.start([0, 0, 0])
        with pytest.raises(ConfigError, match=r"Runtime\.max_clients"):
            distrl.Client(stored.address).start([0, 0, 0])


def test_each_wait_ends_with_its_reason():
    number = free_port()
    with pytest.raises(TimeoutError, match="nothing answers there"):
        distrl.Client(f"127.0.0.1:{number}", timeout=0.5).start(0)
    with contextlib.closing(port_at(number)) as port:
        port.explain = lambda: "waiting for weights"
        with pytest.raises(TimeoutError, match="it is waiting for weights"):
            distrl.Client(port.address, timeout=3).start(0)
        hosts = {one.laddr.ip for one in psutil.Process().net_connections() if one.laddr.port == number}
        assert hosts <= {"127.0.0.1", "::1"}
    with pytest.raises(ConfigError, match="Write HOST:PORT"):
        distrl.Client("localhost")


def test_the_shipped_proto_has_the_fields_that_the_code_uses():
    text = Path(protocol.__file__).with_name("collector.proto").read_text()
    shipped = {
        name: [
            (bool(many), field, int(number))
            for many, field, number in re.findall(r"^  (repeated )?\w+ (\w+) = (\d+);", body, re.M)
        ]
        for name, body in re.findall(r"^message (\w+) \{(.*?)^\}", text, re.M | re.S)
    }
    ours = {name: kind.DESCRIPTOR.fields for name, kind in protocol.MESSAGES.items()}
    assert shipped == {name: [(x.label == x.LABEL_REPEATED, x.name, x.number) for x in ours[name]] for name in ours}
