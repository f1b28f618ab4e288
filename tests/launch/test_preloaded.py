import contextlib
import subprocess
import sys
import types

import pytest

from distrl.launch.children import Child, Preloaded, role_command
from tests.cluster import TIMEOUT


def learner(log, preloaded):
    child = Child("train", "train", role_command("train"), log, preloaded=preloaded)
    child.process.wait()
    assert child.exit_code == 2
    return child.process


def test_a_preloaded_process_becomes_the_first_learner_and_a_later_one_starts_by_itself(tmp_path):
    log = tmp_path / "train.log"
    with contextlib.closing(Preloaded()) as preloaded:
        first, second = learner(log, preloaded), learner(log, preloaded)
    assert ["distrl.cli.preloaded" in process.args for process in (first, second)] == [True, False]
    assert log.read_text().count("--server is missing") == 2


def test_a_preloaded_process_is_outdated_once_a_users_module_has_set_a_variable(monkeypatch):
    with contextlib.closing(Preloaded()) as preloaded:
        assert not preloaded.is_outdated
        monkeypatch.setenv("TF_DETERMINISTIC_OPS", "1")
        assert preloaded.is_outdated


@pytest.mark.slow
def test_a_sweeps_server_forks_each_learner_and_one_starts_by_itself_once_that_has_gone(tmp_path):
    log = tmp_path / "train.log"
    with contextlib.closing(Preloaded(for_sweep=True)) as preloaded:
        forks = [learner(log, preloaded) for _ in range(2)]
    assert not any(isinstance(fork, subprocess.Popen) for fork in forks)
    assert isinstance(learner(log, preloaded), subprocess.Popen)
    assert log.read_text().count("--server is missing") == 3


def test_what_a_role_holds_back_from_tensorflow_can_be_imported_afterwards():
    script = (
        "from distrl.cli import preloaded; preloaded._preload(()); import sys; assert 'h5py' not in sys.modules;"
        "import h5py, tensorflow as tf; tf.keras.optimizers.Adam(); tf.keras.layers.Dense(1)(tf.ones((1, 1)))"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=TIMEOUT, check=False).returncode == 0


def test_a_fork_that_has_gone_before_its_server_says_so_is_not_stopped():
    gone = subprocess.Popen(["true"])
    gone.wait()
    child = Child.__new__(Child)
    child.process = types.SimpleNamespace(pid=gone.pid, poll=lambda: None)
    assert not child.is_stopped
