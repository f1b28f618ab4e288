"""A stored `config.gin` means what it meant, whatever the defaults are now."""

from pathlib import Path

import pytest

from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.config.gin.statements import HEADER, Binding, read_statements
from distrl.config.run_settings import bind

SAMPLES = Path(__file__).parent
CONFIGS = sorted(str(path.relative_to(SAMPLES)) for path in SAMPLES.rglob("config.gin"))


def normalization_of(path):
    with own_gin_state():
        return bind(read_config([path], [])).experiment.algorithm.normalize_observations


@pytest.mark.parametrize("name", CONFIGS)
def test_a_sample_spells_out_each_setting_whose_default_in_gin_has_changed(name):
    keys = {one.key for one in read_statements([SAMPLES / name], []) if isinstance(one, Binding)}
    assert "PPO.gamma" not in keys or {"PPO.anneal", "PPO.normalize_observations"} <= keys
    assert "DQN.gamma" not in keys or "DQN.anneal" in keys


def test_a_ppo_from_before_normalisation_does_not_normalise(tmp_path):
    sample = SAMPLES / "v1_runs/ppo/config.gin"
    lines = sample.read_text().splitlines(keepends=True)
    (tmp_path / "first.gin").write_text("".join(line for line in lines if "normalize_observations" not in line))
    (tmp_path / "launch.gin").write_text(f"{HEADER}Experiment.env = 'X'\nExperiment.algorithm = @PPO()")
    found = [normalization_of(path) for path in (sample, tmp_path / "first.gin", tmp_path / "launch.gin")]
    assert found == ["running", "off", "running"]
