"""`distrl.train` in scripts and a REPL, with things that no other process could import."""

import json
import signal
import sys

import pytest

import distrl
from distrl.launch import api
from distrl.system.stop import Stop
from tests.cluster import SCRIPTS
from tests.library.helpers import PRELUDE, command

pytestmark = pytest.mark.slow

UNGUARDED = """
import sys
print("the script ran", file=sys.stderr)
origin = np.zeros(2)

gymnasium.register("Sign-v0", Sign, kwargs={"pay": 7.0})

def maker(pay):
    return lambda: Sign(pay)

wrappers = [functools.partial(gymnasium.wrappers.FrameStackObservation, stack_size=3)]
for steps in (500, 2000):
    summary = distrl.train(maker(2.0), distrl.PPO(**SMALL), steps=steps, root_dir="run", num_envs=4, wrappers=wrappers)
policy = distrl.load_policy("run", checkpoint="best")
print(json.dumps([summary, policy.wrap(Sign()).reset()[0].shape]))
"""


def python(folder, text, code=0):
    (folder / "mine.py").write_text(PRELUDE + text)
    return command(folder, sys.executable, "mine.py", code=code)


@pytest.fixture(scope="module")
def unguarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    return folder, python(folder, UNGUARDED)


def test_a_closure_trains_with_no_guard_and_the_same_call_resumes(unguarded):
    folder, result = unguarded
    summary, shape = json.loads(result.stdout)
    assert (summary["status"], summary["return_mean"], shape) == ("finished", 20, [3, 1])
    assert summary == json.loads((folder / "run/summary.json").read_text())
    assert result.stderr.count("Resuming the run in run from") == 1
    assert result.stderr.count("the script ran") == 1


def test_the_config_says_what_gin_can_and_names_the_rest(unguarded):
    lines = (unguarded[0] / "run/config.gin").read_text().splitlines()
    assert "# Experiment.env has '__main__ of mine:maker.<locals>.<lambda>', which gin cannot say." in lines
    assert {"PPO.learning_rate = 0.02", "wrappers/distrl.FrameStackObservation.stack_size = 3"} <= set(lines)


def test_another_process_loads_the_policy_and_its_wrappers_without_the_script(unguarded):
    policy = distrl.load_policy(unguarded[0] / "run")
    assert policy.act_batch([[[-1]] * 3, [[1]] * 3]).tolist() == [0, 1]


def test_play_asks_for_the_env_and_takes_it_from_a_script_without_training_again(unguarded):
    folder, play = unguarded[0], (SCRIPTS / "distrl", "play", "--root_dir=run", "--json")
    refusal = command(folder, *play, code=2).stderr
    assert ("--env=module:name" in refusal, "the script ran" in refusal) == (True, False)
    summary = (folder / "run/summary.json").read_text()
    assert json.loads(command(folder, *play, "--env=mine.py:Sign-v0").stdout)["return_mean"] == 70
    assert (folder / "run/summary.json").read_text() == summary


def test_a_scripts_class_is_found_once_it_has_a_guard_and_is_never_taken_for_an_id(tmp_path):
    setup = 'gymnasium.register("Sign-v0", Sign, kwargs={"pay": 7.0})\n'
    training = 'distrl.train(Sign, distrl.PPO(**SMALL), steps=2000, root_dir="run", num_envs=4)\n'
    python(tmp_path, setup + training)
    play = (SCRIPTS / "distrl", "play", "--root_dir=run", "--json")
    assert json.loads(command(tmp_path, *play, "--env=mine:Sign").stdout)["return_mean"] == 10
    (tmp_path / "outer.py").write_text("from mine import Sign")
    assert "mine starts a run when it is imported" in command(tmp_path, *play, "--env=outer:Sign", code=2).stderr
    (tmp_path / "mine.py").write_text(f"{PRELUDE}{setup}if(__name__=='__main__'):{training}")
    assert json.loads(command(tmp_path, *play).stdout)["return_mean"] == 10


def test_sigterm_saves_and_ends_the_script(tmp_path):
    text = """
import os, signal
terminate = lambda policy, row: os.kill(SCRIPT, signal.SIGTERM)
SCRIPT = os.getpid()
distrl.train(Sign, distrl.PPO(**SMALL), steps=10**9, root_dir="run", eval_callback=terminate)
print("it went on")
"""
    assert python(tmp_path, text, code=-signal.SIGTERM).stdout == ""
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "interrupted"


@pytest.mark.parametrize("ending", [distrl.RunError("failed"), None])
def test_run_passes_a_sigterm_on_however_the_run_ends(ending, monkeypatch, tmp_path):
    def run_setup(*_, **__):
        restore = Stop().on_signals()
        signal.raise_signal(signal.SIGTERM)
        restore()
        if ending:
            raise ending

    monkeypatch.setattr(api, "run_setup", run_setup)
    monkeypatch.setattr("distrl.config.python.modules.watched", dict)
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    try:
        with pytest.raises(SystemExit, match="terminated"):
            distrl.run("ppo_cartpole.gin", root_dir=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)


def test_ctrl_c_during_a_commands_imports_leaves_no_traceback(tmp_path):
    (tmp_path / "absl.py").write_text("raise KeyboardInterrupt")
    for module in ("main", "roles"):
        assert command(tmp_path, sys.executable, "-m", f"distrl.cli.{module}", code=130).stderr == ""


def test_an_id_that_was_registered_in_a_repl_trains(tmp_path):
    text = """
gymnasium.register("Mine-v0", entry_point="__main__:Sign", kwargs={"pay": 3.0})
print(distrl.train("Mine-v0", distrl.PPO(**SMALL), steps=2000, num_envs=4)["return_mean"])
"""
    assert command(tmp_path, sys.executable, "-", input=PRELUDE + text).stdout == "30.0\n"
    assert (tmp_path / "runs/ppo_Mine-v0/summary.json").exists()


def test_the_caller_gets_its_own_traceback_from_a_role_that_fails(tmp_path):
    text = "distrl.train(Sign, distrl.PPO(), env_arguments={'breaks': True}, runtime=distrl.Runtime(max_restarts=0))"
    last_error = python(tmp_path, text, code=1).stderr.rpartition("RunError: ")[2]
    assert 'mine.py", line ' in last_error
    assert "in step\n    return self.pay / (action - action)" in last_error


def test_a_keras_lambda_trains_and_loads_where_it_was_written_and_elsewhere_is_asked_for(tmp_path):
    text = """
from tensorflow import keras
layers = lambda: keras.Sequential([keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)])
ppo = distrl.PPO(**SMALL, encoders={"observation": distrl.networks.KerasEncoder(layers)})
distrl.train(Sign, ppo, steps=3000, root_dir="run", num_envs=4)
print([distrl.load_policy("run", algorithm=given).act_batch([[-1], [1]]).tolist() for given in (None, ppo)])
"""
    assert python(tmp_path, text).stdout == "[[0, 1], [0, 1]]\n"
    with pytest.raises(distrl.ConfigError, match=r"mine:<lambda>.*algorithm="):
        distrl.load_policy(tmp_path / "run")
    with pytest.raises(distrl.ConfigError, match="does not fit"):
        distrl.load_policy(tmp_path / "run", algorithm=distrl.PPO())
