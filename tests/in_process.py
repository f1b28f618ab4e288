"""Runs a whole experiment in this process: its roles take turns against a real Reverb server.

It suits a test of what a run computes and writes. Flags, signals, restarts, devices and `logs/` need `tests.cluster`.
"""

import contextlib
import io
import logging
import threading
from unittest import mock

from distrl.config.build import run_spec_without_env
from distrl.config.env_description import EnvDescription
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.config.run_settings import bind
from distrl.envs.parameters import set_parameters
from distrl.monitoring.reporter import Reporter
from distrl.roles.collect.collector import Collector
from distrl.roles.envs import open_eval_envs
from distrl.roles.evaluate.evaluator import Evaluator
from distrl.roles.processes import open_source
from distrl.roles.runner import take_turns
from distrl.roles.train.learner import Learner
from distrl.system.stop import Stop, stop_if_a_thread_fails
from tests.cluster import Results
from tests.ports import serving_run


class Run(Results):
    """A run's files, its `learner` (None until that is made), and all that its roles have logged as `output`."""

    def __init__(self, root):
        super().__init__(root)
        self.learner = None
        self.log = io.StringIO()

    @property
    def output(self):
        return self.log.getvalue()


def run_in_process(root, *bindings, gin_file=None, num_collectors=1, until=None):
    """Trains in `root` to the end, or until `until(run)`, and returns the `Run`. It raises the error of any role.

    A second call with the same `root` resumes.
    """
    run = Run(root)
    with own_gin_state(), _logging_to(run.log), contextlib.ExitStack() as stack:
        settings = bind(read_config([gin_file] if gin_file else [], list(bindings)))
        experiment, stop = settings.experiment, Stop()
        stack.enter_context(mock.patch.object(threading, "excepthook", threading.excepthook))
        stop_if_a_thread_fails(stop)
        if experiment.env_parameters:  # They are global to the process.
            stack.callback(set_parameters, {})
        tasks = () if experiment.is_offline else range(num_collectors)
        sources = [stack.enter_context(open_source(settings, task, 0, root, stop)) for task in tasks]
        eval_source = stack.enter_context(open_eval_envs(settings, stop)) if experiment.has_eval else None
        if sources or eval_source:
            run_spec, _ = sources[0] if sources else eval_source
        else:
            run_spec = run_spec_without_env(settings, EnvDescription.of_dataset(experiment, settings.config))
        for folder in ("train", "eval") if eval_source else ("train",):
            (root / folder).mkdir(parents=True, exist_ok=True)
        server = stack.enter_context(serving_run(run_spec, root))
        others = [("collect", Collector(*sources[task], [server], task, root, Reporter(), stop)) for task in tasks]
        if eval_source:
            others.append(("eval", Evaluator(*eval_source, server, root, Reporter(), stop)))
        run.learner = Learner(run_spec, list(run_spec.trained), [server], root, Reporter(lambda: _status(others)))
        roles = [run.learner, *(role for _, role in others)]
        take_turns(roles, until=lambda: run.learner.done or (until and until(run)), stop=stop)
    return run


def _status(roles):
    """As much of the server's status as the learner reads."""
    entries = [
        {"role": kind, "state": "alive", "activity": "", "policies": {}} | role.counters() for kind, role in roles
    ]
    return {"outcome": None, "roles": entries}


@contextlib.contextmanager
def _logging_to(stream):
    logger, handler = logging.getLogger("distrl"), logging.StreamHandler(stream)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
