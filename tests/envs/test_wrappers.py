"""Env arguments and wrappers, as a config names them."""

import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from distrl.acting.driver import Driver, Seat
from distrl.config.build import make_run_spec
from distrl.config.gin.registry import WRAPPERS
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.lazy import import_tf_agents
from distrl.envs.batch import AGENT
from distrl.envs.make import make_plain
from distrl.envs.multi_agent.teams import TeamState
from distrl.envs.spaces import EnvError
from distrl.envs.wrappers.builtin import stacks_frames
from distrl.networks.actor import Actor


class Canvas(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, nested=False, brightness=9):
        image = spaces.Box(0, 200 if nested else 255, (12, 12, 3), np.uint8)
        self._seen = np.full((12, 12, 3), brightness, np.uint8)
        self.observation_space = spaces.Dict(camera=image, other=image) if nested else image
        if nested:
            self._seen = {"camera": self._seen, "other": self._seen}

    def reset(self, *, seed=None, options=None):
        return self._seen, {}

    def step(self, action):
        return self._seen, 0.0, False, False, {}


gymnasium.register("Canvas-v0", Canvas)
gymnasium.register("Canvases-v0", Canvas, kwargs={"nested": True})


@contextlib.contextmanager
def planned(env, *bindings):
    with own_gin_state():
        yield make_run_spec(read_config(["random.gin"], [f"Experiment.env = {env!r}", *bindings]))


def play(run_spec, steps=7):
    """The rows of one env under random actions."""
    own, rows = run_spec.policies["main"], []
    actor = Actor(own.policy, greedy=False, seed=0)
    actor.load(own.blank_weights)
    Driver(make_plain(run_spec.experiment, 1), [Seat(actor, observers=[rows.append])], [0]).run(max_steps=steps)
    return nests.concatenate(rows)


def shapes(rows):
    return [leaf.shape[1:] for leaf in nests.leaves(rows.observation)]


NAMED = {
    "MaskFromInfo": ("Taxi-v4", [], lambda rows: rows.observation["action_mask"][range(7), rows.action].all()),
    "SelectObservation": ("CartPole-v1", ["indices = [0, 2]"], lambda rows: shapes(rows) == [(2,)]),
    "AtariPreprocessing": ("ALE/Pong-v5", ["frame_skip = 1"], lambda rows: shapes(rows) == [(84, 84)]),
    "ClipAction": ("Pendulum-v1", [], lambda rows: np.abs(rows.action).max() > 1),
    "ClipReward": ("CartPole-v1", ["max_reward = 0.5"], lambda rows: rows.reward.max() == 0.5),
    "DiscretizeAction": ("Pendulum-v1", ["bins = 5"], lambda rows: rows.action.dtype.kind == "i"),
    "FilterObservation": ("Canvases-v0", ["filter_keys = ['camera']"], lambda rows: [*rows.observation] == ["camera"]),
    "FlattenObservation": ("Canvas-v0", [], lambda rows: shapes(rows) == [(432,)]),
    "FrameStackObservation": ("CartPole-v1", ["stack_size = 3"], lambda rows: shapes(rows) == [(3, 4)]),
    "GrayscaleObservation": ("Canvas-v0", [], lambda rows: shapes(rows) == [(12, 12)]),
    "RepeatAction": ("CartPole-v1", ["num_repeats = 2"], lambda rows: rows.reward[0] == 2),
    "RescaleAction": ("Pendulum-v1", ["min_action = 0.0", "max_action = 1.0"], lambda rows: len(rows.action) == 7),
    "RescaleObservation": ("Pendulum-v1", ["min_obs = 5.0", "max_obs = 6.0"], lambda rows: rows.observation.min() >= 5),
    "ResizeObservation": ("Canvas-v0", ["shape = (6, 6)"], lambda rows: shapes(rows) == [(6, 6, 3)]),
    "TimeAwareObservation": ("CartPole-v1", [], lambda rows: rows.observation[3, 4] == 3),
    "TimeLimit": ("Pendulum-v1", ["max_episode_steps = 2"], lambda rows: rows.step_type[:4].tolist() == [0, 1, 2, 0]),
}


@pytest.mark.parametrize("name", [wrapper.__name__ for wrapper in WRAPPERS if wrapper is not TeamState])
def test_a_wrapper_applies_by_name_beside_those_of_tf_agents_and_again_from_the_written_config(name, tmp_path):
    import_tf_agents("environments.wrappers")
    for module in {"AtariPreprocessing": ["ale_py", "cv2"], "ResizeObservation": ["cv2"]}.get(name, []):
        pytest.importorskip(module)
    env, parameters, holds = NAMED[name]
    with planned(env, f"Experiment.wrappers = [@{name}]", *(f"{name}.{text}" for text in parameters)) as run_spec:
        (tmp_path / "config.gin").write_text(run_spec.config_text())
        assert holds(play(run_spec))
    with own_gin_state():
        again = make_run_spec(read_config([tmp_path / "config.gin"], []))
        assert again.fingerprint() == run_spec.fingerprint()
        assert holds(play(again))


def test_a_wrapper_that_lacks_a_parameter_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"TimeLimit.*max_episode_steps"):
        planned("CartPole-v1", "Experiment.wrappers = [@TimeLimit]").__enter__()


def test_arguments_reach_the_env_and_an_unknown_one_is_refused():
    with planned("Canvas-v0", "Experiment.env_arguments = {'brightness': 3}") as run_spec:
        assert (play(run_spec).observation == 3).all()
    with pytest.raises(ConfigError, match="colour"):
        planned("Canvas-v0", "Experiment.env_arguments = {'colour': 3}").__enter__()


def test_the_space_check_names_the_field_that_leaves_its_bounds():
    with planned("Canvases-v0", "Experiment.check_spaces = True") as run_spec:
        play(run_spec)
    bindings = ("Experiment.check_spaces = True", "Experiment.env_arguments = {'brightness': 201}")
    with planned("Canvases-v0", *bindings) as run_spec, pytest.raises(EnvError, match="observation/camera"):
        play(run_spec)


@pytest.mark.parametrize(
    ("outer", "stacked"),
    [("@TimeLimit", True), ("@ClipReward", True), ("@RepeatAction", False), ("@FlattenObservation", False)],
)
def test_frames_count_as_stacked_only_while_each_step_shifts_them_by_one(outer, stacked):
    parameters = ["TimeLimit.max_episode_steps = 5", "ClipReward.max_reward = 1", "RepeatAction.num_repeats = 2"]
    wrappers = [f"Experiment.wrappers = [@FrameStackObservation, {outer}]", "FrameStackObservation.stack_size = 2"]
    with planned("CartPole-v1", *wrappers, *parameters) as run_spec:
        assert make_plain(run_spec.experiment, 1, for_eval=True).spaces[AGENT].stacked == stacked


def test_an_action_wrapper_with_a_step_of_its_own_does_not_pass_for_a_frame_stack():
    class Twice(gymnasium.ActionWrapper):
        def step(self, action):
            self.env.step(action)
            return self.env.step(action)

    assert not stacks_frames(Twice(gymnasium.wrappers.FrameStackObservation(Canvas(), 2)))


def test_a_wrapper_that_cannot_apply_to_each_agent_is_refused_by_name():
    with pytest.raises(ConfigError, match="AtariPreprocessing is for gymnasium envs"):
        planned("tests.team_envs:team", "Experiment.wrappers = [@AtariPreprocessing]").__enter__()
