"""Recording, prefilling, the held-out loss and percentiles, alone and together in a run."""

import contextlib
import copy
import json
import resource
import time

import gin
import numpy as np
import pytest

from distrl.acting.recorder import Recorder
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import read_config
from distrl.core import nests
from distrl.core.algorithm import Clock
from distrl.core.errors import ConfigError, NotSaved
from distrl.core.types import LAST, Trajectory, steps_of
from distrl.replay.observers import held_out_observer
from distrl.replay.reverb.client import Connection
from distrl.roles.replay.experience import Prefill
from distrl.roles.train.diagnostics import dry_update, observation_percentiles
from distrl.system.stop import Stop
from tests.cluster import SMALL_DQN
from tests.in_process import run_in_process
from tests.ports import free_port, registered, serving_run
from tests.replay.test_recordings import load, record

pytestmark = pytest.mark.slow


def run_spec_of(*bindings, preset="dqn.gin", env="CartPole-v1"):
    try:
        return make_run_spec(read_config([preset], [f"Experiment.env = '{env}'", *bindings]))
    finally:
        gin.clear_config()


def policy_spec_of(*bindings, **keywords):
    return run_spec_of(*bindings, **keywords).policies["main"]


def prefill_of(path, *bindings, **keywords):
    return Prefill(registered(run_spec_of(f"Experiment.prefill = '{path}'", *bindings, **keywords)), "main", Stop())


def items_of(path, *bindings, **keywords):
    prefill = prefill_of(path, *bindings, **keywords)
    layout = prefill.policy_with_room().layout
    return layout.unpack(layout.pack(nests.concatenate(list(prefill.items()))))[0]


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    return folder, record(folder, steps=300, length=16)


@pytest.mark.parametrize("bindings", [["DQN.sequence_length = 5"], [], ["DQN.lstm_size = 4", "DQN.burn_in = 0"]])
def test_prefill_recuts_every_step_once_with_its_true_successor(cartpole, bindings):
    items = items_of(cartpole[0], *bindings)
    before, after = items.observation[:, :-1][steps_of(items)], items.observation[:, 1:][steps_of(items)]
    assert sorted(before.tolist()) == sorted(cartpole[1].tolist())
    np.testing.assert_allclose(after[:, 0], before[:, 0] + 0.02 * before[:, 1], atol=1e-6)


@pytest.mark.parametrize(("capacity", "size"), [(10_000, range(19, 22)), (160, [10])])
def test_prefill_passes_the_rate_limiter_and_earns_no_samples(cartpole, tmp_path, capacity, size):
    bindings = ("DQN.sequence_length = 16", "DQN.warmup_steps = 16", f"DQN.capacity = {capacity}")
    with serving_run(run_spec_of(f"Experiment.prefill = '{cartpole[0]}'", *bindings), tmp_path) as connection:
        table = connection.info().tables["episodes/main"]
        assert table.size == table.inserts
        assert table.size in size
        assert connection.newest("episodes/main") is None


def test_prefill_takes_a_lone_observers_actions_as_the_envs_own(tmp_path):
    record(tmp_path, env="Pendulum-v1", action=np.ones(1, np.float32))
    assert (items_of(tmp_path, preset="sac.gin", env="Pendulum-v1").action == 0.5).all()


def test_prefill_refuses_other_spaces_and_on_policy_algorithms(cartpole):
    with pytest.raises(ConfigError, match=r"shape of observation is \(6,\) here and \(4,\) in the recording"):
        prefill_of(cartpole[0], env="Acrobot-v1")
    with pytest.raises(ConfigError, match="PPO is on-policy"):
        policy_spec_of("Experiment.prefill = 'anywhere'", preset="ppo.gin")


def test_the_held_out_loss_counts_old_steps_and_leaves_the_learner_as_it_was(cartpole):
    bindings = ("PPO.sequence_length = 16", "PPO.batch_size = 512", "PPO.normalize_observations = True")
    own = policy_spec_of(*bindings, preset="ppo.gin")
    items = items_of(cartpole[0], "DQN.sequence_length = 16")
    items = items._replace(policy_info=items.policy_info | {"log_prob": items.reward * 0})
    learner = own.algorithm.learner(own.policy, 0)
    before = copy.deepcopy(learner.state())
    update = dry_update(learner, items, Clock(version=99, generation=3), own.algorithm.hyperparameters(0, None))
    assert update.metrics["loss/value"] > 0
    np.testing.assert_equal(learner.state(), before)


def test_eval_drops_held_out_items_while_the_server_is_away():
    own = policy_spec_of("DQN.sequence_length = 4")
    row = own.layout.unpack([bytes(own.layout.item_bytes)])[0]
    row = Trajectory(*({k: v[:, 0] for k, v in x.items()} if isinstance(x, dict) else x[:, 0] for x in row))
    with contextlib.closing(Connection(f"127.0.0.1:{free_port()}")) as connection:
        writer, started = held_out_observer(connection, "main", own.replay.holding_out(12)), time.monotonic()
        for _ in range(100):
            writer(row._replace(step_type=row.step_type + 1))
    assert time.monotonic() - started < 5
    assert writer._writer.pending == 3


def test_percentiles_cover_float_leaves_and_valid_rows_in_a_bounded_number_of_tags():
    step_type = np.array([[0, 1, LAST, 0, 1]])
    values = np.array([[1, 2, 1e9, 3, 1e9]], np.float32)
    observation = {"a": np.stack([values, -values], -1), "b": values[..., None] * np.ones(500), "c": step_type}
    found = observation_percentiles(Trajectory(step_type, observation, *[()] * 5))
    medians = {name: value for name, value in found.items() if name.endswith("p50")}
    assert medians == {"observation/a/0/p50": 2, "observation/a/1/p50": -2, "observation/b/p50": 2}
    assert max(found.values()) <= 3
    assert len(observation_percentiles(Trajectory(step_type, (values,) * 100, *[()] * 5))) == 160


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def feed(recorder, rewards):
    kind, zeros = np.ones(1, np.int32), np.zeros((1, 4), np.float32)
    for reward in np.float32(rewards):
        recorder(Trajectory(kind, zeros, kind, {}, kind, reward[None], zeros[:, 0]))


def test_steps_wait_while_the_disk_is_full_and_none_is_lost(tmp_path):
    recorder = Recorder(tmp_path, policy_spec_of(), "collect-0")
    for part, disk in enumerate([full_disk, contextlib.nullcontext, full_disk]):
        with disk():
            feed(recorder, range(128 * part, 128 * (part + 1)))
    with full_disk(), pytest.raises(NotSaved, match="last 2 windows"):
        recorder.close()
    recorder.close()
    assert load(tmp_path).reward[:, :-1].ravel().tolist() == list(range(320))


def test_a_recorder_stops_if_too_much_waits_or_its_folder_can_never_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr("distrl.acting.recorder._MOST_WAITING_BYTES", 5000)
    own = policy_spec_of()
    with full_disk(), pytest.raises(NotSaved):
        feed(Recorder(tmp_path, own, "eval"), range(500))
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="Cannot record"):
        feed(Recorder(tmp_path / "file", own, "eval"), range(100))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    earlier = tmp_path_factory.mktemp("earlier")
    record(earlier, steps=600, length=16, env="tests.toy_envs:Sign-v0")
    return run_in_process(
        tmp_path_factory.mktemp("run"),
        *SMALL_DQN,
        "Experiment.record = ['collect', 'eval']",
        f"Experiment.prefill = '{earlier}'",
        "Experiment.max_env_steps = 2000",
        "Experiment.held_out_steps = 100",
        "Runtime.observation_percentiles = True",
    )


def test_a_run_starts_from_its_prefill_and_reports_held_out_losses_and_percentiles(run):
    assert "prefilled episodes/main" in run.output
    assert any("held_out/loss/q" in row for row in run.train_rows)
    assert {row["observation/p99"] for row in run.train_rows if "observation/p99" in row} == {1}


def test_a_run_records_every_step_and_another_run_can_start_from_them(run):
    folder = run.root / "recordings"
    collected, evaluated = (load(next(folder.rglob(f"{role}-*.tfrecord"))) for role in ("collect", "eval"))
    assert steps_of(collected).sum() >= run.summary["env_steps"]
    assert steps_of(evaluated).sum() == 10 * len(run.eval_rows)
    manifests = [json.loads(path.read_text()) for path in folder.rglob("*.json")]
    assert sorted(one["windows"] for one in manifests) == sorted([len(collected.reward), len(evaluated.reward)])
    assert prefill_of(folder, env="tests.toy_envs:Sign-v0").count > 60
    with pytest.raises(ConfigError, match="observation/shape is 4 here and 1 in the recording"):
        prefill_of(folder)
