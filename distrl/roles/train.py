"""The train role: sample, update, publish."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distrl.core.errors import Diverged, Interrupted, RunError
from distrl.replay import tables
from distrl.replay.connection import Connection
from distrl.replay.variables import Subscriber
from distrl.roles.train_log import TrainLog
from distrl.roles.trainee import Trainee
from distrl.runtime import explain, files
from distrl.runtime.config import Plan, operative_config
from distrl.runtime.export import save_model
from distrl.runtime.metrics import Metrics
from distrl.runtime.pulse import Pulse
from distrl.runtime.stop import Stop

_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


def train(plan: Plan, addresses: Sequence[str], root: Path, stop: Stop) -> None:
    with files.exclusive(root / "train", "learner"):
        shards = [Connection(address) for address in addresses]
        with Pulse(shards, "train", "train", plan, stop).beating() as pulse:
            pulse.counters = lambda: {"policies": {name: {} for name in plan.policies}}
            _Session(plan, root, shards, pulse, stop).run()


class _Session:
    """The learner, from one start to its exit."""

    def __init__(self, plan: Plan, root: Path, shards: list[Connection], pulse: Pulse, stop: Stop) -> None:
        self._plan, self._root, self._shards, self._pulse, self._stop = plan, root, shards, pulse, stop
        self._trainees = [Trainee(plan, own, root) for own in plan.policies.values()]
        self._metrics = Metrics(root / "train")
        self._arrived = threading.Event()
        self._server_id: int | None = None
        self._logs: dict[str, TrainLog] = {}

    def run(self) -> None:
        # From here on, so that the steps resumed from are never taken for a burst of speed.
        self._pulse.counters = lambda: self._progress() | {"policies": {name: {} for name in self._plan.policies}}
        self._pulse.join()
        self._open()
        status = "failed"
        try:
            self._train()
            self._finish()
            status = "finished"
        except Diverged:
            status = self._pulse.outcome = "diverged"
            raise
        except RunError as error:
            for trainee in self._trainees:
                trainee.save(must=True)
                self._logs[trainee.name].write()
            status = "interrupted" if isinstance(error, Interrupted) else "failed"
            raise
        finally:
            with contextlib.suppress(OSError):
                files.write_summary(self._root, self._summary(status))

    def _open(self) -> None:
        config = operative_config()
        try:
            files.write_text(self._root / "config.gin", config)
        except OSError as error:
            raise RunError(f"Cannot write to {self._root}: {error.strerror}.") from None
        (self._root / "summary.json").unlink(missing_ok=True)
        for trainee in self._trainees:
            trainee.connect(self._shards, self._arrived, self._last_generation(trainee))
            clock = trainee.clock
            self._metrics.rewind(trainee.name, clock.env_steps, clock.generation)
            self._metrics.write_text(trainee.name, "config", config, clock.env_steps)
            self._logs[trainee.name] = TrainLog(trainee, self._metrics, self._pulse)
        self._pulse.counters = self._counters

    def _last_generation(self, trainee: Trainee) -> int:
        """The newest one known outside the checkpoint, which may be old or missing."""
        published = Subscriber(self._shards[0], tables.variables(trainee.name), trainee.own.blank_weights).poll(4.0)
        return max(published.clock.generation if published else 0, self._metrics.last_generation(trainee.name))

    def _train(self) -> None:
        self._keep_house()
        while active := [trainee for trainee in self._trainees if not trainee.done]:
            self._arrived.clear()
            if not any([self._train_once(trainee) for trainee in active]):  # noqa: C419 - each gets its turn.
                self._pulse.doing(explain.FOR_DATA, active[0].reader.table)
                self._arrived.wait(_POLL_SECONDS)
            self._keep_house()

    def _train_once(self, trainee: Trainee) -> bool:
        # Taking a batch from a queue releases the collectors, which should then find the newest weights.
        if trainee.own.replay.is_queue and not trainee.variables.flush(_POLL_SECONDS):
            return False
        if (batch := trainee.reader.poll()) is None:
            return False
        self._pulse.doing(explain.TRAINING)
        with self._logs[trainee.name].around_update():
            trainee.train(batch)
        return True

    def _keep_house(self) -> None:
        self._stop.check()
        if self._server_id != self._pulse.server_id:
            self._server_id = self._pulse.server_id
            for trainee in self._trainees:
                trainee.greet_server()
        for trainee in self._trainees:
            trainee.keep_house()
            if not trainee.done:
                self._logs[trainee.name].write_if_late()

    def _finish(self) -> None:
        self._pulse.doing("saving")
        for trainee in self._trainees:
            trainee.put_up_for_eval(final=True)
            trainee.save(must=True)
            self._logs[trainee.name].write()
        self._pulse.outcome = "finished"
        self._pulse.beat_now()
        for trainee in self._trainees:
            save_model(
                trainee.own.policy, trainee.weights(), trainee.clock, self._root / "policies" / trainee.name / "greedy"
            )
        patience = self._plan.runtime.final_eval_timeout
        deadline = time.monotonic() + patience

        def evaluated() -> bool:
            nonlocal deadline
            self._keep_house()
            if all(trainee.final_eval for trainee in self._trainees):
                return True
            if (status := self._pulse.status()) and explain.alive(status, "eval"):
                deadline = time.monotonic() + patience
            return time.monotonic() > deadline

        self._pulse.wait(explain.FOR_EVAL, tables.candidates(self._trainees[0].name), evaluated)
        if not all(trainee.final_eval for trainee in self._trainees):
            log.warning(f"no eval role came within {patience:g} s, so the run ends without a final eval.")

    def _counters(self) -> dict[str, Any]:
        policies: dict[str, dict[str, float]] = {}
        for trainee in self._trainees:
            policies[trainee.name] = {"version": trainee.clock.version, "held": trainee.reader.held}
            if trainee.lag is not None:
                policies[trainee.name]["lag"] = trainee.lag
            if trainee.last_eval and trainee.last_eval.result:
                policies[trainee.name]["return_mean"] = trainee.last_eval.result["return_mean"]
        return self._progress() | {"policies": policies}

    def _progress(self) -> dict[str, Any]:
        return {
            "env_steps": min(trainee.clock.env_steps for trainee in self._trainees),
            "train_steps": min(trainee.clock.train_steps for trainee in self._trainees),
        }

    def _summary(self, status: str) -> dict[str, Any]:
        results = {trainee.name: trainee.final_eval for trainee in self._trainees}
        returns = [result["return_mean"] for result in results.values() if result]
        seconds = max(trainee.seconds for trainee in self._trainees)
        return {"status": status, **self._progress(), "seconds": seconds, "return_mean": max(returns, default=None)}
