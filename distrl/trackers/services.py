"""Sends rows, settings and files to Weights & Biases or MLflow, through the same few methods.

A service is asked what it has of the run. So a row is sent until it has arrived, whichever store is now named.
"""

import abc
import contextlib
import fcntl
import functools
import importlib.util
import os
import re
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distrl.core.errors import missing_module
from distrl.system import files


class Entry(NamedTuple):
    """A row of metrics, or a video."""

    source: str  # Such as `train`, `eval/left` or `eval/video`.
    env_steps: int
    time: float
    content: dict[str, float] | Path

    @property
    def key(self) -> str:
        """Identifies the entry in its run. A video's time is left out, since copying the folder changes it."""
        return f"{self.source} {self.content.name if isinstance(self.content, Path) else self.time}"


class Service(abc.ABC):
    """One run in a tracker. Making one opens the run `run_id` in the project `place`, or starts it there."""

    setting: str  # The field of `Runtime` that names the project or experiment.
    module: str  # Its library.
    run_id: str

    @abc.abstractmethod
    def __init__(self, place: str, root: Path, run_id: str) -> None: ...

    @abc.abstractmethod
    def log_config(self, config: dict[str, Any]) -> None:
        """Sends the run's settings, at first and whenever a resume changes them."""

    @abc.abstractmethod
    def log_missing(self, entries: Sequence[Entry]) -> None:
        """Sends the entries that the service does not have. The first call gets all that the run has so far."""

    @abc.abstractmethod
    def log_files(self, paths: list[Path]) -> None:
        """Sends the files and folders that make the final policy."""

    @abc.abstractmethod
    def close(self, status: str | None) -> bool:
        """Ends the run, and returns whether every entry has arrived. `status` is the summary's, if there is one."""


def new_run_id() -> str:
    """Returns a random id for a run."""
    return secrets.token_hex(8)


def _run_name(root: Path) -> str:
    """Returns a run's name in the tracker: its folder's, and for a sweep's run also those of the folders above."""
    parts = root.absolute().parts
    return "/".join(parts[-3:]) if re.fullmatch(r"seed-\d+", parts[-1]) else parts[-1]


class Steps:
    """Gives each entry its step in W&B, for good: line N of `trackers/wandb.steps` has the key of step N.

    W&B tells only how many steps it has. This says which entries those are.
    """

    def __init__(self, root: Path) -> None:
        self._path = root / "trackers" / "wandb.steps"
        keys = self._path.read_text().splitlines() if self._path.exists() else []
        self._steps = {key: step for step, key in enumerate(keys)}
        self._count = len(keys)

    def numbered(self, entries: Iterable[Entry], least: int = 0) -> list[tuple[int, Entry]]:
        """Returns the entries with their steps, in order. A new entry gets no step below `least`."""
        by_key = {entry.key: entry for entry in entries}
        if new := [key for key in by_key if key not in self._steps]:
            new = [""] * (least - self._count) + new
            files.append(self._path, "".join(f"{key}\n" for key in new).encode())
            self._steps |= {key: step for step, key in enumerate(new, self._count)}
            self._count += len(new)
        return sorted((self._steps[key], entry) for key, entry in by_key.items())


class WandB(Service):
    """A run in Weights & Biases.

    Offline, each start writes the whole run again: `wandb sync` replaces a run's history, and does not add to it.
    """

    setting = "wandb_project"
    module = "wandb"

    def __init__(self, place: str, root: Path, run_id: str) -> None:
        self._wandb = importlib.import_module(self.module)
        self._place = place
        self._root = root
        # What it would measure and capture by itself is this process, and not the run.
        self._settings = self._wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
        os.environ.setdefault("WANDB_SHOW_WARNINGS", "false")  # `_step_count` would cause one.
        self._is_online = self._wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
        self._run = self._open_or_replace(run_id)
        self._steps = Steps(root)
        self.run_id = self._run.id
        self._run.define_metric("*", step_metric="env_steps")
        self._next_step = _step_count(self._run) if self._is_online else 0
        for folder in (root / "trackers" / "wandb").glob(f"offline-run-*-{run_id}*"):
            if not self._run.disabled and folder.name != Path(self._run.dir).parent.name:
                shutil.rmtree(folder)  # Syncing it later would replace the history with a shorter one.

    def log_config(self, config: dict[str, Any]) -> None:
        self._run.config.update(config, allow_val_change=True)

    def log_missing(self, entries: Sequence[Entry]) -> None:
        for step, (source, env_steps, _, content) in self._steps.numbered(entries, self._next_step):
            if step < self._next_step:
                continue
            if isinstance(content, Path):
                values = {source: self._wandb.Video(str(content), format="gif")}
            else:
                values = {f"{source}/{name}": x for name, x in content.items()}
            self._run.log(values | {"env_steps": env_steps}, step=step, commit=True)
            self._next_step = step + 1

    def log_files(self, paths: list[Path]) -> None:
        artifact = self._wandb.Artifact(f"policy-{self.run_id}", "model")
        for path in paths:
            (artifact.add_dir if path.is_dir() else artifact.add_file)(str(path), path.name)
        self._run.log_artifact(artifact)

    def close(self, status: str | None) -> bool:
        """Finishes the run, and opens it again to count its rows, since `finish` also returns if W&B refused them."""
        exit_code = int(status not in (None, "finished", "interrupted"))
        self._run.finish(exit_code)
        if not self._is_online:
            return True
        again = self._open(self.run_id)
        is_short = again.resumed and _step_count(again) < self._next_step
        again.define_metric("*", step_metric="env_steps")
        again.finish(exit_code)
        return not is_short

    def _open_or_replace(self, run_id: str) -> Any:
        """Opens the run, or a new one if it was deleted.

        W&B refuses the id of a deleted run with the same error as an outage gives. So the run gets a new id only if
        the old one fails a second time, just after W&B has answered.
        """
        for _ in range(2):
            try:
                return self._open(run_id)
            except self._wandb.errors.CommError:
                self._wandb.teardown()  # Or else the library takes the id to be in use.
                _ = self._wandb.Api().viewer  # Raises in an outage.
        return self._open(new_run_id())

    def _open(self, run_id: str) -> Any:
        entity, _, project = self._place.rpartition("/")
        return self._wandb.init(
            id=run_id,
            resume="allow" if self._is_online else None,
            entity=entity or None,
            project=project,
            name=_run_name(self._root),
            dir=str(self._root / "trackers"),
            settings=self._settings,
        )


def _step_count(run: Any) -> int:
    """Returns how many steps W&B has. Newer releases say so only after a `log`, and one for a past step adds no row."""
    run.log({}, step=-1, commit=False)
    return int(run.step)


class MLflow(Service):
    """A run in MLflow. MLflow picks its own ids, so `run_id` is a tag of the run."""

    setting = "mlflow_experiment"
    module = "mlflow"
    _TAG = "distrl_run"
    _LAST_METRIC = "train_steps"  # Every row has it. It is sent last, so a row is whole if MLflow has this one.

    def __init__(self, place: str, root: Path, run_id: str) -> None:
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # Newer releases refuse a folder as the store.
        self.run_id = run_id
        self._mlflow = importlib.import_module(self.module)
        with _store_locked(self._mlflow.get_tracking_uri()):
            self._client = self._mlflow.MlflowClient()
            experiment = self._mlflow.set_experiment(place).experiment_id
        # In version 1 of the state, `run_id` is MLflow's own.
        fields = (f"tags.{self._TAG}", "attributes.run_id")
        found = [run for field in fields for run in self._client.search_runs([experiment], f"{field} = '{run_id}'")]
        run = found[0] if found else self._client.create_run(experiment, None, {self._TAG: run_id}, _run_name(root))
        self._id = run.info.run_id
        self._client.update_run(self._id, "RUNNING")
        self._rows_there = functools.cache(self._read_rows)
        self._videos_there = functools.cache(self._read_videos)

    def log_config(self, config: dict[str, Any]) -> None:
        """Logs new settings as parameters. Those can never change, so a value that a resume changes becomes a tag."""
        known = self._client.get_run(self._id).data
        entities = self._mlflow.entities
        texts = {_key(name): str(value)[:500] for name, value in config.items()}
        latest = known.params | known.tags
        new = [entities.Param(*item) for item in texts.items() if item[0] not in known.params]
        changed = [entities.RunTag(name, text) for name, text in texts.items() if latest.get(name, text) != text]
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def log_missing(self, entries: Sequence[Entry]) -> None:
        for source, env_steps, time, content in entries:
            milliseconds = int(time * 1000)
            if isinstance(content, Path):
                if content.name not in self._videos_there(source):
                    self._client.log_artifact(self._id, str(content), f"videos/{_key(source)}")
            elif (milliseconds, env_steps) not in self._rows_there(source):
                metrics = [
                    self._mlflow.entities.Metric(_key(f"{source}/{name}"), content[name], milliseconds, env_steps)
                    for name in sorted(content, key=lambda name: name == self._LAST_METRIC)
                ]
                self._client.log_batch(self._id, metrics, synchronous=True)

    def log_files(self, paths: list[Path]) -> None:
        for path in paths:
            self._client.log_artifact(self._id, str(path))

    def close(self, status: str | None) -> bool:
        if status:
            state = {"finished": "FINISHED", "interrupted": "KILLED"}.get(status, "FAILED")
            self._client.set_terminated(self._id, state)
        return True

    def _read_rows(self, source: str) -> set[tuple[int, int]]:
        """Returns the time and the step of each row that MLflow has from one source."""
        history = self._client.get_metric_history(self._id, _key(f"{source}/{self._LAST_METRIC}"))
        return {(point.timestamp, point.step) for point in history}

    def _read_videos(self, source: str) -> set[str]:
        """Returns the name of each video that MLflow has from one source."""
        return {Path(video.path).name for video in self._client.list_artifacts(self._id, f"videos/{_key(source)}")}


@contextlib.contextmanager
def _store_locked(store: str) -> Iterator[None]:
    """Waits for other senders to `store`. Runs that start together would damage a new database as they make it."""
    name = f"distrl-mlflow-{os.getuid()}-{zlib.crc32(store.encode()):08x}.lock"
    with Path(tempfile.gettempdir(), name).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _key(name: str) -> str:
    """Returns a name that MLflow takes. Its file store makes a path of each, so `a` and `a/b` would collide."""
    return re.sub(r"[^\w. -]", "_", name.replace("/", "."))[:250]


SERVICES: tuple[type[Service], ...] = (WandB, MLflow)


def check_installed(kinds: Iterable[type[Service]]) -> None:
    """Raises, with the way to install it, if a service's library is missing."""
    for kind in kinds:
        spec = importlib.util.find_spec(kind.module)
        if not (spec and spec.origin):  # The folder of an earlier run's files can pass for a package.
            raise missing_module(f"Runtime.{kind.setting}", ImportError(name=kind.module))
