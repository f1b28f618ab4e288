"""A change to a module counts only if the roles' code can read it, and a config can set a plain one again."""

import argparse
import importlib
import sys
import time
from pathlib import Path

import gymnasium
import pytest

import distrl
from distrl.config.gin.statements import read_statements
from distrl.config.python import changes
from distrl.config.script.reach import Reach, held_by_packages
from distrl.launch import api, folders

OPTIONS = """
import dataclasses, enum, logging, pathlib
class Mode(enum.Enum):
    EASY, HARD = 1, 2
@dataclasses.dataclass
class Options:
    mode: Mode = Mode.EASY
    out: pathlib.Path = pathlib.Path("out")
    steps: int = 1
args, whole, cfg, table, START, LOG, PAY = None, None, Options(), {"pay": 1, "steps": 1}, None, None, 1
def report(): print(START, file=LOG)
def pay(): return PAY
"""
PAYING = """
import logging, gymnasium, options
from options import cfg
log = logging.getLogger(__name__)
class Env(gymnasium.Env):
    def seen(self):
        log.info("seen")
        return [options.args.pay if options.args else 0, cfg.mode.name, options.table["pay"], repr(options.whole)]
def unused():
    import late
"""


@pytest.fixture
def options(tmp_path, monkeypatch):
    (tmp_path / "options.py").write_text(OPTIONS)
    (tmp_path / "late.py").touch()
    (tmp_path / "paying.py").write_text(PAYING)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("options")
    forget()


def forget():
    for name in ("options", "paying"):
        sys.modules.pop(name, None)


def setup():
    return api.setup_of(importlib.import_module("paying").Env, distrl.PPO(), None, 0, None, None, {})


@pytest.mark.slow
def test_only_what_the_env_reads_tells_calls_apart(options, tmp_path):
    options.args = argparse.Namespace(pay=2, steps=1)
    first = setup()
    with (tmp_path / "log").open("a") as options.LOG:
        options.args.log, options.START = options.LOG, time.time()
        options.args.steps = options.cfg.steps = options.table["steps"] = 5
        same = setup()
    options.args.pay = 3
    assert folders.call_of(first) == folders.call_of(same) != folders.call_of(setup())
    carried = {change.name: change.problem for change in same.state.changes.values}
    assert carried == dict.fromkeys(["options:args", "options:cfg", "paying:cfg", "options:table", "options:START"], "")


def test_a_config_sets_plain_objects_again(options, tmp_path):
    options.args, options.cfg.mode, options.table["pay"] = argparse.Namespace(pay=2), options.Mode.HARD, 3
    options.whole = argparse.Namespace(inner=options.Options(options.Mode.HARD, Path("a/b")))
    (tmp_path / "config.gin").write_text(setup().config.text())
    seen = sys.modules["paying"].Env().seen()
    forget()
    with changes.installed(changes.recorded(read_statements([tmp_path / "config.gin"], []))):
        paying = importlib.import_module("paying")
    assert (paying.Env().seen(), seen[:3], paying.cfg.steps) == (seen, [2, "HARD", 3], 1)


def test_a_function_that_another_package_has_registered_can_be_reached(options, monkeypatch):
    monkeypatch.setattr(gymnasium, "plugins", {"pay": options.pay}, raising=False)
    assert [one for one in held_by_packages() if one is options.pay or one is options.report] == [options.pay]


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        ("return options.START", False),
        ("return options.report()", False),
        ("return options.PAY", True),
        ("return [options.pay() for _ in 'a']", True),
        ("return getattr(options, name)", True),
        ("return vars(options)", True),
        ("return options.__dict__[name]", True),
        ("return sys.modules[name].PAY", True),
        ("return eval(name)", True),
        ("return load('options:pay')", True),
        ("return load('late:Env-v0')", True),
        ("from options import PAY", True),
    ],
)
def test_a_value_counts_if_code_names_it_or_might(options, body, counts):
    space = {"options": options, "sys": sys}
    exec(f"def make(name): {body}", space)  # noqa: S102
    assert Reach([space["make"]], False, {"late"}).includes(options, ("PAY",), 1) == counts
