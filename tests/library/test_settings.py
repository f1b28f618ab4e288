"""Settings from Python: what is refused, and how they are said in gin."""

import dataclasses
import functools
import sys
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import distrl
from distrl.config.build import RunSettings
from distrl.config.gin import python_objects
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.config.history import flat_settings, setting_differences
from distrl.config.python.describe import describe
from distrl.config.run_settings import bind, call_digest
from distrl.core.experiment import Experiment
from distrl.envs.make import make_plain
from distrl.envs.wrappers.apply import wrap
from distrl.launch import api
from distrl.learning import AdamW
from distrl.networks import CNN, GRU, OneHot
from tests.library.helpers import command
from tests.toy_envs import Sign


def setup_of(monkeypatch, *arguments, **keywords):
    """What `train` would start."""

    def stop(setup, *_, **__):
        raise StopIteration(setup)

    monkeypatch.setattr(api, "run_setup", stop)
    with pytest.raises(StopIteration) as caught:
        distrl.train(*arguments, **keywords)
    return caught.value.value


def as_json(setup):
    return [part.to_json() for part in setup[:3]]


def read(tmp_path, text, *bindings):
    (tmp_path / "config.gin").write_text(text)
    with own_gin_state():
        return bind(read_config([tmp_path / "config.gin"], bindings))


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
def test_the_defaults_are_those_of_the_preset(name, monkeypatch, tmp_path):
    from_gin = read(tmp_path, f"include '{name.lower()}.gin'", "Experiment.env = 'Env-v0'")
    assert as_json(setup_of(monkeypatch, "Env-v0", getattr(distrl, name)())) == as_json(from_gin)


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_config_without_a_preset_has_the_defaults_of_python(name, tmp_path):
    algorithm = read(tmp_path, f"Experiment.env = 'Env-v0'\nExperiment.algorithm = @{name}()").experiment.algorithm
    assert algorithm.to_json() == getattr(distrl, name)().to_json()


@dataclasses.dataclass(frozen=True)
class Tweaked(distrl.DQN):
    extra: float = 1.0


def test_what_another_process_can_import_comes_back_whole_from_the_config(monkeypatch, tmp_path):
    encoders = {"observation/a b": OneHot(3), "observation/c": OneHot(), "observation/d'": CNN(((8, 3, 1),))}
    algorithms = {"x": distrl.PPO(gamma=np.float32(0.5)), "y": Tweaked(extra=2, optimizer=AdamW(weight_decay=0.5))}
    limits = [functools.partial(wrappers.TimeLimit, max_episode_steps=steps) for steps in (5, 3)]
    setup = setup_of(
        monkeypatch,
        Sign,
        distrl.PPO(encoders=encoders, recurrent_core=GRU(4), optimizer=AdamW()),
        wrappers=[*limits, wrappers.RecordEpisodeStatistics],
        env_arguments={"name": "it's\n# 100%", "kind": np.float32},
        policies=distrl.Policies(algorithms=algorithms, population=distrl.SelfPlay(3)),
    )
    again = read(tmp_path, setup.config.text())
    assert (as_json(again), setup.config.notes) == (as_json(setup), [])
    assert (again.experiment.env, type(again.policies.algorithms["y"])) == (Sign, Tweaked)
    with own_gin_state():
        env = wrap(bind(setup.config).experiment.wrappers[:2], Sign())
    assert (env._max_episode_steps, env.env._max_episode_steps) == (3, 5)


def test_what_only_this_process_has_is_named_and_never_stored(monkeypatch, tmp_path):
    arguments = {"table": np.arange(9999), "long": list(range(9999)), "limit": 1j}
    config = describe(Experiment("Env-v0", arguments, algorithm=distrl.PPO()))
    assert len(config.notes) == 3
    assert read(tmp_path, config.text()).experiment.env_arguments["table"] is arguments["table"]
    monkeypatch.setattr(python_objects, "_held", {})
    words = r"^The run was trained with numpy:<ndarray>, which only .* had\. It is in .*env_arguments\['table'\]\.$"
    with pytest.raises(distrl.ConfigError, match=words):
        read(tmp_path, config.text())


def test_a_small_array_comes_back_from_the_config_and_a_change_names_its_setting(monkeypatch, tmp_path):
    plain = {"walls": {(1, 1), (2, 2)}, "limit": float("inf"), "file": tmp_path.relative_to(tmp_path.parent)}
    grids = [np.eye(40, dtype=np.int8) * pay for pay in (1, 2)]
    configs = [describe(Experiment("Env-v0", plain | {"grid": grid}, algorithm=distrl.PPO())) for grid in grids]
    monkeypatch.setattr(python_objects, "_held", {})
    again = dict(read(tmp_path, configs[0].text()).experiment.env_arguments)
    np.testing.assert_array_equal(again.pop("grid"), grids[0], strict=True)
    assert (again, configs[0].notes) == (plain, [])
    (change,) = setting_differences(*(flat_settings(config.bindings.values()) for config in configs))
    assert change.key.endswith("Experiment.env_arguments['grid']")


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"env": Sign()}, r"instance.*env=lambda: Sign\(\.\.\.\)"),
        ({"env": gymnasium.make("CartPole-v1")}, r"env=lambda: gymnasium.make\('CartPole-v1'\)"),
        ({"env": lambda: LOCK and Sign()}, "Experiment.env cannot be sent.*lock"),
        ({"algorithm": distrl.PPO}, r"an instance, such as distrl.PPO\(\)"),
        ({"runtime": {"max_restarts": 0}}, r"distrl.Runtime\(\.\.\.\)"),
        ({"learning_rate": 0.1}, r"Pass it to PPO\(\.\.\.\)"),
        ({"num_env": 2}, "Did you mean 'num_envs'"),
        ({"steps": 0}, "1 or more"),
        ({"num_collectors": 0}, "1 or more"),
    ],
)
def test_a_mistake_is_refused_with_its_fix_before_anything_starts(arguments, words, tmp_path):
    with pytest.raises(distrl.ConfigError, match=words):
        distrl.train(**{"env": Sign, "algorithm": distrl.PPO(), "root_dir": tmp_path / "run"} | arguments)
    assert not (tmp_path / "run").exists()


def test_two_lambdas_get_two_folders_and_one_lambda_the_same_each_time():
    def paying(pay):
        return lambda: Sign(pay)

    envs = (lambda: Sign(1), lambda: Sign(2), paying(1), paying(2), paying(2))
    settings = [(Experiment(env, algorithm=distrl.PPO()), distrl.Runtime(), distrl.Policies()) for env in envs]
    assert len({call_digest(RunSettings(*parts, describe(*parts), True)) for parts in settings}) == 4


def test_settings_are_checked_on_construction():
    with pytest.raises(distrl.ConfigError, match=r"PPO.gamma is 2, but must be a number, from 0 to 1"):
        distrl.PPO(gamma=2)
    with pytest.raises(distrl.ConfigError, match=r"distrl's Encoder, such as .* KerasEncoder\(\)"):
        distrl.PPO(encoders={"observation": print})
    with pytest.raises(distrl.ConfigError, match=r"recurrent_core is set, and so is DQN\.lstm_size"):
        distrl.DQN(lstm_size=4, recurrent_core=GRU())


def test_a_function_that_hands_out_one_env_is_refused():
    env = Sign()
    with pytest.raises(distrl.ConfigError, match="the same env twice"):
        make_plain(Experiment(lambda: env, algorithm=distrl.PPO()), 2)


def test_a_binding_of_a_core_that_is_not_used_is_refused(tmp_path):
    with pytest.raises(distrl.ConfigError, match=r"GRU.size has no effect.*recurrent_core = @GRU\(\)"):
        read(tmp_path, "include 'ppo_cartpole.gin'\nGRU.size = 4")


def test_a_name_that_keras_has_too_stays_with_keras(tmp_path):
    text = """
import distrl, gin.tf.external_configurables
from distrl.config.gin.resolve import read_config
ours = ["PPO.optimizer = @distrl.Adam()", "distrl.Adam.beta_1 = 0.5"]
print(read_config(["ppo"], [*ours, "Adam.beta_1 = 0.25"]).text())
"""
    lines = command(tmp_path, sys.executable, "-c", text).stdout.splitlines()
    assert [line for line in lines if "beta_1" in line] == ["distrl.Adam.beta_1 = 0.5", "optimizers.Adam.beta_1 = 0.25"]
