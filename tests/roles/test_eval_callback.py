import pytest

from tests.library.test_scripts import python

SCRIPT = """
distrl.train(Sign, distrl.PPO(**SMALL), steps=10**9, root_dir="run", eval_callback=lambda policy, row: row["retrun"])
"""


@pytest.mark.slow
def test_a_failing_eval_callback_stops_the_run_with_its_cause(tmp_path):
    assert "Experiment.eval_callback failed: KeyError: 'retrun'" in python(tmp_path, SCRIPT, code=1).stderr
