"""What an outside program writes is checked against the table's signature, and stored as the learner reads it."""

import contextlib
import threading

import numpy as np
import pytest
import tensorflow as tf

import distrl
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core.types import MID, UNKNOWN, Trajectory
from distrl.replay import messages
from distrl.replay.readers import BatchReader, Mailbox
from distrl.replay.reverb.client import Connection
from tests.ports import registered, serving_specs
from tests.replay.helpers import PATIENCE, drain, eventually, queue

SAC = ["SAC.sequence_length = 2", "SAC.batch_size = 2", "SAC.fused_updates = 1", "SAC.warmup_steps = 0"]


def row(observation=(1.0,), action=(17.5,), info=()):
    return Trajectory(np.int32(MID), observation, np.array(action), info, np.int32(MID), np.float64(1), np.float32(1))


@contextlib.contextmanager
def live(folder, preset, env, *bindings):
    """A run's tables. Yields its policy's spec and a connection."""
    with own_gin_state():
        config = read_config([preset], [f"Experiment.env = 'tests.toy_envs:{env}'", *bindings])
        run_spec = make_run_spec(config)
    with serving_specs(registered(run_spec).table_specs(), folder) as connection:
        yield run_spec.policies["main"], connection


@pytest.mark.parametrize("table_format", ["packed", "columns"])
def test_the_learner_gets_an_outsiders_steps_in_its_own_units_and_counts_them(tmp_path, table_format):
    with live(tmp_path, "sac", "Dial-v0", *SAC, f"Runtime.table_format = '{table_format}'") as (spec, connection):
        reader = BatchReader([connection], ["episodes/main"], spec.replay, spec.layout, threading.Event())
        reports = Mailbox(connection, "reports/main", messages.decode)
        observer = distrl.SequenceObserver(connection.address, "episodes/main", 2)
        for _ in range(5):
            observer(row(np.ones(1), info={"extra": np.int32(3)}))
        items = eventually(reader.poll).items
        assert eventually(reports.take)[0].env_steps == 2
        for part in (observer, reader, reports):
            part.close()
    assert (items.action.ravel().tolist(), items.observation.dtype) == ([0.5] * 3, np.float32)
    assert {name: set(x.ravel()) for name, x in items.policy_info.items()} == {
        "generation": {UNKNOWN},
        "version": {UNKNOWN},
    }


@pytest.mark.parametrize(
    ("length", "given", "words"),
    [
        (3, row(np.ones(1), 1), r"step_type has shape \(3,\), but an item's has \(4,\)"),
        (2, row(np.ones(2), 1), r"observation has shape \(3, 1\), but an item's has \(3, 2\)"),
        (2, row({"x": np.ones(1)}, 1), "it needs observation, but the rows have only .*observation/x"),
        (2, row(np.ones(1), 0.5), "action is int32, but the rows' is float64"),
        (2, row(np.ones(1), 2), "an action lies outside"),
    ],
)
def test_a_row_that_does_not_fit_a_run_is_refused_by_field(tmp_path, length, given, words):
    with live(tmp_path, "dqn", "Sign-v0", "DQN.sequence_length = 2") as (_, connection):
        observer = distrl.SequenceObserver(connection.address, "episodes/main", length)
        for _ in range(length):
            observer(given)
        with pytest.raises(distrl.ConfigError, match=words):
            observer(given)
        observer.close()
        assert connection.info().tables["episodes/main"].size == 0


def test_fields_of_one_shape_under_other_names_are_refused(start_server, closing):
    def signature(*names):
        specs = row(dict.fromkeys(names, np.float32(0)), np.int32(0))._replace(reward=np.float32(0))
        return tf.nest.map_structure(lambda leaf: tf.TensorSpec((2,), leaf.dtype), specs)

    address = start_server(queue(signature=signature("a", "b"))).address
    fitting, other = (distrl.SequenceObserver(address, "items", 1) for _ in range(2))
    for _ in range(2):
        fitting(row({"b": 2.0, "a": 1.0}, 0))
    fitting.flush(PATIENCE)
    (item,) = drain(closing(Connection(address)))
    assert np.frombuffer(item, np.float32)[2:6].tolist() == [1, 1, 2, 2]
    other(row({"a": 1.0, "c": 2.0}, 0))
    with pytest.raises(distrl.ConfigError, match="it has no observation/c"):
        other(row({"a": 1.0, "c": 2.0}, 0))
    for observer in (fitting, other):
        observer._writer.close()
