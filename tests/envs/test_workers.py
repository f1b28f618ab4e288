import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from distrl.core.errors import ConfigError
from distrl.envs.batch import PlainEnvs
from distrl.envs.make import make_envs
from distrl.envs.spaces import EnvError
from distrl.envs.workers import SubprocessEnvs
from tests.envs.test_batch import play
from tests.envs.toys import Altered, Counter, experiment


def in_fresh_interpreter(body):
    """Forking is unsafe in a process that has used gRPC or TensorFlow, as other tests make this one do."""

    def test():
        code = f"from {body.__module__} import {body.__name__} as test; test.body()"
        root = Path(__file__).parents[2]
        done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, timeout=30, check=False)
        assert done.returncode == 0, done.stderr.decode()

    test.body = body
    return test


def workers(env, size=2, count=2):
    return make_envs(experiment(env, vectorization="subprocess"), size, count)


@in_fresh_interpreter
def test_workers_give_the_stream_of_plain_envs_and_leave_no_process():
    for size, count in [(5, 2), (2, 3), (1, 1)]:
        envs = workers("CartPole-v1", size, count)
        np.testing.assert_equal(play(envs, 30), play(make_envs(experiment("CartPole-v1"), size), 30))
        envs.close()
        envs.close()
        assert not multiprocessing.active_children()


@in_fresh_interpreter
def test_a_failure_in_a_worker_reaches_the_parent():
    with pytest.raises(ConfigError, match="Did you mean"):
        workers("Cartpole-v1")
    for alter, message in [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *result: result[:4], r"step\(\) must return"),
        (lambda *_: os._exit(1), "worker process died"),
    ]:
        envs = workers(lambda alter=alter: Altered(Counter(5), alter))
        with pytest.raises(EnvError, match=message):
            play(envs, 1)
        envs.close()


@in_fresh_interpreter
def test_one_worker_failing_to_start_ends_the_others():
    with pytest.raises(EnvError, match="IndexError"):
        SubprocessEnvs(lambda share: PlainEnvs([Counter(1)] * (len(share) - 1)), 3, 2)
    assert not multiprocessing.active_children()


@in_fresh_interpreter
def test_a_process_can_exit_without_closing_its_workers():
    play(workers("CartPole-v1"), 1)


@in_fresh_interpreter
def test_workers_do_not_share_numpys_global_random_stream():
    def noisy(observation, _, *rest):
        return observation, np.random.random(), *rest  # noqa: NPY002

    envs = workers(lambda: Altered(Counter(9), noisy))
    first, second = play(envs, 3).reward.tolist()
    envs.close()
    assert first != second
