import gymnasium
import numpy as np
import pytest

from distrl.envs.batch import PlainEnvs
from distrl.envs.make import make_envs
from distrl.envs.multi_agent.batch import MultiAgentEnvs
from distrl.envs.spaces import EnvError
from distrl.envs.vectors import NativeEnvs
from tests.envs.test_multi_agent import with_part
from tests.envs.test_workers import in_fresh_interpreter
from tests.envs.toys import Altered, Counter, Pair, Scripted, experiment, roll

NAN = np.nan


class Telling(Altered):
    """Gives `info` on every step and reset."""

    def __init__(self, env, info):
        super().__init__(env, with_part(4, info))
        self._info = info

    def reset(self, **arguments):
        return self.env.reset(**arguments)[0], self._info


def plain(infos, names):
    return PlainEnvs([Telling(Counter(2), info) for info in infos], names)


def native(infos, names):
    makers = [lambda info=info: Telling(Counter(2), info) for info in infos]
    return NativeEnvs(gymnasium.vector.SyncVectorEnv(makers), names)


@pytest.mark.parametrize("make", [plain, native])
@pytest.mark.parametrize(
    ("info", "name", "value"),
    [
        ({"x": 3}, "x", 3),
        ({"x": True}, "x", 1),
        ({"x": np.False_}, "x", 0),
        ({"x": np.float32([0.5])}, "x", 0.5),
        ({"x": np.array(2)}, "x", 2),
        ({"x": {"y": {"z": 4}}}, "x/y/z", 4),
        ({"x/y": 5}, "x/y", 5),
        ({"x": 3}, "x/y", NAN),
        ({"x": "text"}, "y", NAN),
    ],
)
def test_a_value_is_nan_where_absent_and_on_resets(make, info, name, value):
    ticks = roll(make([info, {}], [name]), 4)
    np.testing.assert_equal(ticks.info, {name: [[NAN, value, value, NAN, value], [NAN] * 5]})


@pytest.mark.parametrize("make", [plain, native])
@pytest.mark.parametrize("value", ["1", None, [1, 2], np.ones(2), {"y": 1}, 1j])
def test_a_value_that_is_no_number_is_named(make, value):
    with pytest.raises(EnvError, match=r"info\['x'\] is .* should be one number"):
        roll(make([{"x": value}] * 2, ["x"]), 1)


def test_nothing_is_read_unless_it_is_asked_for():
    assert roll(plain([{"x": "text"}], []), 1).info == {}


@pytest.mark.parametrize(
    ("infos", "name", "value"),
    [
        ({"a": {"x": 1}, "b": {"x": False}, "c": {}}, "x", 0.5),
        ({"a": {"x": {"y": 2}}, "b": {"x": {"y": NAN}}}, "x/y", 2),
        ({"a": {}, "x": 7}, "x", 7),
        ({"a": {"x": 1}, "b": {"x": 3}}, "b/x", 3),
        ({"a": {}}, "x", NAN),
        (None, "x", NAN),
    ],
)
def test_agents_values_are_averaged(infos, name, value):
    ticks = roll(MultiAgentEnvs([Scripted("+++", "xxx", alter=with_part(4, infos))], [name]), 2)
    np.testing.assert_equal(ticks.info, {name: [[NAN, value, NAN]]})


@pytest.mark.parametrize("info", [{"x": [1, 2]}, {"x": np.array([1, 2])}, {"x": 1.5}, [{"x": 1}, {"x": 2}]])
def test_a_tuple_envs_list_is_averaged(info):
    ticks = roll(make_envs(experiment(lambda: Telling(Pair(1), info), info_metrics={"x": "sum"}), 1), 2)
    np.testing.assert_equal(ticks.info, {"x": [[NAN, 1.5, NAN]]})


@in_fresh_interpreter
def test_values_come_back_from_workers():
    settings = experiment(lambda: Telling(Counter(1), {"x": 2}), info_metrics=("x",), vectorization="subprocess")
    np.testing.assert_equal(roll(make_envs(settings, 3, for_eval=True), 2).info, {"x": [[NAN, 2, NAN]] * 3})
