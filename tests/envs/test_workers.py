import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import TestCase

import gymnasium
import numpy as np
import psutil
import pytest

from distrl.acting.driver import Seat
from distrl.acting.evaluation import EvalPlayer
from distrl.core.errors import ConfigError
from distrl.core.experiment import Runtime
from distrl.envs.batch import PlainEnvs
from distrl.envs.make import make_envs
from distrl.envs.spaces import EnvError
from distrl.envs.workers import SubprocessEnvs
from distrl.networks.actor import Actor
from tests.acting.stored import Counting, Stored
from tests.acting.test_async_envs import by_env
from tests.envs.toys import Altered, Counter, experiment


def in_fresh_interpreter(body):
    """Forking is unsafe in a process that has used gRPC or TensorFlow, as other tests make this one do."""

    def test():
        code = f"from {body.__module__} import {body.__name__} as test; test.body()"
        root = Path(__file__).parents[2]
        done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, timeout=90, check=False)
        assert done.returncode == 0, done.stderr.decode()

    test.body = body
    return test


def workers(env, size=2, count=None, for_eval=False, **runtime):
    return make_envs(experiment(env, vectorization="subprocess"), size, Runtime(env_workers=count, **runtime), for_eval)


def named(distrl_index):
    return Counter(2 + distrl_index, 5, name=distrl_index)


@in_fresh_interpreter
def test_workers_give_the_items_of_plain_envs_and_leave_no_process():
    for size, count in [(4, None), (4, 3), (1, 2)]:
        envs, plain = workers(named, size, count), Stored(make_envs(experiment(named), size))
        ours = Stored(envs)
        ours.driver.run(max_episodes=4 * size)
        plain.driver.run(max_steps=size * ours.driver.env_steps + 99)
        for name in range(size):
            items = by_env(ours.items)[name]
            assert items
            np.testing.assert_equal(items, by_env(plain.items)[name][: len(items)])
        envs.close()
        envs.close()
        assert not psutil.Process().children(recursive=True)


@in_fresh_interpreter
def test_an_env_that_waits_holds_up_no_other():
    def make(distrl_index):
        return named(distrl_index) if distrl_index else Altered(named(0), lambda *_: time.sleep(99))

    stored = Stored(workers(make, 3))
    stored.driver.run(max_steps=500)
    assert {step[0] for step in stored.steps()} == {1, 2}


def failing(fail, folder):
    """Env 1 fails in its third step, in the first two of its lives."""

    def make(distrl_index):
        life = len([*Path(folder).glob("*")])
        if distrl_index != 1 or life >= 2:
            return Counter(6, name=distrl_index)
        Path(folder, str(life)).touch()
        return Altered(Counter(6, name=10 + life), lambda *result: fail() if result[1] == 3 else result)

    return make


@pytest.mark.slow
@in_fresh_interpreter
def test_a_crash_or_a_hang_costs_one_episode_and_is_named():
    causes = {
        "ZeroDivisionError": lambda: 1 / 0,
        "died of SIGSEGV": lambda: os.kill(os.getpid(), signal.SIGSEGV),
        "exit code 7": lambda: os._exit(7),
        "in one step for 1 s": lambda: time.sleep(99),
    }
    for cause, fail in causes.items():
        with tempfile.TemporaryDirectory() as folder, TestCase().assertLogs("distrl", "WARNING") as logs:
            envs = workers(failing(fail, folder), env_timeout=1)
            stored = Stored(envs)
            episodes = stored.driver.run(max_episodes=2)
            envs.close()
        assert [episode.length for episode in episodes] == [6, 6]
        assert stored.driver.failure_counts == {"collect/lost_episodes": 2, "collect/env_rebuilds": 2}
        cut_short = [(name, 0, step, step + 1, step + 1, 1, step == 1) for name in (10, 11) for step in (0, 1)]
        assert [step for step in stored.steps() if step[0] >= 10] == cut_short
        assert [cause in line and "env 1: " in line for line in logs.output] == [True, True]


@in_fresh_interpreter
def test_eval_plays_the_episodes_of_plain_envs_and_replaces_a_lost_one():
    def lengths(envs):
        player = EvalPlayer(experiment("", eval_episodes=7), envs)
        seats = [Seat(Actor(Counting(envs.spaces["agent"]), greedy=True))]
        return [[episode.length for episode in player.play(seats)] for _ in range(2)]

    assert lengths(workers("CartPole-v1", 3, for_eval=True)) == lengths(make_envs(experiment("CartPole-v1"), 3))
    with tempfile.TemporaryDirectory() as folder:
        assert lengths(workers(failing(lambda: 1 / 0, folder), for_eval=True)) == [[6] * 7] * 2


@in_fresh_interpreter
def test_envs_that_never_get_anywhere_end_the_role_and_the_other_workers():
    with pytest.raises(ConfigError, match="Did you mean"):
        workers("Cartpole-v1")
    with pytest.raises(ConfigError, match="is a batch already"):
        workers(lambda: gymnasium.make_vec("CartPole-v1", 2))
    for alter, message in [(lambda *_: 1 / 0, "ZeroDivisionError"), (lambda *_: os._exit(1), "worker process died")]:
        envs = workers(lambda alter=alter: Altered(Counter(5), alter), max_restarts=1)
        with pytest.raises(EnvError, match=message):
            Stored(envs).driver.run(max_steps=1)
        envs.close()
    with pytest.raises(EnvError, match="IndexError"):
        SubprocessEnvs(lambda share: PlainEnvs([Counter(1)] * (len(share) - 1)), 3, Runtime(env_workers=2))
    assert not psutil.Process().children(recursive=True)


@in_fresh_interpreter
def test_workers_have_random_streams_of_their_own_and_need_not_be_closed_before_exit():
    def noisy(observation, _, *rest):
        return observation, np.random.random(), *rest  # noqa: NPY002

    first, second = Stored(workers(lambda: Altered(Counter(9), noisy))).driver.run(max_episodes=2)
    assert first.returns != second.returns
