import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrl.core import nests
from distrl.core.types import LAST, Trajectory
from distrl.envs.batch import AGENT, PlainEnvs
from distrl.replay.items import Layout
from distrl.replay.windows import EpisodeCutter, PackedCutter, PaddedCutter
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


class Film(gymnasium.Env):
    """Frames that never repeat, in episodes of the given lengths."""

    observation_space = gymnasium.spaces.Dict(
        frame=gymnasium.spaces.Box(0, 255, (8, 8), np.uint8), count=gymnasium.spaces.Discrete(1000)
    )
    action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, lengths):
        self._lengths, self._count = lengths, 0

    def reset(self, *, seed=None, options=None):
        self._left, self._lengths = self._lengths[0], np.roll(self._lengths, -1)
        return self._observe(), {}

    def step(self, action):
        self._left -= 1
        return self._observe(), 0.0, self._left == 0, False, {}

    def _observe(self):
        self._count += 1
        return {"frame": np.full((8, 8), self._count, np.uint8), "count": self._count}


CUTTERS = {
    "pack": PackedCutter,
    "pad": PaddedCutter,
    "overlap": lambda length: PaddedCutter(length, 1),
    "episode": lambda length: EpisodeCutter(length, "split"),
}


@pytest.mark.parametrize("kind", CUTTERS)
@settings(max_examples=25, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 7), st.integers(1, 5))
def test_stacked_frames_survive_packing_and_are_stored_once(kind, lengths, length, depth):
    envs = PlainEnvs([gymnasium.wrappers.FrameStackObservation(Film(own), depth) for own in (lengths, [3])])
    cutter, cut, before = CUTTERS[kind](length), [], envs.reset([0, 1]).agents[AGENT]
    for _ in range(25):
        after = envs.step({AGENT: (action := np.zeros(2, np.int32))}).agents[AGENT]
        row = Trajectory(
            before.step_type, before.observation, action, {}, after.step_type, after.reward, after.discount
        )
        cut.append(cutter.add(row))
        before = after
    items = nests.concatenate([part for part in cut if part])
    layout, plain = (Layout(nests.take(items, 0), stacked) for stacked in (envs.spaces[AGENT].stacked, False))
    np.testing.assert_equal(layout.unpack([row.tobytes() for row in layout.pack(items)]), (items, 0))
    assert plain.item_bytes - layout.item_bytes == length * (depth - 1) * (8 * 8 + 8)
