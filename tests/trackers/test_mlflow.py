import importlib
import json
import os
from unittest import mock

import pytest

from distrl.trackers.services import MLflow
from distrl.trackers.upload import Upload
from tests.trackers.helpers import add_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def use_store(tmp_path):
    """Names a folder as the store, and returns its client."""

    def use(name):
        os.environ["MLFLOW_TRACKING_URI"] = (tmp_path / name).as_uri()
        return importlib.import_module("mlflow").MlflowClient()

    with mock.patch.dict(os.environ, MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true"):
        pytest.importorskip("mlflow")
        yield use


def send(client, root, experiment="lamp"):
    """Returns the experiment's only run, and the env steps that it then has."""
    Upload(MLflow, experiment, root).finish()
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run.info.run_id, [point.step for point in client.get_metric_history(run.info.run_id, "train.x")]


def test_each_store_and_experiment_gets_each_row_once_even_after_a_deletion(use_store, tmp_path):
    add_rows(tmp_path, 10)
    first, _ = send(use_store("a"), tmp_path)
    add_rows(tmp_path, 20)
    assert send(use_store("b"), tmp_path)[1] == send(use_store("b"), tmp_path, "other")[1] == [10, 20]
    assert send(use_store("a"), tmp_path) == (first, [10, 20])
    use_store("a").delete_run(first)
    second, steps = send(use_store("a"), tmp_path)
    assert (second != first, steps) == (True, [10, 20])


def test_a_row_whose_request_failed_is_sent_again(use_store, tmp_path):
    client, upload = use_store("a"), Upload(MLflow, "lamp", tmp_path)
    add_rows(tmp_path, 10)
    upload.send_news()
    add_rows(tmp_path, 20, 30)
    with mock.patch.object(type(client), "log_batch", side_effect=ConnectionError), pytest.raises(ConnectionError):
        upload.send_news()
    upload.finish()
    assert send(client, tmp_path)[1] == [10, 20, 30]


def test_a_run_of_version_1_goes_on(use_store, tmp_path):
    client = use_store("a")
    run_id = client.create_run(client.create_experiment("lamp")).info.run_id
    add_rows(tmp_path, 10, 20)
    time = json.loads((tmp_path / "train" / "metrics.jsonl").read_text().splitlines()[0])["time"]
    for key in ("train.train_steps", "train.x"):
        client.log_metric(run_id, key, 0, int(time * 1000), 10)
    (tmp_path / "trackers").mkdir()
    state = {"format": 1, "place": "lamp", "run_id": run_id, "sent": {"train": time}}
    (tmp_path / "trackers" / "mlflow.json").write_text(json.dumps(state))
    assert send(client, tmp_path) == (run_id, [10, 20])
