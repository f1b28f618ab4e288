import numpy as np
import pytest
from gymnasium import spaces

from distrl.core.errors import ConfigError
from distrl.envs.spaces import EnvError, stack, to_spaces


def spec_of(space):
    return to_spaces(space, spaces.Discrete(2)).observation


@pytest.mark.parametrize(
    ("space", "low", "high", "choices"),
    [
        (spaces.Discrete(3, start=-1), -1, 1, [3]),
        (spaces.MultiDiscrete([[2, 5], [3, 1]]), [[0, 0], [0, 0]], [[1, 4], [2, 0]], [2, 5, 3, 1]),
        (spaces.MultiDiscrete([2, 3], start=[-1, 4]), [-1, 4], [0, 6], [2, 3]),
        (spaces.MultiBinary(2), [0, 0], [1, 1], [2, 2]),
    ],
)
def test_discrete_spaces_keep_their_ranges(space, low, high, choices):
    spec = spec_of(space)
    assert (spec.categorical, spec.dtype, spec.shape) == (True, space.dtype, space.shape)
    assert (spec.low.tolist(), spec.high.tolist(), spec.choices.tolist()) == (low, high, choices)


def test_an_unusable_space_is_named_by_its_path():
    with pytest.raises(ConfigError, match="observation/goal/1 is Text"):
        spec_of(spaces.Dict(goal=spaces.Tuple([spaces.Discrete(2), spaces.Text(5)])))


def test_values_stay_under_their_keys_in_any_order():
    spec = spec_of(spaces.Dict(b=spaces.Discrete(9), a=spaces.Tuple([spaces.Box(0, 9, (1,), np.float64)])))
    batch = stack(spec, [{"a": ([1.0],), "b": 2}, {"b": 4, "extra": None, "a": [3.0]}], "observation")
    np.testing.assert_equal(batch, {"a": ([[1], [3]],), "b": [2, 4]})
    assert batch["a"][0].dtype == np.float32


@pytest.mark.parametrize(
    ("value", "message"),
    [({}, "no observation/cell"), (3, "no observation/cell"), ({"cell": 1}, "left its space"), ({"cell": 5}, "left")],
)
def test_a_value_outside_its_space_is_named(value, message):
    with pytest.raises(EnvError, match=message):
        stack(spec_of(spaces.Dict(cell=spaces.Discrete(3, start=2))), [value], "observation")
