import numpy as np

from distrl.core import nests
from distrl.core.types import PolicyStep

NEST = PolicyStep(action={"b": 2, "a": (0, 1)}, state=(), info={"c": 3})


def test_leaves_come_in_the_order_of_sorted_keys():
    assert nests.leaves(NEST) == [0, 1, 2, 3]
    assert nests.leaves(5) == [5]
    assert list(nests.named_leaves(NEST)) == [("action/a/0", 0), ("action/a/1", 1), ("action/b", 2), ("info/c", 3)]


def test_unflatten_undoes_leaves():
    rebuilt = nests.unflatten(NEST, nests.leaves(NEST))
    assert (type(rebuilt), rebuilt) == (PolicyStep, NEST)


def test_the_first_nest_sets_the_structure():
    assert nests.map_leaves(max, {"a": 1, "b": [5]}, {"extra": 9, "b": (2,), "a": 3}) == {"a": 3, "b": (5,)}


def test_arrays_are_taken_joined_and_merged_leaf_by_leaf():
    nest = {"x": (np.arange(12).reshape(3, 2, 2),)}
    np.testing.assert_equal(nests.concatenate([nests.take(nest, slice(1)), nests.take(nest, slice(1, 3))]), nest)
    np.testing.assert_equal(nests.merge_axes(nest), {"x": (np.arange(12).reshape(6, 2),)})
