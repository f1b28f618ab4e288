"""What a script has changed in its modules reaches the roles, and tells one call's folder from another's."""

import importlib
import json
import pickle
import sys
import textwrap
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import distrl
from distrl.config.history import flat_settings, setting_differences
from distrl.config.python import pickling, script_state
from distrl.config.python.digests import Digester, digest
from distrl.config.run_settings import call_digest
from distrl.launch import api, folders
from distrl.launch.start import read_setup
from distrl.sweeps.space import checked_space
from tests.cluster import SCRIPTS
from tests.library.helpers import command
from tests.toy_envs import Sign

HELPER = """
GRAVITY, EARLY, CONFIG = 1, 1, {"size": 1}
"""
LATE = """
import gin
WIDTH = 1
@gin.configurable
def depth(layers=1): return layers
"""
ARMS = """
import dataclasses, os, sys, threading, time
import gin, gymnasium, numpy as np
import helper
from helper import CONFIG, EARLY

@dataclasses.dataclass
class Options:
    level: int = 1

class Guarded:
    def __init__(self): self.lock, self.level = threading.Lock(), 1

BEST, ITEMS, TABLE, OPTIONS, GUARDED, GONE = 1, [1], np.ones(2), Options(), Guarded(), 1
EASY, HARD = Options(), Options()
MODE, SOURCE, _hidden = EASY, None, 1
LOCK, STARTED, RNG, ROLE, client = threading.Lock(), time.time(), np.random.default_rng(), os.getenv("ROLE"), None

def connect():
    global client
    client = client or threading.Lock()

TOKEN, LOGIN, CACHE = '', {'user': 'a', 'password': ''}, {}
def bonus(): return 1
def base(): return BEST
def level(options=OPTIONS): return options.level

class Arms(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(3)
    pay = 1
    made = 0
    def __init__(self, size=1):
        self.size = size
        Arms.made += 1
        connect()
    def scale(self): return 1
    def reset(self, *, seed=None, options=None):
        CACHE[seed] = 1
        return 0, {}
    def step(self, action): return 0, float(BEST * self.pay), True, False, {}
    def seen(self):
        from late import WIDTH, depth
        return {
            "rebound": BEST, "list": ITEMS, "array": TABLE.tolist(), "dataclass": OPTIONS.level, "default": level(),
            "beside a lock": GUARDED.level, "deleted": "GONE" in globals(), "identity": MODE is HARD,
            "secrets": [TOKEN, LOGIN],
            "private": _hidden, "class": self.pay, "function": bonus(), "wrapped": base(), "method": self.scale(),
            "helper": helper.GRAVITY, "imported before": EARLY, "shared": [CONFIG, CONFIG is helper.CONFIG],
            "late": WIDTH, "gin": depth(), "variable": os.getenv("PAY"), "registered": self.size,
            "patch": gymnasium.Env.close(self),
        }

gymnasium.register("Arms-v0", "arms:Arms")
"""
ROLE = """
import json, os, gymnasium
from distrl.config import run_settings
run_settings.unpack(os.open("packed", os.O_RDONLY))
print(json.dumps([gymnasium.make("arms:Arms-v0").unwrapped.seen(), __import__("arms").ROLE]))
"""
SCRIPT = """
import functools, json, os, subprocess, sys
import gin, gymnasium, arms, helper, late, distrl
from distrl.config import run_settings
from distrl.launch import api

arms.BEST, arms.MODE, arms._hidden, arms.Arms.pay, arms.bonus = 2, arms.HARD, 2, 2, lambda: 2
arms.ITEMS.append(2)
arms.TABLE[0] = arms.OPTIONS.level = arms.GUARDED.level = helper.CONFIG["size"] = 2
helper.GRAVITY = helper.EARLY = late.WIDTH = 2
del arms.GONE
arms.TOKEN = arms.LOGIN['password'] = 'hunter2'
base, scale = arms.base, arms.Arms.scale
arms.base = functools.wraps(base)(lambda: base() + 1)
arms.Arms.scale = lambda self: scale(self) + 1
gymnasium.Env.close = lambda self: 2
gin.bind_parameter("depth.layers", 2)
os.environ["PAY"] = "2"
gymnasium.spec("Arms-v0").kwargs["size"] = 2
seen = gymnasium.make("Arms-v0").unwrapped.seen()
arms.client = None

setup = api.setup_of("Arms-v0", distrl.PPO(), None, 0, None, None, {})
open("packed", "wb").write(run_settings.pack(setup).with_env)
role = subprocess.check_output([sys.executable, "role.py"], env=os.environ | {"ROLE": "its own"})
print(json.dumps([seen, *json.loads(role), setup.config.text()]))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in {"helper": HELPER, "late": LATE, "arms": ARMS, "role": ROLE}.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    gymnasium.registry.pop("Arms-v0", None)
    for name in ("helper", "late", "arms"):
        sys.modules.pop(name, None)


def python(folder, text, code=0):
    (folder / "script.py").write_text(textwrap.dedent(text))
    return command(folder, sys.executable, "script.py", code=code)


def setup_of(env, **experiment):
    steps, seed = experiment.pop("steps", None), experiment.pop("seed", 0)
    return api.setup_of(env, experiment.pop("algorithm", distrl.PPO()), steps, seed, None, None, experiment)


def folder_of(env, **experiment):
    setup = setup_of(env, **experiment)
    root = api.folder_of(setup, None)
    folders.mark(root, call_digest(setup))
    return root


def test_a_role_sees_every_change_and_keeps_what_the_script_left_alone(project):
    in_script, in_role, own, config = json.loads(python(project, SCRIPT).stdout)
    assert (in_role, own) == (in_script, "its own")
    assert [in_role[name] for name in ("rebound", "default", "wrapped", "imported before", "gin")] == [2, 2, 3, 1, 2]
    assert ("'arms:BEST': 2" in config, "late.depth.layers = 2" in config) == (True, True)
    assert "hunter2" not in config
    assert not [name for name in ("STARTED", "RNG", "LOCK", "client", "TOKEN") if f"arms:{name}" in config]


@pytest.mark.slow
def test_a_change_that_cannot_be_carried_is_refused_by_name_once_the_env_uses_it(project):
    text = """
    import arms, distrl
    arms.BEST = (x for x in [1])
    distrl.train(arms.Arms, distrl.PPO(), wrappers=[lambda env: next(arms.BEST) and env])
    """
    assert "The script has changed arms:BEST, which cannot reach" in python(project, text, 1).stderr


@pytest.mark.slow
def test_the_learner_and_a_later_play_have_the_scripts_changes(project):
    (project / "sinks.py").write_text(
        "import gin\nNAME = 'unchanged'\n@gin.configurable\ndef sink(role, row): open(f'{role}-{NAME}', 'w')"
    )
    text = """
    import arms, sinks, distrl
    arms.BEST, arms.Arms.pay, sinks.NAME = 2, 3, "changed"
    lines = ["import sinks", "Experiment.env = 'arms:Arms-v0'", "Runtime.metrics_sinks = [@sink]"]
    print(distrl.run("ppo.gin", [*lines, "Experiment.max_env_steps = 1000"], "run")["return_mean"])
    """
    assert (python(project, text).stdout, (project / "train-changed").exists()) == ("6.0\n", True)
    play = (SCRIPTS / "distrl", "play", "--root_dir=run", "--json")
    assert json.loads(command(project, *play).stdout)["return_mean"] == 6
    with (project / "run/config.gin").open("a") as config:
        config.write("distrl.script_state.digests = {'arms:TABLE': 'other'}\n")
    assert "had changed arms:TABLE" in command(project, *play, code=2).stderr


def test_a_changed_module_gets_another_folder_though_a_new_token_does_not(project):
    arms = importlib.import_module("arms")
    first = folder_of(arms.Arms)
    arms.TABLE[0] = 2
    assert (first.name, folder_of(arms.Arms) != first) == ("ppo_Arms", True)
    arms.TABLE[0], arms.TOKEN = 1, "new"
    assert folder_of(arms.Arms) == first


def test_each_call_has_a_folder_of_its_own_and_finds_it_again(project, monkeypatch):
    monkeypatch.setattr("distrl.config.python.modules.watched", dict)
    source = """
    import functools, numpy as np
    class Maker:
        def __init__(self, pay): self.pay = pay
        def __call__(self): return self.pay
    class Env:
        level = pay
    def closure(pay): return lambda: pay
    def by_global(): return pay
    envs = [closure(pay), closure(np.full(2, pay)), closure({pay, "a"}), lambda: pay, lambda pay=pay: pay, by_global]
    envs += [functools.partial(Maker, pay), Maker(pay), Maker(pay).__call__, Env]
    """

    def names(pay, **more):
        space = {"__name__": "__main__", "pay": pay}
        exec(textwrap.dedent(source), space)  # noqa: S102
        gymnasium.registry["Arms-v0"] = gymnasium.envs.registration.EnvSpec("Arms-v0", "x:Y", kwargs={"pay": pay})
        found = [folder_of(env, **more) for env in (*space["envs"], "Arms-v0")]
        settings = ({"seed": pay}, {"algorithm": distrl.PPO(epochs=pay)}, {"env_arguments": {"x": np.full(2, pay)}})
        return found + [folder_of("CartPole-v1", **one, **more) for one in settings]

    first, second = names(1), names(5)
    assert len({*first, *second}) == 28
    assert names(5, steps=7) + names(1, max_seconds=7) == second + first


def test_a_scripts_clock_token_free_arguments_and_unused_globals_do_not_count():
    source = """
    import argparse, logging, time
    args = argparse.Namespace(pay=pay, steps=other, root_dir=f"runs/{other}/", num_collectors=other)
    start, log = time.time(), logging.getLogger("a")
    calls, history, api_key = other, [other], str(other)
    class Env:
        def step(self, action):
            log.info(start, api_key)
            return args.pay
    """

    def digest_of(pay, other, steps):
        space = {"__name__": "__main__", "pay": pay, "other": other}
        exec(textwrap.dedent(source), space)  # noqa: S102
        return Digester(free={"steps": steps, "root_dir": Path(f"runs/{other}")}).of(space["Env"])

    assert digest_of(1, 1, steps=1) == digest_of(1, 2, steps=2) != digest_of(5, 1, steps=1)
    assert digest_of(1, 1, steps=7) != digest_of(1, 2, steps=7)  # These `args.steps` are not the call's.


def test_an_id_that_only_a_lambda_names_counts_with_its_registration(project, monkeypatch):
    monkeypatch.setattr("distrl.config.python.modules.watched", dict)
    found = []
    for pay in (1, 5, 1):
        gymnasium.registry["Arms-v0"] = gymnasium.envs.registration.EnvSpec("Arms-v0", "x:Y", kwargs={"pay": pay})
        found.append(folder_of(lambda: gymnasium.make("Arms-v0")))
    assert found[0] == found[2] != found[1]


def test_a_variable_that_the_script_sets_counts_unless_it_is_a_librarys(project, monkeypatch):
    monkeypatch.setattr("distrl.config.python.modules.watched", dict)
    first = folder_of(Sign)
    monkeypatch.setenv("TF_CPP_MIN_VLOG_LEVEL", "1")
    assert folder_of(Sign) == first
    monkeypatch.setenv("PAY", "2")
    assert folder_of(Sign) != first


def test_gin_calls_share_a_folder_only_if_they_differ_in_when_to_stop(project):
    def folder(*bindings):
        setup = read_setup(["ppo_cartpole.gin"], bindings)
        root = folders.default_folder(project / "usual", setup)
        folders.mark(root, call_digest(setup))
        return root

    calls = ([], ["Experiment.seed = 1"], ["PPO.epochs = 3"], ["Experiment.env = 'Acrobot-v1'"])
    assert len({folder(*bindings) for bindings in calls}) == 4
    assert folder("Experiment.max_env_steps = 5", "Runtime.max_restarts = 0") == project / "usual"


def test_a_resume_sees_that_a_passed_value_has_changed_unless_the_earlier_config_has_no_digest(monkeypatch):
    monkeypatch.setattr("distrl.config.python.modules.watched", dict)
    configs = [setup_of(lambda pay=pay: Sign(pay)).config for pay in (1, 1, 5)]
    one, same, other = (flat_settings(config.bindings.values()) for config in configs)
    earlier = flat_settings(b for b in configs[0].bindings.values() if b.parameter != "digest")
    assert [len(setting_differences(one, flat, is_strict=True)) for flat in (same, other, earlier)] == [0, 1, 0]


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs:/bucket", "file:///tmp/run"])
def test_a_url_is_no_folder(url, project):
    calls = (
        lambda: distrl.train("X-v0", distrl.PPO(), root_dir=url),
        lambda: distrl.run("ppo_cartpole.gin", root_dir=url),
        lambda: distrl.load_policy(url),
    )
    for call in calls:
        with pytest.raises(distrl.ConfigError, match="is a URL"):
            call()


def test_a_pickle_of_a_newer_python_and_numpy_loads():
    assert pickling.load(b"cpathlib._local\nPosixPath\n(Va/b\ntR.").parts == ("a", "b")
    assert pickling.load(b"cnumpy._core.numeric\nones\n(I2\ntR.").tolist() == [1, 1]
    with pytest.raises(distrl.ConfigError, match="another version"):
        pickling.load(b"cnumpy\nNewer\n.")


def test_a_generator_crosses_as_its_state():
    rng = np.random.default_rng(3)
    pickled = pickling.dump(rng)[0]
    assert (pickling.__name__.encode() in pickled, pickle.loads(pickled).random()) == (True, rng.random())  # noqa: S301


def test_sweeps_that_vary_other_values_have_other_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    setup, found = api.setup_of("CartPole-v1", distrl.PPO(), None, 0, None, None, {}), []
    for choices in ([0.9, 0.99], [0.9, 0.5], [0.9, 0.99]):
        space = checked_space({"PPO.gamma": choices})
        found.append(api.folder_of(setup, None, space))
        folders.mark(found[-1], call_digest(setup, space))
    assert found[0] == found[2] != found[1]


@pytest.mark.parametrize(
    ("values", "is_written"),
    [
        ({"MODE": "hard", "PATH": "data/levels_2024.csv", "NUM_KEYS": 3}, True),
        ({"AUTH": ("me", "pw")}, False),
        ({"API_KEYS": ["k"]}, False),
        ({"DISTRL_KEY": "k"}, False),
        ({"CONFIG": {"db": {"pwd": "pw"}}}, False),
        ({"HEADERS": {"X-Thing": "pw"}}, False),
        ({"URL": "https://host/x?k=abc"}, False),
        ({"SERVICE": "sk-4f9a8b7c6d5e4f3a2b1c"}, False),
    ],
)
def test_text_that_might_be_a_credential_stays_out_of_the_config(values, is_written):
    assert script_state._may_be_written(values) == is_written


def test_a_class_without_a_module_has_a_digest():
    swig = pytest.importorskip("Box2D").b2Vec2().this
    assert digest(type(swig)) == digest(type(swig)) != digest(int)


def test_a_key_that_is_no_credential_tells_calls_apart():
    assert digest({"reward_key": "dense"}) != digest({"reward_key": "sparse"})
    assert digest({"api_key": "old"}) == digest({"api_key": "new"})
