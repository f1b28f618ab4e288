"""`distrl presets NAME`."""

import dataclasses

import gin
import pytest

from distrl.cli.main import presets_command
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.config.gin.statements import preset_names
from distrl.config.run_settings import bind
from distrl.core.errors import ConfigError
from distrl.core.experiment import Experiment, Runtime


def printed(capsys, *arguments):
    assert presets_command("", list(arguments)) == 0
    return capsys.readouterr().out


def run_of(file):
    """Every setting in use. The parts of a stock agent only show theirs once it is built."""
    config = read_config([file], [])
    if "Experiment.env" not in config.bindings or config.bindings["Experiment.env"].value is None:
        config = read_config([file], ["Experiment.env = 'CartPole-v1'", "Experiment.dataset = 'data'"])
    with own_gin_state():
        settings = [part.to_json() for part in bind(config)[:3]]
        if "StockAgent.agent" in config.bindings:
            make_run_spec(config).policies["main"].blank_weights  # noqa: B018
        return settings, gin.operative_config_str()


@pytest.mark.parametrize("name", preset_names())
def test_the_printed_config_gives_the_same_run(name, capsys, tmp_path):
    text = printed(capsys, name.removesuffix(".gin"))
    assert "\ninclude " not in text
    for kind in (Experiment, Runtime):
        assert all(f"\n{kind.__name__}.{field.name} = " in text for field in dataclasses.fields(kind))
    (tmp_path / "mine.gin").write_text(text)
    assert run_of(tmp_path / "mine.gin") == run_of(name)


def test_flags_apply_and_a_copy_in_this_folder_does_not_hide_the_preset(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ppo.gin").touch()  # As the shell does for `> ppo.gin`.
    text = printed(capsys, "ppo.gin", "--env=Acrobot-v1")
    assert "Experiment.env = 'Acrobot-v1'" in text
    assert "PPO.gamma = " in text
    assert "DQN" not in text


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(ConfigError, match="Did you mean 'ppo_cartpole'"):
        presets_command("", ["ppo_cartpol"])
