"""`Runtime.repeatable`, with a real server and envs that sleep at random."""

import signal

import pytest

import distrl
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.launch.plan import Address, Counts, plan
from distrl.replay import tables
from distrl.replay.memory import MemoryTables
from distrl.replay.registration import TableSpec
from distrl.roles import repeatable
from tests.cluster import as_flags
from tests.same_run.cases import DQN, DRIFT, IMPALA, PBT, PPO, bits_of, untimed

REPEATABLE = [*DRIFT, "Runtime.repeatable = True", "Experiment.max_env_steps = 3000"]
SLEEPY = "Experiment.env_arguments = {'longest_sleep': 0.02}"


class Curriculum(distrl.Callback):
    def __init__(self):
        self.rows = []

    def on_train(self, row):
        self.rows.append(untimed(row))
        self.set_env_parameters(spread=1 + len(self.rows) / 100)

    def on_eval(self, row):
        self.rows.append(untimed(row))
        return row["env_steps"] >= 2000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bindings", "collectors"),
    [([*IMPALA, "Experiment.vectorization = 'subprocess'"], 2), ([*PPO, *PBT, "Experiment.max_env_steps = 1500"], 2)],
    ids=["impala", "population"],
)
def test_a_seed_gives_the_same_bits_however_the_envs_sleep(bindings, collectors, tmp_path):
    for name in "ab":
        distrl.run([], [*REPEATABLE, SLEEPY, *bindings], tmp_path / name, num_collectors=collectors)
    assert bits_of(tmp_path / "a") == bits_of(tmp_path / "b")


@pytest.mark.slow
def test_callbacks_come_and_act_at_the_same_steps(tmp_path):
    calls = [Curriculum(), Curriculum()]
    bindings = [*REPEATABLE, *PPO, "Experiment.env_parameters = {'spread': 1.0}"]
    summary = distrl.run([], [*bindings, SLEEPY], tmp_path / "a", num_collectors=3, callbacks=calls[:1])
    distrl.run([], bindings, tmp_path / "b", num_collectors=3, callbacks=calls[1:])
    bits = bits_of(tmp_path / "a")
    assert bits == bits_of(tmp_path / "b")
    assert calls[0].rows == calls[1].rows
    assert len(calls[0].rows) == len(bits["train"]) + len(bits["eval"])
    assert 2000 < summary["env_steps"] < 3000
    assert [row["env_steps"] // 300 for row in bits["eval"][:7]] == list(range(7))


@pytest.mark.slow
def test_a_role_that_dies_ends_the_run_which_can_then_resume(make_cluster):
    with make_cluster(*as_flags(*REPEATABLE, *PPO, SLEEPY), "--num_collectors=2") as cluster:
        run = cluster.run("--steps=1e9")
        cluster.wait_until(lambda: len(run.eval_rows) > 1, "an eval")
        run.role("collect-1").send_signal(signal.SIGKILL)
        cluster.wait(run)
        assert (run.exit_code, "no role restarts alone" in run.output) == (1, True)
        resumed = cluster.run(f"--steps={run.summary['env_steps'] + 500}")
        cluster.wait(resumed)
        assert (resumed.exit_code, "Resuming" in resumed.output) == (0, True)


@pytest.mark.slow
def test_roles_started_by_hand_notice_a_restart_and_a_collector_too_many(make_cluster):
    with make_cluster(*as_flags(*REPEATABLE, *PPO, SLEEPY, "Experiment.num_eval_envs = 0"), "--steps=1e9") as cluster:
        cluster.start("replay")
        learner, collector = cluster.start("train"), cluster.start("collect", "--task=0")
        cluster.wait_until(lambda: learner.train_rows, "an update")
        collector.send(signal.SIGKILL)
        cluster.start("collect", "--task=0")
        cluster.wait(learner)
        assert (learner.exit_code, "collect-0 has restarted" in learner.output) == (1, True)
        steps = learner.summary["env_steps"]
        extra = cluster.start("collect", "--task=1", name="extra")
        learner = cluster.start("train")
        cluster.wait_until(lambda: learner.train_rows[-1]["env_steps"] > steps, "a further update")
        cluster.wait(extra)
        assert (extra.exit_code, "--num_collectors" in extra.output) == (2, True)


@pytest.mark.parametrize(
    ("bindings", "words"),
    [
        (DQN, "DQN samples from replay, and Reverb's samplers take no seed. Set Runtime.one_process"),
        ([*PPO, "Experiment.max_seconds = 5"], "Experiment.max_seconds .* Use Experiment.max_env_steps"),
        ([*DQN, "Experiment.max_seconds = 5", "Runtime.one_process = True"], "Experiment.max_seconds"),
        ([*PPO, "Runtime.env_hosts = 1"], "clients.*Give the collectors the env itself"),
        ([*PPO, "Runtime.learner_workers = 2"], "Use one worker"),
        ([*PPO, "Runtime.table_format = 'columns'"], "outside programs"),
    ],
)
def test_what_cannot_repeat_is_refused_with_the_way_that_can(bindings, words):
    with own_gin_state(), pytest.raises(distrl.ConfigError, match=f"Runtime.repeatable is set, but .*{words}"):
        make_run_spec(read_config([], [*REPEATABLE, *bindings]))


@pytest.mark.parametrize("answered", [1, 2, 3])
def test_a_role_notices_a_new_learner_whichever_order_it_waits_for(answered, tmp_path, monkeypatch):
    monkeypatch.setattr(repeatable, "_RESTART_CHECK_SECONDS", 0)
    names = [tables.orders("eval", 0), tables.orders("eval", 1), tables.ANSWERS]
    server = MemoryTables([TableSpec(name, "fifo", 1) for name in names], tmp_path)

    def send(learner, number):
        order = repeatable._Message(learner=learner, number=number)
        server.writer(tables.orders("eval", number)).write_bytes(order.SerializeToString())

    send("earlier", 1)
    orders = repeatable.Orders(server, "eval", "eval")
    for number in range(answered):
        assert orders.poll() is None
        send("first", number)
        assert orders.poll().learner == "first"
        orders.answer([])
    send("second", 0)
    with pytest.raises(distrl.RunError, match="learner has restarted"):
        orders.poll()


def test_several_learners_are_refused(tmp_path):
    with pytest.raises(distrl.ConfigError, match="several learners"):
        distrl.run([], [*REPEATABLE, *PPO, *PBT], tmp_path, num_learners=2)


def test_the_plan_tells_the_learner_whom_to_wait_for():
    roles = plan(Counts(collectors=3, repeatable=True), lambda _: Address("host", 1))
    assert [role.own_flags for role in roles if role.kind == "train"] == [("--num_collectors=3",)]
