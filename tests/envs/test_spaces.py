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
    with pytest.raises(ConfigError, match="observation/goal/1 is OneOf"):
        spec_of(spaces.Dict(goal=spaces.Tuple([spaces.Discrete(2), spaces.OneOf([spaces.Discrete(2)])])))
    with pytest.raises(ConfigError, match="action/say is Text"):
        to_spaces(spaces.Discrete(2), spaces.Dict(say=spaces.Text(5)))


def test_text_is_left_out_unless_there_is_nothing_else():
    spec = spec_of(spaces.Dict(mission=spaces.Text(5), pair=spaces.Tuple([spaces.Text(5), spaces.Discrete(2)])))
    np.testing.assert_equal(stack(spec, [{"mission": "go", "pair": ("a", 1)}], "observation"), {"pair": ((), [1])})
    with pytest.raises(ConfigError, match="no numbers"):
        spec_of(spaces.Text(5))


@pytest.mark.parametrize("value", [[3, 255], np.float64([3, 255]), [[3], [255]], np.int64([[3, 255]])])
def test_sloppy_dtypes_and_stray_axes_are_forgiven(value):
    batch = stack(spec_of(spaces.Box(0, 255, (2,), np.uint8)), [value, np.uint8([3, 255])], "observation")
    assert (batch.tolist(), batch.dtype) == ([[3, 255]] * 2, np.uint8)


@pytest.mark.parametrize("value", [[0.5, 1], [256, 0], [-1, 0], [np.nan, 0], [1, 2, 3], None, "ab", [10**30, 0]])
def test_values_that_a_cast_would_spoil_are_refused_by_field(value):
    with pytest.raises(EnvError, match="observation/camera"):
        stack(spec_of(spaces.Dict(camera=spaces.Box(0, 255, (2,), np.uint8))), [{"camera": value}], "observation")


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
