"""`v1_starts/` holds a run's `starts.jsonl` in format 1, with its folder renamed `/project`. Never write it again."""

import json
import shutil
from pathlib import Path

from distrl.saving.records import STARTS_FILE, record_start

SAMPLE = Path(__file__).parent / "v1_starts"


def test_a_new_start_keeps_the_earlier_lines_and_has_their_fields(tmp_path):
    root = shutil.copytree(SAMPLE, tmp_path / "run")
    record_start(root, "launcher")
    assert (root / STARTS_FILE).read_bytes().startswith((SAMPLE / STARTS_FILE).read_bytes())
    *earlier, new = map(json.loads, (root / STARTS_FILE).read_text().splitlines())
    assert [(start["format"], start["process"]) for start in earlier] == [(1, "train"), (1, "launcher")]
    for start in earlier:
        assert start.keys() <= new.keys()
        assert start["packages"]["dm-reverb"] == "0.14.0"
