import json

import numpy as np
import pytest
from gymnasium import spaces

from distrl.core import nests
from distrl.core.specs import Spaces
from distrl.envs.spaces import to_spaces

LARGEST = np.finfo(np.float32).max


def described(both):
    return [
        (path, spec.categorical, spec.dtype, spec.low.dtype, spec.shape, spec.low.tolist(), spec.high.tolist())
        for path, spec in nests.named_leaves((both.observation, both.action))
    ]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-np.inf, 0.1, -LARGEST]), np.float32([0.3, np.inf, LARGEST])),
        spaces.Box(-0.1, 1e300, (), np.float64),
        spaces.Box(0, 255, (4, 3, 2), np.uint8),
        spaces.Box(0, 2**63 - 1, (1,), np.int64),
        spaces.Box(0, 1, (2,), bool),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 5], [3, 4]]),
        spaces.Dict(tuple=spaces.Tuple([spaces.MultiBinary(3), spaces.Dict(dict=spaces.Discrete(2))])),
    ],
)
def test_spaces_survive_strict_json(space):
    original = to_spaces(space, spaces.Tuple([space]))
    copy = Spaces.from_json(json.loads(json.dumps(original.to_json(), allow_nan=False)))
    assert described(copy) == described(original)


def test_the_json_of_an_image_space_is_short():
    assert len(json.dumps(to_spaces(spaces.Box(0, 255, (84, 84, 4), np.uint8), spaces.Discrete(2)).to_json())) < 300


def test_the_largest_float_counts_as_no_bound():
    box = spaces.Box(np.float32([-1, -LARGEST, 0]), np.float32([1, 1, np.inf]))
    assert to_spaces(box, box).action.bounded.tolist() == [True, False, False]


def test_floats_are_stored_as_float32_and_integers_as_they_are():
    space = spaces.Tuple([spaces.Box(0, 1, (2,), np.float64), spaces.Box(0, 1, (), np.uint8)])
    zeros = to_spaces(space, space).zero_observation(5)
    assert [(leaf.shape, leaf.dtype) for leaf in zeros] == [((5, 2), np.float32), ((5,), np.uint8)]
