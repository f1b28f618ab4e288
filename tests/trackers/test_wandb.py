import subprocess
import sys
from unittest import mock

import pytest

from distrl.core.errors import ConfigError, RunError
from distrl.trackers import upload
from distrl.trackers.services import Entry, Steps, WandB
from tests.trackers.helpers import add_rows, wandb_on_loopback


@pytest.fixture
def server(tmp_path):
    with wandb_on_loopback(tmp_path) as server:
        yield server


def send(root, project="lamp"):
    upload.Upload(WandB, project, root).finish()


def test_an_entry_keeps_its_step_and_a_new_one_goes_after_all_that_wandb_has(tmp_path):
    first, second, late = (Entry("train", 0, time, {}) for time in (2.0, 3.0, 1.0))
    assert Steps(tmp_path).numbered([first, second]) == [(0, first), (1, second)]
    assert Steps(tmp_path).numbered([late, second], least=5) == [(1, second), (5, late)]
    assert Steps(tmp_path).numbered([late, first]) == [(0, first), (5, late)]


@pytest.mark.slow
def test_rows_are_sent_until_wandb_has_them(server, tmp_path):
    add_rows(tmp_path, 10, 20)
    server.refusals = 2
    with mock.patch.object(upload, "_ATTEMPTS", 1), pytest.raises(RunError):
        send(tmp_path)
    assert server.steps("lamp") == [[]]
    add_rows(tmp_path, 30, role="eval")
    send(tmp_path)
    assert server.steps("lamp") == [[10, 20, 30]]


@pytest.mark.slow
def test_another_project_and_a_deleted_run_get_the_whole_run(server, tmp_path):
    add_rows(tmp_path, 10)
    send(tmp_path, "other")
    add_rows(tmp_path, 20)
    send(tmp_path)
    assert (server.steps("other"), server.steps("lamp")) == ([[10]], [[10, 20]])
    server.deleted = {name for _, name in server.histories}
    server.histories.clear()
    sender = upload.Upload(WandB, "lamp", tmp_path)
    sender.send_news()
    with pytest.raises(ConfigError, match="Another distrl track"):
        send(tmp_path)
    sender.finish()
    assert server.steps("lamp") == [[10, 20]]


@pytest.mark.slow
def test_an_offline_run_that_was_resumed_syncs_whole_and_goes_on_online(server, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        for env_steps in (10, 20):
            add_rows(tmp_path, env_steps)
            send(tmp_path)
        sys.modules["wandb"].teardown()
    (folder,) = tmp_path.glob("trackers/wandb/offline-run-*")
    subprocess.run([sys.executable, "-m", "wandb", "sync", folder], cwd=tmp_path, check=True)
    assert server.steps("lamp") == [[10, 20]]
    add_rows(tmp_path, 30)
    send(tmp_path)
    assert server.steps("lamp") == [[10, 20, 30]]
    assert not folder.exists()
