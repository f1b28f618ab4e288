"""Curricula, eval envs, rows and sinks, without a run."""

import contextlib
import json
import subprocess

import pytest

import distrl
from distrl.core.algorithm import Clock
from distrl.core.curriculum import parameters_at
from distrl.core.experiment import Experiment
from distrl.core.plain_data import decode
from distrl.envs.batch import AGENT
from distrl.envs.make import make_plain
from distrl.envs.parameters import set_parameters
from distrl.monitoring.metrics import Metrics, Tail
from distrl.monitoring.sinks import Sinks
from distrl.saving.records import record_start
from tests.research.envs import Paid


def experiment(**fields):
    return Experiment(env=Paid, algorithm=distrl.PPO(), **fields)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([(0, 1.0), (100, 2.0)], [1.0, 1.75, 2.0]),
        ([(0, 1), (100, 3)], [1, 2, 3]),
        ([(0, 3), (100, 1)], [3, 2, 1]),
        ([(0, "flat"), (75, "rough"), (76, None)], ["flat", "rough", None]),
        ([(0, [(5, 5), (6, 6)])], [[(5, 5), (6, 6)]] * 3),
    ],
)
def test_a_schedule_keeps_the_kind_of_its_values(value, expected):
    assert repr([decode(parameters_at({"x": value}, steps)["x"]) for steps in (0, 75, 999)]) == repr(expected)


def test_parameters_wait_for_the_next_reset():
    with contextlib.ExitStack() as stack:
        stack.callback(set_parameters, {})
        set_parameters({"pay": 2, "bonus": 0})
        envs = make_plain(experiment(env_parameters={"pay": 2, "bonus": 0}), 1)
        envs.reset([0])
        set_parameters({"pay": 3, "bonus": 10})
        rewards = [envs.step({AGENT: envs.spaces[AGENT].action.zeros(1)}).agents[AGENT].reward[0] for _ in range(7)]
    assert rewards == [2, 2, 2, 2, 2, 0, 13]


def test_eval_envs_inherit_arguments_only_from_the_same_env():
    envs = {"same": None, "hard": None, "other": "CartPole-v1"}
    own = {"eval_env_arguments": {"hard": {"pay": 9}}, "best_eval_env": "hard", "env_parameters": {"pay": 1}}
    made = experiment(env_arguments={"size": 2}, eval_env=envs, **own).eval_envs()
    assert [(name, x.env, x.env_arguments, x.env_parameters) for name, x in made.items()] == [
        ("hard", Paid, {"size": 2, "pay": 9}, None),
        ("same", Paid, {"size": 2}, {"pay": 1}),
        ("other", "CartPole-v1", {}, None),
    ]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"eval_env": {"a": None}, "best_eval_env": "b"}, r"must be one of \['a'\]"),
        ({"eval_env": {"a/b": None}}, "letters, digits and spaces"),
        ({"eval_env": {"a": None}, "eval_env_arguments": {"a": {}, "pay": 1}}, "arguments for each"),
        ({"eval_env": Paid, "num_eval_envs": 0}, "eval_env needs eval"),
        ({"env_parameters": {"x": print}}, "function_or_method in 'x', but takes only numbers"),
        ({"env_parameters": {"x": [(0, 1), (9, 2), (5, 3)]}}, "must rise from 0"),
        ({"env_parameters": {"x": [(5, 1), (9, 2)]}}, "If those pairs are data"),
        ({"eval_env": {"hard": None}, "eval_env_arguments": {"hrad": {}}}, "Did you mean 'hard'"),
        ({"env_parameters": {"x": "y" * 70_000}}, "65,536 bytes at most"),
    ],
)
def test_settings_that_cannot_work_are_refused(fields, words):
    with pytest.raises(distrl.ConfigError, match=words):
        experiment(**fields)


def test_a_tail_gets_each_row_once_across_a_rewind_and_a_torn_line(tmp_path):
    metrics, tail, seen = Metrics(tmp_path / "train"), Tail(tmp_path), []
    for steps in (10, 20, 30, 15):
        if steps == 15:
            with (tmp_path / "train" / "metrics.jsonl").open("a") as file:
                file.write('{"time": 1, "env_st')
            metrics.rewind("main", 10, generation=2)
        metrics.write("main", Clock(steps), {"generation": 1 + (steps == 15)})
        seen += tail.read() if steps in (10, 15) else []
    tail.close()
    assert [row["env_steps"] for _, row in seen] == [10, 20, 30, 15]


def test_tensorboard_drops_abandoned_steps_whether_it_is_running_or_starts_later(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    def steps_in(reader):
        return [event.step for event in reader.Reload().Tensors("loss/x")]

    metrics = Metrics(tmp_path)
    for steps in (10, 20, 30):
        metrics.write("main", Clock(steps), {"loss/x": 1.0, "generation": 1})
    running = EventAccumulator(str(tmp_path / "main"))
    assert steps_in(running) == [10, 20, 30]
    metrics.rewind("main", 10, generation=2)
    metrics.write("main", Clock(25), {"loss/x": 2.0, "generation": 2})
    assert (
        steps_in(running) == steps_in(EventAccumulator(str(tmp_path / "main"), purge_orphaned_data=False)) == [10, 25]
    )


def test_a_sink_is_closed_after_its_last_row():
    class Sink(list):
        def __call__(self, role, row):
            self.append(row)

        def close(self):
            self.append("closed")

    sinks = Sinks([sink := Sink()])
    sinks.offer("train", {"x": 1})
    sinks.drain()
    assert sink == [{"x": 1}, "closed"]


def test_the_record_has_the_commit_and_the_versions_and_no_password(tmp_path, monkeypatch):
    def git(*words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.strip()

    git("init")
    git("commit", "--allow-empty", "--message=first")
    monkeypatch.setattr("__main__.__file__", str(tmp_path / "mine.py"), raising=False)
    monkeypatch.setattr("sys.orig_argv", ["distrl", "--storage=mysql://me:secret@db/x", "a b"])
    record_start(tmp_path, "launcher")
    record = json.loads((tmp_path / "starts.jsonl").read_text())
    assert record["git"] == {"commit": git("rev-parse", "HEAD"), "has_changes": False}
    assert record["command"] == "distrl --storage=mysql://db/x 'a b'"
    assert record["packages"]["pytest"] == pytest.__version__
