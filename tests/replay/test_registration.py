"""How a server that reads no config learns of its run, and which role it believes."""

import contextlib
import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core.errors import ConfigError
from distrl.gateway import ports
from distrl.gateway.server import Gateway
from distrl.monitoring.link import Link, register, registration_of
from distrl.replay import tables
from distrl.replay.registration import Registration, flags_by_name
from distrl.replay.reverb.client import Connection
from distrl.replay.tables import NotStarted
from distrl.roles.replay import server
from distrl.roles.replay.server import Registrar
from distrl.system.stop import Ended, Stop
from tests.cluster import SMALL_DQN
from tests.ports import free_port, registered, serving_run
from tests.replay.helpers import PATIENCE, eventually
from tests.saving.storage import EPISODES, put

FLAGS = flags_by_name([], SMALL_DQN)


def spec_of(*bindings):
    with own_gin_state():
        return make_run_spec(read_config([], [*SMALL_DQN, *bindings]))


def encoded(*bindings):
    """Returns what a role with these further flags registers."""
    return registered(spec_of(*bindings), flags=flags_by_name([], [*SMALL_DQN, *bindings])).encode()


@pytest.mark.parametrize(
    "bindings",
    [
        [],
        ["DQN.lstm_size = 4", "DQN.burn_in = 0", "Runtime.table_format = 'columns'", "Experiment.held_out_steps = 9"],
        ["Experiment.env = 'Blackjack-v1'", "Experiment.max_env_steps = None"],
        ["Experiment.wrappers = [@FrameStackObservation]", "FrameStackObservation.stack_size = 3"],
    ],
    ids=["plain", "columns", "tuple", "stacked"],
)
def test_a_registration_gives_the_same_tables_after_its_way_as_json(bindings, tmp_path):
    run_spec = spec_of(*bindings)
    sent = registration_of(run_spec, tmp_path, FLAGS)
    received = Registration.decode(sent.encode())
    assert received.encode() == sent.encode()
    assert received.table_specs() == sent.table_specs()
    assert received.trained["main"].layout.digest == run_spec.policies["main"].layout.digest


def test_a_replay_spec_may_hold_numpy_integers():
    sent = registered(spec_of(), flags=FLAGS)
    policy = sent.trained["main"]
    policy = dataclasses.replace(policy, replay=dataclasses.replace(policy.replay, capacity=np.int64(77)))
    received = Registration.decode(dataclasses.replace(sent, trained={"main": policy}).encode())
    assert received.trained["main"].replay.capacity == 77


def test_two_spellings_of_a_reference_do_not_conflict():
    sent = registered(spec_of(), flags=flags_by_name([], ["Experiment.algorithm = @DQN()", "DQN.capacity = 500"]))
    theirs = flags_by_name([], ["Experiment.algorithm = @distrl.DQN()", "DQN.capacity = 600"])
    assert [one.key for one in sent.conflicts(theirs)] == ["DQN.capacity"]
    assert [one.key for one in sent.conflicts({"Experiment.algorithm": "None"})] == ["Experiment.algorithm"]


def test_the_server_takes_nothing_malformed_and_nothing_of_another_protocol():
    registrar = Registrar({})
    good = json.loads(encoded())
    changes = [{"protocol": 1}, {"spaces": {"main": 3}}, {"save_period": "often"}, {"runtime": {"unknown": 1}}]
    for data in (b"{", b"[]", b"", b'{"format": 1}', *(json.dumps(good | one).encode() for one in changes)):
        registrar.receive(data)
    assert "needs the env's spaces" in registrar.about()["waiting"]
    with pytest.raises(Ended, match="no role has come"):
        registrar.wait(Stop(), timeout=0)


def test_a_role_with_the_servers_flags_wins_over_an_earlier_one():
    registrar = Registrar(FLAGS)
    for data in (encoded("DQN.capacity = 800"), encoded(), encoded("DQN.capacity = 1600")):
        registrar.receive(data)
    assert registrar.wait(Stop()).flags == FLAGS


def test_without_such_a_role_the_closest_wins_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(server, "_OTHER_FLAGS_SECONDS", 0)
    registrar = Registrar(FLAGS)
    registrar.receive(encoded("Experiment.num_envs = 4", "Experiment.seed = 1"))
    registrar.receive(encoded("Experiment.num_envs = 3"))
    registrar.wait(Stop())
    assert "Experiment.num_envs is 3 here and 2 for this server" in caplog.text


def test_a_server_without_flags_takes_the_first_role():
    registrar = Registrar({})
    registrar.receive(encoded("DQN.capacity = 800"))
    registrar.receive(encoded())
    assert registrar.wait(Stop()).settings["DQN.capacity"] == "800"


def test_a_server_keeps_the_runtime_values_of_its_own_flags():
    registrar = Registrar(flags_by_name([], [*SMALL_DQN, "Runtime.linger_seconds=5"]))
    registrar.receive(encoded())
    assert registrar.wait(Stop()).runtime.linger_seconds == 5


def test_a_roles_own_runtime_flags_neither_delay_the_server_nor_apply_to_it(caplog):
    own = ["Runtime.learner_gpus = 0", "Runtime.prometheus_port = 9400", "Runtime.snapshot_replay = False"]
    registrar = Registrar(FLAGS)
    registrar.receive(encoded(*own))
    runtime = registrar.wait(Stop()).runtime
    assert runtime.snapshot_replay
    assert runtime.prometheus_port is None
    assert "no role has this server's gin flags" not in caplog.text
    assert Registration.decode(encoded("Runtime.table_format = 'columns'")).other_flags(FLAGS)


@contextlib.contextmanager
def waiting_server(run_spec, flags, root):
    """Yields a server that has no tables, and the connection of a role with this config and these flags."""
    registrar = Registrar(FLAGS)
    with (
        contextlib.closing(Gateway([ports.reserve()], "test", registrar.about, registrar.receive)) as gateway,
        contextlib.closing(Connection(f"127.0.0.1:{gateway.port}")) as connection,
    ):
        register([connection], run_spec, root, flags)
        yield registrar, connection


def test_a_role_whose_flags_contradict_the_servers_is_refused_and_names_the_field(tmp_path):
    other = "DQN.sequence_length=8"
    with waiting_server(spec_of(other), flags_by_name([], [*SMALL_DQN, other]), tmp_path) as (registrar, connection):
        with pytest.raises(ConfigError, match=r"DQN\.sequence_length is 8 here and 16 there"):
            connection.info(PATIENCE)
        registrar.receive(connection.dialer.registration)
        assert "waiting" in registrar.about()


def test_a_role_registers_as_it_connects(tmp_path):
    with waiting_server(spec_of(), FLAGS, tmp_path) as (registrar, connection):
        with pytest.raises(NotStarted):
            connection.info(PATIENCE)
        assert registrar.wait(Stop(), PATIENCE).flags == FLAGS


def test_an_eval_with_an_env_of_its_own_registers_nothing(tmp_path):
    with waiting_server(dataclasses.replace(spec_of(), has_eval_env=True), FLAGS, tmp_path) as (_, connection):
        assert connection.dialer.registration == b""


def test_a_role_that_disagrees_with_a_running_server_names_the_field(tmp_path):
    with serving_run(spec_of(), tmp_path) as connection:
        eventually(lambda: connection.newest(tables.CONFIG))
        Link(connection, spec_of("Experiment.num_envs = 5")).watch(0)
        with pytest.raises(ConfigError, match=r"DQN\.gamma is 0\.5 here and 0\.0 there"):
            Link(connection, spec_of("DQN.gamma = 0.5")).watch(0)
        other_code = spec_of()
        other_code.policies["main"].layout.digest = "other"
        with pytest.raises(ConfigError, match="the item layout of main is other here"):
            Link(connection, other_code).watch(0)


@pytest.mark.parametrize(
    ("bindings", "size"),
    [
        (["DQN.capacity = 800"], 1),
        (["Experiment.wrappers = []"], 1),
        (["Experiment.env_arguments = {'max_episode_steps': 5}"], 0),
    ],
    ids=["capacity", "default", "env"],
)
def test_a_server_resumes_with_its_experience_unless_the_env_has_changed(tmp_path, caplog, bindings, size):
    run_spec = spec_of()
    with serving_run(run_spec, tmp_path) as connection:
        put(connection, EPISODES, bytes(run_spec.policies["main"].layout.item_bytes))
    with serving_run(spec_of(*bindings), tmp_path) as connection:
        assert connection.table(EPISODES).size == size
    assert ("are from another env (Experiment.env_arguments" in caplog.text) == (size == 0)


REPORT_MODULES = """
import json, os, sys, threading
from distrl.cli import roles

def report():
    sys.stdin.read()
    print(json.dumps([*sys.modules]), flush=True)
    os._exit(0)

threading.Thread(target=report).start()
roles.replay()
"""


def test_the_server_opens_no_gin_file_and_imports_no_config_algorithm_or_env(tmp_path):
    port = free_port()
    command = [sys.executable, "-c", REPORT_MODULES, f"--port={port}", "--gin_file=absent.gin"]
    with (
        subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
        contextlib.closing(Connection(f"127.0.0.1:{port}")) as connection,
    ):
        register([connection], spec_of(), tmp_path, {})
        eventually(lambda: connection.newest(tables.STATUS))
        modules = set(json.loads(process.communicate(timeout=PATIENCE)[0]))
    assert (tmp_path / "runs" / "absent" / "replay").is_dir()
    packages = ("algorithms", "config", "datasets", "envs", "learning", "networks", "population")
    assert not modules & {"gin", "gymnasium", "tensorflow", *(f"distrl.{name}" for name in packages)}
