"""A folder of an earlier release resumes with the defaults that it had, from the command that began it."""

import shutil
from pathlib import Path

import pytest

import distrl
from distrl.config.earlier_defaults import with_earlier_defaults
from distrl.config.history import stored_bindings
from distrl.launch.api import setup_of
from distrl.launch.folders import default_folder
from distrl.launch.start import read_setup
from distrl.sweeps import runner

SAMPLE = Path(__file__).parent / "v1_runs" / "ppo"
IMPALA = {"entropy_weight": 0.01, "optimizer": None, "sequence_length": 16, "trace_lambda": 0.95}


@pytest.fixture
def impala_folder(tmp_path):
    old = "".join(f"IMPALA.{name} = {value}\n" for name, value in IMPALA.items())
    (tmp_path / "config.gin").write_text(
        read_setup(["impala.gin"], ["Experiment.env='CartPole-v1'"]).config.text() + old
    )
    return tmp_path


def settings_of(setup, root):
    algorithm = with_earlier_defaults(setup, root).experiment.algorithm
    return {name: getattr(algorithm, name) for name in IMPALA}


def test_from_gin_and_from_python_only_what_the_user_sets_changes(impala_folder):
    from_gin = read_setup(["impala.gin"], ["Experiment.env='CartPole-v1'", "IMPALA.trace_lambda=0.5"])
    from_python = setup_of("CartPole-v1", distrl.IMPALA(trace_lambda=0.5), None, 0, None, None, {})
    for setup in (from_gin, from_python):
        assert settings_of(setup, impala_folder) == IMPALA | {"trace_lambda": 0.5}


def test_from_python_no_setting_of_the_new_optimizer_is_left(impala_folder):
    setup = with_earlier_defaults(setup_of("CartPole-v1", distrl.IMPALA(), None, 0, None, None, {}), impala_folder)
    assert "Adam" not in setup.config.text()


def test_a_value_that_only_another_preset_had_is_the_users_own():
    for setup in (
        setup_of("CartPole-v1", distrl.PPO(), None, 0, None, None, {}),
        read_setup(["ppo.gin"], ["Experiment.env='CartPole-v1'"]),
    ):
        assert with_earlier_defaults(setup, SAMPLE) is setup


def test_the_same_command_finds_its_default_folder(impala_folder):
    assert default_folder(impala_folder, read_setup(["impala.gin"], ["Experiment.env='CartPole-v1'"])) == impala_folder


def gamma_after(root, steps, *bindings):
    shown = (SAMPLE / "config.gin").read_text().splitlines()
    same = [line for line in shown if line.startswith(("PPO.", "Exp", "Frame", "Time")) and "PPO.gamma" not in line]
    given = [*same, *bindings, f"Experiment.max_env_steps={steps}", "Runtime.one_process=True"]
    assert distrl.run("ppo_cartpole.gin", given, root)["env_steps"] >= steps
    return next(one.value for one in stored_bindings(root) if one.key == "PPO.gamma")


@pytest.mark.slow
def test_an_old_run_keeps_a_presets_earlier_value_through_every_resume_until_it_is_set(tmp_path):
    root = shutil.copytree(SAMPLE, tmp_path / "run")
    assert [gamma_after(root, 700), gamma_after(root, 1000), gamma_after(root, 1300, "PPO.gamma=0.9")] == [
        0.99,
        0.99,
        0.9,
    ]


@pytest.mark.slow
def test_a_new_run_follows_its_preset(tmp_path):
    assert [gamma_after(tmp_path, 200, "PPO.gamma=0.99"), gamma_after(tmp_path, 500)] == [0.99, 0.995]


def test_new_trials_of_an_old_sweep_have_the_defaults_of_its_first(impala_folder, tmp_path_factory):
    pytest.importorskip("optuna")
    root = tmp_path_factory.mktemp("sweep")
    shutil.copytree(impala_folder, root / "trial-000" / "seed-0")

    def make_setup(values):
        return read_setup(["impala.gin"], ["Experiment.env='CartPole-v1'", *(f"{k}={v}" for k, v in values.items())])

    _, make = runner._open_study(runner.Sweep(), {"IMPALA.trace_lambda": [1.0, 0.5]}, make_setup, root)
    algorithm = make({"IMPALA.trace_lambda": 1.0}).experiment.algorithm
    assert {name: getattr(algorithm, name) for name in IMPALA} == IMPALA | {"trace_lambda": 1.0}
