"""One run with callbacks, a curriculum, eval envs and both trackers, which loses its learner, ends and resumes."""

import json
import signal
import traceback
import types

import psutil
import pytest

import distrl
from distrl.cli.results import track_command
from distrl.monitoring.metrics import read_rows
from distrl.tools.curves import read_run
from distrl.tools.playback import opened
from tests.ports import free_port
from tests.research.envs import Paid

pytestmark = pytest.mark.slow

PPO = distrl.PPO(hidden_sizes=[4], batch_size=64, sequence_length=8, epochs=1, minibatches=1)


class Notes(distrl.Callback):
    def __init__(self):
        self.rows, self.ends = {"train": [], "eval": []}, []

    def on_train(self, row):
        self.rows["train"].append(row)

    def on_eval(self, row):
        self.rows["eval"].append(row)

    def on_end(self, summary):
        self.ends.append(summary)


class Steering(distrl.Callback):
    """It raises the pay, kills the learner once eval has seen that, and finishes when collectors have it again."""

    has_killed = is_back = False

    def on_train(self, row):
        self.is_back |= row["generation"] > 1 and row.get("collect/return_mean", 0) >= 50

    def on_eval(self, row):
        self.set_env_parameters(pay=10)
        if row["env_parameters/pay"] == 10 and not self.has_killed:
            self.has_killed = True
            next(x for x in psutil.Process().children() if "distrl-train" in x.cmdline()).send_signal(signal.SIGKILL)
        return self.is_back


class Failing(distrl.Callback):
    def on_eval(self, row):
        return row["no such key"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    for module in ("wandb", "mlflow", "PIL"):
        pytest.importorskip(module)
    root, first, second = tmp_path_factory.mktemp("research") / "run", Notes(), Notes()
    settings = {
        "root_dir": root,
        "num_envs": 2,
        "vectorization": "subprocess",
        "eval_period": 500,
        "eval_episodes": 2,
        "env_parameters": {"pay": 1, "bonus": [(0, 0.0), (10**9, 1.0)], "name": "=text"},
        "eval_env": {"current": None, "fixed": None},
        "eval_env_arguments": {"fixed": {"pay": 3}},
        "best_eval_env": "fixed",
        "runtime": distrl.Runtime(wandb_project="tests", mlflow_experiment="tests", video_period=10**8),
    }
    store = (root.parent / "mlruns").as_uri()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, str(root.parent / "wandb"))
        quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
        for name, value in (quiet | {"MLFLOW_TRACKING_URI": store}).items():
            patch.setenv(name, value)
        summary = distrl.train(Paid, PPO, steps=10**7, callbacks=[first, Steering()], **settings)
        files = {
            role: [*read_rows(root / role / "metrics.jsonl"), *read_rows(root / role / "abandoned.jsonl")]
            for role in first.rows
        }
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        with pytest.raises(KeyError) as failure:
            distrl.train(Paid, PPO, steps=2 * 10**7, callbacks=[second, Failing()], **settings)
        patch.setenv("MLFLOW_TRACKING_URI", store)
        track_command("", [f"--root_dir={root}", "--mlflow_experiment=tests"])
        yield types.SimpleNamespace(
            root=root, first=first, second=second, summary=summary, files=files, error=failure.value
        )


def test_callbacks_get_every_row_once_and_in_order_across_a_restart(run):
    assert run.first.rows == {role: sorted(rows, key=lambda row: row["time"]) for role, rows in run.files.items()}
    assert {row["generation"] for row in run.first.rows["train"]} == {1, 2}


def test_returning_true_finishes_the_run_with_its_exports_and_final_eval(run):
    assert run.first.ends == [run.summary]
    assert (run.summary["status"], run.summary["return_mean"]) == ("finished", 15)
    assert run.summary["env_steps"] < 10**7
    assert (run.root / "policies" / "main" / "greedy" / "saved_model.pb").exists()


def test_a_callback_that_raises_ends_the_run_saved_with_its_traceback(run):
    assert traceback.extract_tb(run.error.__traceback__)[-1].line == 'return row["no such key"]'
    (summary,) = run.second.ends
    assert summary["status"] == "failed"
    assert (run.root / "train" / "checkpoints" / "main" / f"{summary['env_steps']:012d}.npz").exists()


def test_each_eval_env_has_its_curve_and_a_callbacks_parameters_survive_a_resume(run):
    for row, pay in ((run.first.rows["eval"][0], 1), (run.second.rows["eval"][0], 10)):
        assert row["env_parameters/bonus"] == pytest.approx(row["env_steps"] / 10**9)
        assert row["envs/current/return_mean"] == pytest.approx(5 * (pay + row["env_parameters/bonus"]))
        assert (row["envs/fixed/return_mean"], row["return_mean"], row["env_parameters/name"]) == (15, 15, "=text")
    assert list(read_run(run.root).returns) == ["main on current", "main on fixed"]


def test_play_takes_the_eval_env_that_picks_the_best(run):
    for changes in ({}, {"env": "tests.research.envs:Paid"}):
        with opened(run.root, None, "latest", changes) as playback:
            assert playback.results()["main"]["return_mean"] == 15


def test_each_start_is_on_record(run):
    starts = [json.loads(line) for line in (run.root / "starts.jsonl").read_text().splitlines()]
    first, *racing, resumed, last = (start["process"] for start in starts)
    # The launcher writes its line once it has seen training, which may be before or after the learner's restart.
    assert (first, sorted(racing), resumed, last) == ("train", ["launcher", "train"], "train", "launcher")


def test_mlflow_has_one_whole_run_although_it_was_down_for_the_resume(run):
    import mlflow

    assert "cannot send to mlflow" in (run.root / "logs" / "mlflow.log").read_text()
    client = mlflow.MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
    history = client.get_metric_history(tracked.info.run_id, "eval.envs.current.return_mean")
    sent = [(point.step, point.value) for point in history]
    assert len({point.timestamp for point in history}) == len(history)
    assert {
        (row["env_steps"], row["envs/current/return_mean"]) for row in read_rows(run.root / "eval" / "metrics.jsonl")
    } <= set(sent)
    assert {"train.time.collecting", "train.hyperparameters.learning_rate"} <= tracked.data.metrics.keys()
    assert (tracked.data.params["PPO.batch_size"], tracked.data.tags["Experiment.max_env_steps"]) == ("64", "20000000")
    assert {"videos", "policies", "config.gin"} <= {item.path for item in client.list_artifacts(tracked.info.run_id)}


def test_wandb_has_one_run_with_its_config_curves_video_and_policy(run):
    from wandb.proto.wandb_internal_pb2 import Record
    from wandb.sdk.internal.datastore import DataStore

    paths, records = sorted(run.root.glob("trackers/wandb/offline-run-*/*.wandb")), []
    for path in paths:
        store = DataStore()
        store.open_for_scan(str(path))
        records += map(Record.FromString, iter(store.scan_data, None))
        store.close()
    assert len(paths) == 1  # The resume has written the whole run again.
    rows = [{item.key or item.nested_key[0]: item.value_json for item in record.history.item} for record in records]
    steps = [int(row["env_steps"]) for row in rows if "eval/return_mean" in row]
    assert {row["env_steps"] for row in read_rows(run.root / "eval" / "metrics.jsonl")} <= set(steps)
    assert any("eval/video" in row for row in rows)
    assert any(item.key == "PPO.batch_size" for record in records for item in record.config.update)
    assert any(
        x.path.endswith("greedy/saved_model.pb") for record in records for x in record.artifact.manifest.contents
    )


def test_an_eval_env_with_other_spaces_is_refused(tmp_path):
    with pytest.raises(
        distrl.ConfigError, match="eval_env has other spaces: observation/shape is 3 here and 1 in the coll"
    ):
        distrl.train(Paid, PPO, eval_env_arguments={"size": 3}, root_dir=tmp_path)
