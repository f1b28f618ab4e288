import numpy as np
import pytest

from distrl.core import nests
from distrl.core.types import LAST
from distrl.replay.layout import Layout
from tests.replay.helpers import numbered

LAYOUT = Layout(nests.take(numbered(1), 0))


def round_trip(items):
    return LAYOUT.unpack([row.tobytes() for row in LAYOUT.pack(items)])


@pytest.mark.parametrize("count", [1, 5])
def test_items_survive_packing(count):
    items = numbered(count)
    copy, bad = round_trip(items)
    assert (bad, LAYOUT.pack(items).shape) == (0, (count, LAYOUT.item_bytes))
    np.testing.assert_equal(copy, items)
    assert [leaf.dtype for leaf in nests.leaves(copy)] == [leaf.dtype for leaf in nests.leaves(items)]


@pytest.mark.parametrize(
    ("field", "value"), [("reward", np.nan), ("discount", np.inf), ("step_type", 3), ("step_type", -1)]
)
def test_an_item_with_impossible_values_is_masked_and_its_neighbours_are_kept(field, value):
    items = numbered(3)
    getattr(items, field)[1, 1] = value
    copy, bad = round_trip(items)
    assert bad == 1
    assert (copy.step_type[1] == LAST).all()
    assert all(np.isfinite(leaf).all() for leaf in nests.leaves(copy))
    np.testing.assert_equal(nests.take(copy, [0, 2]), nests.take(items, [0, 2]))
