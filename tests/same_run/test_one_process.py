"""`Runtime.one_process` on TensorFlow. `tests/with_torch/test_one_process.py` has every algorithm on torch."""

import functools
import json
import logging
import os
import random
import shutil
import signal
import sys
import threading
import tracemalloc

import gymnasium
import numpy as np
import pytest

import distrl
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core.lazy import tf
from distrl.monitoring.link import registration_of
from distrl.monitoring.metrics import read_rows
from distrl.replay.memory import MemoryTables
from distrl.saving.checkpoints import Checkpoints
from distrl.testing.bench import Bench
from tests.cluster import CHECKOUT, SCRIPTS, as_flags
from tests.library.helpers import PRELUDE, command
from tests.same_run.cases import CASES, DQN, DRIFT, Drift, bits_of, check_repeats, train, untimed

HERE = distrl.Runtime(one_process=True)
RANDOM = "Experiment.algorithm = @Random()"
SMALL = {"hidden_sizes": [8], "batch_size": 64, "sequence_length": 8, "epochs": 1, "minibatches": 1}


@pytest.mark.parametrize("case", ["dqn", pytest.param("ppo", marks=pytest.mark.slow)])
def test_a_seed_gives_the_same_bits_whatever_the_clock_does(case, tmp_path):
    check_repeats(tmp_path, case)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["impala", "sac", "dreamer", "bc", "iql"])
def test_every_other_algorithm_repeats_too(case, tmp_path):
    check_repeats(tmp_path, case)


@pytest.mark.slow
def test_a_run_goes_to_a_cluster_and_back_with_its_replay(tmp_path):
    root = tmp_path / "run"
    run = functools.partial(command, tmp_path, SCRIPTS / "distrl", "run", "--root_dir=run", *as_flags(*DRIFT, *DQN))
    run("--one_process")
    alone = {path.relative_to(root).parts[:2] for path in root.rglob("*")}
    run("--steps=2400")
    together = {path.relative_to(root).parts[:2] for path in root.rglob("*")}
    assert {parts[0] for parts in together - alone} <= {"logs", "configs"}
    run("--steps=3600", "--one_process")
    summary = json.loads((root / "summary.json").read_text())
    restored = [
        int((root / "logs" / log).read_text().rpartition("restoring ")[2].split()[0])
        for log in ("replay.log", "run.log")
    ]
    assert 1200 / 8 <= restored[0] < 2400 / 8 <= restored[1]
    assert (summary["status"], summary["env_steps"] >= 3600) == ("finished", True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whole", "pieces"])
def test_stored_snapshots_open_in_one_process(name, tmp_path):
    root = shutil.copytree(CHECKOUT / "tests/formats/v2" / name, tmp_path / name)
    steps = Checkpoints(root, "main").latest().clock.env_steps
    distrl.run(root / "config.gin", ["Runtime.one_process = True", f"Experiment.max_env_steps = {steps + 100}"], root)
    assert int((root / "logs/run.log").read_text().rpartition("restoring ")[2].split()[0]) > 0


def test_a_million_steps_of_cartpole_take_less_than_100_mb(tmp_path):
    with own_gin_state():
        run_spec = make_run_spec(read_config(["dqn.gin"], ["Experiment.env = 'CartPole-v1'", "DQN.prioritized = 0.5"]))
    spec = run_spec.policies["main"]
    specs = registration_of(run_spec, tmp_path, {}).table_specs()
    tables = MemoryTables([one._replace(limits=type(one.limits)()) for one in specs], tmp_path)
    writer = tables.writer("episodes/main", ["episodes/main/prioritized"])
    noise = np.random.default_rng(0).integers(256, size=(1000, spec.layout.item_bytes), dtype=np.uint8)  # At worst.
    tracemalloc.start()
    writer.write([noise])
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert tables.table("episodes/main").size == 1000
    assert size / (1000 * spec.replay.steps_per_item) < 100


def test_eval_leaves_the_collectors_random_numbers_alone(tmp_path):
    def collected(name, *bindings):
        train(tmp_path / name, RANDOM, *bindings)
        return [row.get("collect/return_mean") for row in read_rows(tmp_path / name / "train/metrics.jsonl")]

    assert collected("often") == collected("once", "Experiment.eval_period = 10_000")


class Careless(Drift):
    """Its reset drops the seed."""

    def __init__(self):
        super().__init__()
        self._own = random.Random()

    def reset(self, *, seed=None, options=None):
        self._left = self.np_random.integers(5, 15)
        return self._observe(), {}

    def _observe(self):
        self._numbers = self.observation_space.sample() * np.float32(self._own.random())
        return self._numbers


def test_an_env_that_ignores_its_seed_repeats_too(tmp_path):
    for name in "ab":
        train(tmp_path / name, RANDOM, f"Experiment.env = '{__name__}:Careless'")
    assert bits_of(tmp_path / "a") == bits_of(tmp_path / "b")


def test_the_callers_process_is_left_as_it_was(tmp_path):
    def state():
        logger = logging.getLogger("distrl")
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        generators = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
        return (
            generators,
            dict(os.environ),
            list(logger.handlers),
            logger.propagate,
            logger.level,
            threading.excepthook,
            handlers,
        )

    before = state()
    train(tmp_path, RANDOM)
    assert state() == before


class Curriculum(distrl.Callback):
    def __init__(self):
        self.calls = []

    def on_train(self, row):
        self.calls.append((untimed(row), threading.current_thread()))
        self.set_env_parameters(spread=1 + len(self.calls) / 100)

    def on_eval(self, row):
        return row["env_steps"] >= 600

    def on_end(self, summary):
        self.summary = summary


def test_callbacks_run_in_the_callers_thread_and_act_at_once(tmp_path):
    summary = train(tmp_path, RANDOM, "Experiment.env_parameters = {'spread': 1.0}", callbacks=[call := Curriculum()])
    rows, threads = zip(*call.calls, strict=True)
    assert list(rows) == bits_of(tmp_path)["train"]
    assert set(threads) == {threading.current_thread()}
    assert rows[-1]["env_parameters/spread"] > 1
    assert call.summary == summary
    assert summary["env_steps"] < 1200


class Failing(Drift):
    steps = 0

    def step(self, action):
        Failing.steps += 1
        return super().step(action) if Failing.steps < Failing.last else 1 / 0


@pytest.mark.parametrize("last", [1, 400])
def test_an_envs_error_is_raised_as_it_is_after_a_save(last, tmp_path):
    Failing.steps, Failing.last = 0, last
    with pytest.raises(ZeroDivisionError) as raised:
        train(tmp_path, RANDOM, f"Experiment.env = '{__name__}:Failing'", "Experiment.num_eval_envs = 0")
    assert raised.traceback[-1].name == "step"
    if last > 1:
        assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"
        assert Checkpoints(tmp_path, "main").latest().clock.env_steps > 0


class Interrupting(Drift):
    def step(self, action):
        if random.random() < 0.002:
            signal.raise_signal(signal.SIGINT)
        return super().step(action)


def test_ctrl_c_saves_and_returns(tmp_path):
    bindings = f"Experiment.env = '{__name__}:Interrupting'", "Experiment.max_env_steps = None"
    assert train(tmp_path, RANDOM, *bindings, "Experiment.num_eval_envs = 0")["status"] == "interrupted"


def interrupted_at_once():
    signal.raise_signal(signal.SIGINT)
    return Drift()


def test_ctrl_c_before_the_first_step_is_an_interruption_too(tmp_path):
    bindings = f"Experiment.env = '{__name__}:interrupted_at_once'", "Experiment.num_envs = 1"
    assert train(tmp_path, RANDOM, *bindings, "Experiment.num_eval_envs = 0")["status"] == "interrupted"


class Journal(gymnasium.Wrapper):
    """Notes how each episode began, and whether it ended."""

    def __init__(self):
        super().__init__(gymnasium.wrappers.TransformReward(Drift(), lambda reward: 100.0))
        self.episodes, self.is_closed = [], False

    def reset(self, *, seed=None, options=None):
        self.episodes.append({"seed": seed, "ended": False})
        return super().reset(seed=seed)

    def step(self, action):
        assert not self.episodes[-1]["ended"]
        result = super().step(action)
        self.episodes[-1]["ended"] = result[2]
        return result

    def close(self):
        self.is_closed = True


def test_an_instance_has_no_eval_and_is_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = Journal()
    summaries = [distrl.train(env, distrl.Random(), steps=200, runtime=HERE) for _ in range(2)]
    assert [(summary["return_of"], summary["return_mean"] < 0) for summary in summaries] == [("collectors", True)] * 2
    assert len(list(tmp_path.glob("runs/*/summary.json"))) == 2  # Nothing says that it is still the same task.
    assert not env.is_closed
    assert not {"step", "reset", "close"} & {name for layer in (env, env.env, env.unwrapped) for name in vars(layer)}


def test_eval_shares_an_instance_and_its_steps_stay_out_of_the_collectors_episodes(tmp_path):
    env = Journal()
    arguments = {"eval_env": env, "eval_period": 1, "eval_episodes": 1, "record": ["collect"], "root_dir": tmp_path}
    summary = distrl.train(env, distrl.Random(), steps=2000, runtime=HERE, **arguments)
    evals = read_rows(tmp_path / "eval/metrics.jsonl")
    assert len(evals) > 2
    assert summary["return_mean"] == evals[-1]["return_mean"] < 0
    assert sum(one["ended"] and one["seed"] is None for one in env.episodes) >= len(evals) - 2
    resumed = distrl.train(env, distrl.Random(), steps=3000, runtime=HERE, **arguments)
    assert resumed["env_steps"] >= 3000


def test_eval_can_have_an_instance_of_its_own(tmp_path):
    ours, evals = Journal(), Journal()
    summary = distrl.train(ours, distrl.Random(), steps=200, runtime=HERE, eval_env=evals, root_dir=tmp_path)
    assert "return_of" not in summary
    assert sum(one["ended"] for one in evals.episodes) >= 10


def test_a_run_on_an_instance_resumes_under_its_id(tmp_path):
    for env, steps in ((gymnasium.make("CartPole-v1"), 100), ("CartPole-v1", 2000)):
        summary = distrl.train(env, distrl.Random(), steps=steps, runtime=HERE, root_dir=tmp_path)
    assert summary["env_steps"] >= 2000


ONLY = Drift()


@pytest.mark.parametrize(
    ("env", "arguments", "words"),
    [
        (ONLY, {"runtime": None}, r"runtime=distrl.Runtime\(one_process=True\)"),
        (ONLY, {"num_envs": 4}, "the env instance has 1"),
        (ONLY, {"num_collectors": 2}, "would step the same env"),
        (ONLY, {"num_eval_envs": 1}, "Add eval_env=env"),
        (ONLY, {"vectorization": "subprocess"}, "vectorization is for envs that distrl makes"),
        (gymnasium.vector.SyncVectorEnv([lambda: ONLY]), {"eval_env": ONLY}, "would step the same env"),
        (lambda: ONLY, {"num_envs": 1}, "pass distrl.train the instance itself"),
        (Drift, {"num_learners": 2}, "has one learner"),
        (Drift, {"eval_env": "CartPole-v1"}, "eval_env has other spaces"),
        (distrl.External(ONLY.observation_space, ONLY.action_space), {}, "clients need a collector"),
    ],
)
def test_what_one_process_cannot_do_is_refused(env, arguments, words, tmp_path):
    with pytest.raises(distrl.ConfigError, match=words):
        distrl.train(env, distrl.Random(), steps=100, root_dir=tmp_path / "run", **{"runtime": HERE} | arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_eager_updates_give_a_loss_real_values(tmp_path):
    seen = []

    class Learner(distrl.algorithms.ppo.PPOLearner):
        def loss(self, *arguments, **keywords):
            terms = super().loss(*arguments, **keywords)
            seen.append(terms["loss"].numpy())
            return terms

    class Watched(distrl.PPO):
        def learner(self, policy, seed):
            return Learner(self, policy, seed)

    tf.config.run_functions_eagerly(True)
    try:
        summary = distrl.train(Drift, Watched(**SMALL), steps=200, num_envs=2, root_dir=tmp_path, runtime=HERE)
    finally:
        tf.config.run_functions_eagerly(False)
    assert len(seen) == summary["train_steps"] > 1
    assert np.isfinite(seen).all()


@pytest.mark.slow
def test_a_keras_layer_gets_real_values_too_and_trains_as_it_does_when_traced():
    seen = []

    def layer():
        keras = tf.keras.layers
        watch = keras.Lambda(lambda x: seen.append(tf.executing_eagerly()) or x)
        dense = keras.Dense(4, activation="tanh", kernel_regularizer="l2")
        return tf.keras.Sequential([watch, dense, keras.BatchNormalization(), keras.Dense(4)])

    ppo = distrl.PPO(**SMALL, encoders={"observation": distrl.networks.KerasEncoder(layer)})
    traced, eager = Bench(ppo, Drift), Bench(ppo, Drift)
    items = traced.collect()
    traced.learner.update(items, traced.clock, traced.hyper)
    seen.clear()
    tf.config.run_functions_eagerly(True)
    try:
        eager.learner.update(items, traced.clock, traced.hyper)
    finally:
        tf.config.run_functions_eagerly(False)
    assert seen[-1]  # Keras itself may first trace a Sequential, to find its shapes.
    for name, array in traced.learner.state().items():
        np.testing.assert_allclose(eager.learner.state()[name], array, atol=1e-5, err_msg=name)


STOPPING = """
class Stopping(Sign):
    def step(self, action):
        secret = 6 * 7
        STOP
        return super().step(action)

distrl.train(Stopping, distrl.Random(), steps=100, root_dir="run", runtime=distrl.Runtime(one_process=HERE))
"""


def test_a_breakpoint_in_an_env_opens_the_debugger(tmp_path):
    script = PRELUDE + STOPPING.replace("STOP", "breakpoint()").replace("HERE", "True")
    typed = "p secret + 1\nimport sys; sys.breakpointhook = lambda: None\nc\n"
    assert "(Pdb) 43" in command(tmp_path, sys.executable, "-c", script, input=typed).stdout
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "finished"


@pytest.mark.parametrize("stop", ["breakpoint()", pytest.param("import pdb; pdb.set_trace()", marks=pytest.mark.slow)])
def test_a_breakpoint_in_a_role_names_the_setting(stop, tmp_path):
    script = PRELUDE + STOPPING.replace("STOP", stop).replace("HERE", "False")
    last_line = command(tmp_path, sys.executable, "-c", script, code=1).stderr.splitlines()[-1]
    assert "ConfigError" in last_line
    assert "Set Runtime.one_process" in last_line


@pytest.mark.slow
def test_a_config_that_a_script_has_written_brings_its_changes_of_modules(tmp_path):
    (tmp_path / "knobs.py").write_text(f"{PRELUDE}\nPAY = 1\ndef make():\n    return Sign(PAY)")
    script = "import distrl, knobs; knobs.PAY = 100; distrl.train('knobs:make', distrl.Random(), steps=50, **ARGUMENTS)"
    arguments = "dict(root_dir='first', runtime=distrl.Runtime(one_process=True))"
    command(tmp_path, sys.executable, "-c", script.replace("ARGUMENTS", arguments))
    command(tmp_path, SCRIPTS / "distrl", "run", "--gin_file=first/config.gin", "--root_dir=second")
    assert bits_of(tmp_path / "first") == bits_of(tmp_path / "second")
    assert bits_of(tmp_path / "second")["eval"][-1]["return_mean"] > 100


class Dividing(Drift):
    def __init__(self, size):
        super().__init__()
        self._size = size

    def step(self, action):
        return super().step(action if self._size else 1 / 0)


@pytest.mark.slow
def test_a_sweep_runs_in_the_callers_thread(tmp_path):
    threads = set()

    def make():
        threads.add(threading.current_thread())
        return Drift()

    arguments = {"steps": 200, "num_envs": 2, "root_dir": tmp_path, "runtime": HERE}
    with pytest.raises(distrl.ConfigError, match="one run at a time"):
        distrl.sweep(make, distrl.PPO(**SMALL), seeds=2, jobs=2, **arguments)
    rows = distrl.sweep(make, distrl.PPO(**SMALL), vary={"PPO.gamma": [0.0, 0.9]}, **arguments)
    assert [row["status"] for row in rows] == ["finished"] * 2
    assert threads == {threading.current_thread()}
    arguments |= {"root_dir": tmp_path / "failing", "vary": {"Experiment.env_arguments": [{"size": 0}, {"size": 1}]}}
    rows = distrl.sweep(Dividing, distrl.Random(), **arguments)
    assert [row["status"] for row in rows] == ["finished", "failed"]


@pytest.mark.parametrize(
    "words", [["distrl-collect", "--server=localhost:1"], ["distrl", "k8s", "--image=ours"], ["distrl", "slurm"]]
)
def test_commands_for_clusters_refuse_the_setting(words, tmp_path):
    flags = as_flags(*DRIFT, *CASES["ppo"], "Runtime.one_process = True")
    assert "Set it to False" in command(tmp_path, SCRIPTS / words[0], *words[1:], *flags, code=2).stderr
