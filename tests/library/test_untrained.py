"""A run whose learner is slow to start, and which ends before its warm-up does."""

import json
import time

import pytest

import distrl
from tests.research.envs import Paid

pytestmark = pytest.mark.slow


class SlowToStart(distrl.DQN):
    def learner(self, policy, seed):
        time.sleep(9)  # Longer than a wait goes unexplained, even if the collector joins late.
        return super().learner(policy, seed)


def test_it_warns_of_no_wait_and_does_not_pass_for_a_success(tmp_path, capfd):
    algorithm = SlowToStart(hidden_sizes=[4], warmup_steps=10**6)
    with pytest.raises(distrl.ConfigError, match=r"made no update in .* needs about 1,000,0\d\d steps in replay"):
        distrl.train(Paid, algorithm, steps=200, root_dir=tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "untrained"
    assert "waiting for weights" in (tmp_path / "logs" / "collect-0.log").read_text()
    assert not [line for line in "".join(capfd.readouterr()).splitlines() if "waiting" in line or "connected" in line]
