"""Eval, from its start to its exit. It never touches the episode table."""

import contextlib
import time
from pathlib import Path

from distrl.config.run_spec import RunSpec
from distrl.core import files
from distrl.core.stop import Stop
from distrl.envs.paced import AnyEnvs
from distrl.monitoring.heartbeat import HeartbeatSender
from distrl.replay import tables
from distrl.replay.messages import Activity
from distrl.replay.reverb.client import connect_role
from distrl.roles.evaluate.evaluator import Evaluator

_POLL_SECONDS = 0.1


def evaluate(run_spec: RunSpec, envs: dict[str, AnyEnvs], address: str, root: Path, stop: Stop) -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(files.exclusive(root / "eval", "distrl-eval"))
        (connection,) = connect_role([address], root)
        heartbeat = stack.enter_context(HeartbeatSender([connection], "eval", "eval", run_spec, stop).beating())
        evaluator = Evaluator(run_spec, envs, connection, root, heartbeat, stop)
        stack.callback(evaluator.close)
        heartbeat.counters = evaluator.counters
        heartbeat.stops_on = {"diverged"}
        heartbeat.join()
        while not evaluator.done:
            stop.check()
            stop.reclaim_signals()
            evaluator.pull()
            if names := evaluator.due():
                evaluator.judge(names)
                continue
            if missing := [name for name in run_spec.policies if name not in evaluator.newest]:
                heartbeat.doing(Activity.FOR_WEIGHTS, tables.candidates(missing[0]))
            else:
                heartbeat.doing(Activity.IDLE_UNTIL_EVAL)
            time.sleep(_POLL_SECONDS)
        heartbeat.wait(Activity.FOR_SERVER, "", evaluator.delivered)
