"""Weights & Biases and MLflow, each behind the same few methods."""

import abc
import importlib
import re
import secrets
from pathlib import Path
from typing import Any


class Service(abc.ABC):
    """Making one opens its run: that of `run_id`, or else a new one."""

    setting: str  # Of `Runtime`.
    module: str
    run_id: str

    @abc.abstractmethod
    def __init__(self, place: str, root: Path, run_id: str | None) -> None: ...

    @abc.abstractmethod
    def log_config(self, config: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def log_numbers(self, numbers: dict[str, float], env_steps: int, time: float) -> None: ...

    @abc.abstractmethod
    def log_video(self, name: str, path: Path, env_steps: int) -> None: ...

    @abc.abstractmethod
    def log_files(self, paths: list[Path]) -> None:
        """Files and folders, which make the final policy."""

    @abc.abstractmethod
    def close(self, status: str | None) -> None:
        """`status` is the summary's, if the run has ended."""


def _name_of(root: Path) -> str:
    """A sweep's runs are told apart by the folders above them."""
    parts = root.absolute().parts
    return "/".join(parts[-3:]) if re.fullmatch(r"seed-\d+", parts[-1]) else parts[-1]


class WandB(Service):
    setting, module = "wandb_project", "wandb"

    def __init__(self, place: str, root: Path, run_id: str | None) -> None:
        self._wandb, (entity, _, project) = importlib.import_module(self.module), place.rpartition("/")
        self.run_id = run_id or secrets.token_hex(8)
        # What it would measure and capture by itself is this process, and not the run.
        settings = self._wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
        where = {"entity": entity or None, "project": project, "dir": str(root / "trackers")}
        self._run = self._wandb.init(id=self.run_id, resume="allow", name=_name_of(root), settings=settings, **where)
        self._run.define_metric("*", step_metric="env_steps")

    def log_config(self, config: dict[str, Any]) -> None:
        self._run.config.update(config, allow_val_change=True)

    def log_numbers(self, numbers: dict[str, float], env_steps: int, time: float) -> None:
        self._run.log(numbers | {"env_steps": env_steps})

    def log_video(self, name: str, path: Path, env_steps: int) -> None:
        self._run.log({name: self._wandb.Video(str(path), format="gif"), "env_steps": env_steps})

    def log_files(self, paths: list[Path]) -> None:
        artifact = self._wandb.Artifact(f"policy-{self.run_id}", "model")
        for path in paths:
            (artifact.add_dir if path.is_dir() else artifact.add_file)(str(path), path.name)
        self._run.log_artifact(artifact)

    def close(self, status: str | None) -> None:
        self._run.finish(int(status in ("failed", "diverged")))


class MLflow(Service):
    setting, module = "mlflow_experiment", "mlflow"

    def __init__(self, place: str, root: Path, run_id: str | None) -> None:
        self._mlflow = importlib.import_module(self.module)
        self._client = self._mlflow.MlflowClient()
        if not run_id:
            experiment = self._mlflow.set_experiment(place).experiment_id
            run_id = self._client.create_run(experiment, run_name=_name_of(root)).info.run_id
        self.run_id = str(run_id)
        self._client.update_run(self.run_id, "RUNNING")

    def log_config(self, config: dict[str, Any]) -> None:
        """A parameter can never change, so a tag has the value that a resume gives it."""
        known, entities = self._client.get_run(self.run_id).data.params, self._mlflow.entities
        texts = {_key(name): str(value)[:500] for name, value in config.items()}
        new = [entities.Param(*item) for item in texts.items() if item[0] not in known]
        changed = [entities.RunTag(name, text) for name, text in texts.items() if known.get(name, text) != text]
        self._client.log_batch(self.run_id, params=new, tags=changed)

    def log_numbers(self, numbers: dict[str, float], env_steps: int, time: float) -> None:
        metrics = [
            self._mlflow.entities.Metric(_key(name), x, int(time * 1000), env_steps) for name, x in numbers.items()
        ]
        self._client.log_batch(self.run_id, metrics)

    def log_video(self, name: str, path: Path, env_steps: int) -> None:
        self._client.log_artifact(self.run_id, str(path), f"videos/{_key(name)}")

    def log_files(self, paths: list[Path]) -> None:
        for path in paths:
            self._client.log_artifact(self.run_id, str(path))

    def close(self, status: str | None) -> None:
        if status:
            self._client.set_terminated(
                self.run_id, {"finished": "FINISHED", "interrupted": "KILLED"}.get(status, "FAILED")
            )


def _key(name: str) -> str:
    """MLflow's file store makes a path of each key, so `a` and `a/b` would collide. It takes few other characters."""
    return re.sub(r"[^\w. -]", "_", name.replace("/", "."))[:250]


SERVICES: tuple[type[Service], ...] = (WandB, MLflow)
