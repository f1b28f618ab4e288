"""Which changes to a module's records tell calls apart, and how a config sets them again."""

import argparse
import importlib
import pickle
import sys
import time
from pathlib import Path

import pytest

import distrl
from distrl.config.gin.statements import read_statements
from distrl.config.history import flat_settings
from distrl.config.python import changes
from distrl.config.run_settings import call_digest
from distrl.launch import api

OPTIONS = """
import dataclasses, enum, os, pathlib
class Mode(enum.Enum):
    EASY, HARD = 1, 2
@dataclasses.dataclass
class Options:
    mode: Mode = Mode.EASY
    out: pathlib.Path = pathlib.Path("out")
    steps: int = 1
args, whole, cfg, table, START, LOG = None, None, Options(), {"pay": 1, "steps": 1}, None, None
run = {"name": os.urandom(4).hex(), "pay": 1}
"""
PAYING = """
import gymnasium, options
from options import cfg
class Env(gymnasium.Env):
    def seen(self):
        import late
        args = options.args
        return [args.pay, cfg.mode.name, options.table["pay"], repr(options.whole), args.steps, late.PAY]
"""


@pytest.fixture
def options(tmp_path, monkeypatch):
    (tmp_path / "options.py").write_text(OPTIONS)
    (tmp_path / "late.py").write_text("PAY = 1")
    (tmp_path / "paying.py").write_text(PAYING)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("options")
    forget()


def forget():
    for name in ("options", "paying", "late"):
        sys.modules.pop(name, None)


def settings_of(steps):
    return api.setup_of(importlib.import_module("paying").Env, distrl.PPO(), steps, 0, None, None, {})


@pytest.mark.slow
def test_the_calls_steps_a_time_and_an_open_file_do_not_tell_calls_apart(options, tmp_path):
    options.args = argparse.Namespace(pay=2, steps=1)
    first = settings_of(steps=1)
    with (tmp_path / "log").open("a") as options.LOG:
        options.args.log = options.LOG
        options.START = time.time()
        options.args.steps = options.cfg.steps = options.table["steps"] = 5
        same = settings_of(steps=5)
    assert call_digest(first) == call_digest(same)
    tasks = [flat_settings(one.config.bindings.values(), [], with_helpers=True) for one in (first, same)]
    assert tasks[0] == tasks[1]

    (args,) = (change.value() for change in same.state.changes.values if change.name == "options:args")
    assert (args.pay, args.steps) == (2, 5)
    with pytest.raises(distrl.ConfigError, match=r"options:args\.log, which cannot reach the roles"):
        args.log.write("text")
    assert isinstance(pickle.loads(pickle.dumps(args.log)), changes.Uncopyable)  # noqa: S301

    options.run["pay"] = 3  # Its name differs at every import.
    assert call_digest(settings_of(steps=5)) != call_digest(same)


def test_a_config_sets_plain_objects_again_and_reaches_a_module_that_is_imported_late(options, tmp_path):
    options.args = argparse.Namespace(pay=2, steps=9)
    options.cfg.mode = options.Mode.HARD
    options.table["pay"] = 3
    options.whole = argparse.Namespace(inner=options.Options(options.Mode.HARD, Path("a/b")))
    importlib.import_module("late").PAY = 4
    (tmp_path / "config.gin").write_text(settings_of(steps=9).config.text())
    seen = sys.modules["paying"].Env().seen()
    forget()
    with changes.installed(changes.recorded(read_statements([tmp_path / "config.gin"], []))):
        again = importlib.import_module("paying").Env().seen()
    assert again == seen == [2, "HARD", 3, seen[3], 9, 4]
