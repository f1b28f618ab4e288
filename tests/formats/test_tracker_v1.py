"""Trackers' state for the run in `v1/`. Never write the samples again.

`v1_tracker/` is from when W&B had been sent one row of each role, and `v2_tracker/` from after all four.
"""

import json
import shutil
from pathlib import Path

import pytest

from distrl.trackers.services import WandB
from distrl.trackers.upload import Upload
from tests.trackers.helpers import wandb_on_loopback


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["v1_tracker", "v2_tracker"])
def test_the_same_run_gets_only_the_later_rows(sample, tmp_path):
    root = shutil.copytree(Path(__file__).parent / "v1", tmp_path / "run")
    shutil.copytree(Path(__file__).parent / sample, root / "trackers")
    (root / "summary.json").unlink()  # The stand-in for W&B takes no artifacts.
    with wandb_on_loopback(tmp_path) as server:
        server.histories["lamp", "a64d5984e2afc1a4"] = [json.dumps({"_step": n, "env_steps": "old"}) for n in (0, 1)]
        Upload(WandB, "lamp", root).finish()
    assert server.steps("lamp") == [["old", "old", 205, 205]]
