"""`v1_tracker/` holds how far W&B had got with `v1/`, after one row of each role. Never write it again."""

import shutil
from pathlib import Path
from unittest import mock

from distrl.trackers.services import WandB
from distrl.trackers.upload import Upload


def test_the_same_run_gets_only_the_later_rows(tmp_path):
    root = shutil.copytree(Path(__file__).parent / "v1", tmp_path / "run")
    shutil.copytree(Path(__file__).parent / "v1_tracker", root / "trackers")
    kind = mock.create_autospec(WandB, module=WandB.module)
    kind.return_value.run_id = "a64d5984e2afc1a4"
    service = Upload(kind, "lamp", root).send_news()
    kind.assert_called_once_with("lamp", root, "a64d5984e2afc1a4")
    assert [call.args[1] for call in service.log_numbers.call_args_list] == [205, 205]
