import time
import types

import pytest

from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core.algorithm import Clock
from distrl.core.errors import ConfigError
from distrl.monitoring.metrics import Metrics, read_rows
from distrl.roles.train import diagnostics
from distrl.roles.train.batches import StalenessGuard
from tests.replay.helpers import eventually
from tests.saving.test_checkpoints import state_in


def test_rows_keep_coming_during_one_long_update(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnostics, "_LATEST_ROW_SECONDS", 0.1)
    state = state_in(tmp_path)
    started, state.clock = time.time(), Clock(env_steps=7)
    rows = diagnostics.TrainLog(state, Metrics(tmp_path), types.SimpleNamespace(seconds=dict))
    with rows.around_update():
        eventually(lambda: len(read_rows(tmp_path / "metrics.jsonl")) >= 2)
    row, later = read_rows(tmp_path / "metrics.jsonl")[:2]
    assert (row["policy"], row["env_steps"], row["train_steps"]) == ("main", 7, 0)
    assert started + 0.1 < row["time"] < later["time"] - 0.1


def test_lasting_masking_is_reported_once_and_a_few_stale_batches_are_not(caplog):
    guard = StalenessGuard("main")
    for share in [1.0] * 5 + [0.0] * 50:
        guard.check({"policy/masked_share": share})
    assert not caplog.text
    for _ in range(200):
        guard.check({"policy/masked_share": 0.5})
    assert caplog.text.count("older than max_policy_lag") == 1


def test_an_env_that_rejects_its_arguments_is_a_config_mistake():
    bindings = ["Experiment.env = 'FrozenLake-v1'", "Experiment.env_arguments = {'map_name': '5x5'}"]
    with own_gin_state(), pytest.raises(ConfigError, match="could not be made: KeyError '5x5'"):
        make_run_spec(read_config(["dqn.gin"], bindings))
