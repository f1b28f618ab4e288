import json

import numpy as np
import pytest

from distrl.core import plain_data


@pytest.mark.parametrize(
    "value",
    [
        (1, 0),
        [(1, [2, (3,)]), None, True, "text", 0.5, 2**70],
        {1: "a", (2, 3): {"b": ()}, "1": None},
        {"__type__": "tuple", "items": []},
        {3, 1, 2},
        frozenset({("a", 1)}),
        b"\x00\xff",
        [float("inf"), float("-inf"), float("nan")],
        np.arange(6, dtype=np.uint8).reshape(2, 3),
        np.float32([0.1, np.inf]),
        np.zeros((0, 3)),
        np.array(4),
        np.array(["ab", "c"]),
        [np.float64(0.5), np.int16(3), np.True_],
    ],
    ids=repr,
)
def test_a_value_comes_out_of_json_with_its_types(value):
    back = plain_data.decode(json.loads(json.dumps(plain_data.encode(value), allow_nan=False)))
    assert repr(back) == repr(value)
    if isinstance(value, list):
        assert list(map(type, back)) == list(map(type, value))


def test_rows_get_values_without_tags():
    encoded = plain_data.encode({"goal": (1, 0), "pay": {2: np.float32([0.5])}, "level": np.int64(3)})
    assert plain_data.untagged(encoded) == {"goal": [1, 0], "pay": {"2": [0.5]}, "level": 3}
