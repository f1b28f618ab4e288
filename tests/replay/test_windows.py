"""An env's rows are written as letters. A capital is a boundary row, and `|` is a reset in mid-episode."""

import itertools
import string

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.errors import ConfigError
from distrl.core.types import FIRST, LAST, MID, Trajectory, steps_of
from distrl.replay.observers import ItemList, observer_for
from distrl.replay.windows import EpisodeCutter, PackedCutter, PaddedCutter

quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def observation(env, tick):
    return {"tick": tick, "more": (env, np.multiply.outer(tick, np.ones((2, 2), np.float32)))}


def rows_of(step_types):
    """Yields the rows of `[envs, ticks]` step types. Each step's reward is its tick plus 1."""
    envs, ticks = step_types.shape
    for tick in range(ticks):
        now, number = step_types[:, tick], np.full(envs, tick)
        ends = step_types[:, tick + 1] == LAST if tick + 1 < ticks else False
        following = np.where(now == LAST, FIRST, np.where(ends, LAST, MID))
        reward, discount = np.where(now == LAST, 0.0, tick + 1), np.where(following == LAST, 0.0, 1)
        yield Trajectory(now, observation(np.arange(envs), number), number, (), following, reward, discount)


def cut(cutter, step_types, ending="none"):
    """Each item on its own. `ending` says whether `finish` is called, and whether with the final observation."""
    step_types = np.array(step_types)
    envs, ticks = step_types.shape
    parts = [cutter.add(row) for row in rows_of(step_types)]
    if ending != "none":
        parts.append(cutter.finish(observation(np.arange(envs), np.full(envs, ticks)) if ending == "seen" else None))
    return [nests.take(part, index) for part in parts if part for index in range(len(part.step_type))]


def parse(text):
    pairs = itertools.pairwise("|" + text)
    return [LAST if now.isupper() else MID if before.islower() else FIRST for before, now in pairs if now != "|"]


def spell(item):
    letters = [string.ascii_lowercase[tick] for tick in item.observation["tick"]]
    return "".join(x.upper() if kind == LAST else x for x, kind in zip(letters, item.step_type, strict=True))


def check_contract(item):
    ticks, (envs, grids) = item.observation["tick"], item.observation["more"]
    boundary = item.step_type == LAST
    valid = ~boundary[:-1]
    assert len(set(envs)) == 1
    assert (grids == ticks[:, None, None]).all()
    assert (ticks[1:] == ticks[:-1] + 1)[valid].all()
    assert (item.next_step_type[:-1] == item.step_type[1:])[valid].all()
    assert (item.action == ticks)[~boundary].all()
    assert (item.reward == np.where(boundary, 0, ticks + 1)).all()
    assert (item.discount[boundary] == 1).all()
    assert (item.next_step_type[boundary] == FIRST).all()


def make_cutter(spec):
    return observer_for(spec, ItemList())._cutter


def plan(observer, length, **more):
    return ReplaySpec(observer, length, batch=1, capacity=1, **more)


@pytest.mark.parametrize(
    ("how", "rows", "ending", "expected"),
    [
        (plan("pack", 3), "abcdefgh", "none", "abcd defg"),
        (plan("pack", 3), "abCdeFg", "none", "abCd deFg"),
        (plan("pack", 1), "aBcD", "none", "aB Bc cD"),
        (plan("pack", 3), "abcde", "seen", "abcd deFF"),
        (plan("pack", 3), "abcde", "unseen", "abcd dEEE"),
        (plan("pack", 3), "abc", "seen", "abcD"),
        (plan("pack", 3), "abcd", "unseen", "abcd"),
        (plan("pack", 3), "abcD", "seen", "abcD"),
        (plan("pack", 3), "ab|cdE", "unseen", "aBcd dEEE"),
        (plan("pack", 2), "abc|de", "none", "abc Cde"),
        (plan("pack", 4), "aBCDeF", "unseen", "aBCDe eFFFF"),
        (plan("pack", 3, stride=2), "abCdefgh", "none", "abCd Cdef efgh"),
        (plan("pack", 3, stride=1), "abcde", "seen", "abcd bcde cdeF"),
        (plan("pack", 4, stride=2), "abcdef", "unseen", "abcde cdeFF"),
        (plan("pad", 3), "aBcdeF", "none", "aBBB cdeF"),
        (plan("pad", 3), "abcdE", "none", "abcd dEEE"),
        (plan("pad", 3, stride=1), "abcdE", "none", "abcd bcdE cdEE dEEE"),
        (plan("pad", 3, stride=2), "abcdeFgH", "none", "abcd cdeF eFFF gHHH"),
        (plan("pad", 1), "abCdE", "none", "ab bC dE"),
        (plan("pad", 3), "ab", "seen", "abCC"),
        (plan("pad", 3), "ab", "unseen", "aBBB"),
        (plan("pad", 3), "a", "unseen", ""),
        (plan("pad", 3), "aB", "seen", "aBBB"),
        (plan("pad", 3), "abc|d|eF", "none", "abCC eFFF"),
        (plan("pad", 2), "AbCDEfG", "seen", "bCC fGG"),
        (plan("episode", 3), "aBcdeF", "none", "aBBB cdeF"),
        (plan("episode", 3), "abc", "seen", "abcD"),
        (plan("episode", 2, on_overflow="split"), "abcdeFgH", "none", "abc cde eFF gHH"),
        (plan("episode", 2, on_overflow="drop"), "abcdeFgH", "none", "gHH"),
        (plan("episode", 2, on_overflow="drop"), "aBcde", "seen", "aBB"),
    ],
)
def test_rows_are_cut_into_the_expected_items(how, rows, ending, expected):
    items = cut(make_cutter(how), [parse(rows)], ending)
    assert [spell(item) for item in items] == expected.split()
    for item in items:
        check_contract(item)


@st.composite
def batches(draw):
    """Step types in any order that a driver can give them, with resets and repeated boundary rows."""
    ticks = draw(st.integers(1, 20))
    env = st.lists(st.sampled_from([MID] * 4 + [LAST, FIRST]), min_size=ticks, max_size=ticks)
    return [
        [FIRST if (before, now) == (LAST, MID) else now for before, now in itertools.pairwise([LAST, *kinds])]
        for kinds in draw(st.lists(env, min_size=1, max_size=3))
    ]


def episodes_in(kinds, ending):
    """For each episode: its first tick, how many steps it took, and how many of them have a successor."""
    after = [*kinds[1:], MID if ending == "seen" else FIRST]
    for start in (tick for tick, kind in enumerate(kinds) if kind == FIRST):
        taken = 1 + len(list(itertools.takewhile(MID.__eq__, kinds[start + 1 :])))
        yield start, taken, taken - (after[start + taken - 1] == FIRST)


def windows_of(start, steps, length, stride):
    """The ticks of each padded window, and its number of steps."""
    return [
        ([start + min(first + row, steps) for row in range(length + 1)], min(length, steps - first))
        for first in range(0, steps, stride)
    ]


def items_of(items, env):
    own = [item for item in items if item.observation["more"][0][0] == env]
    for item in own:
        check_contract(item)
    return own


def found_windows(items, env):
    return [(x.observation["tick"].tolist(), (x.step_type[:-1] != LAST).sum()) for x in items_of(items, env)]


endings = st.sampled_from(["seen", "unseen"])


@quick
@given(batches(), st.integers(1, 6), endings)
def test_packing_stores_each_step_once_in_order(batch, length, ending):
    items = cut(PackedCutter(length), batch, ending)
    for env, kinds in enumerate(batch):
        own = items_of(items, env)
        stored = [tick for item in own for tick in item.observation["tick"][:-1][item.step_type[:-1] != LAST]]
        assert stored == [start + step for start, _, steps in episodes_in(kinds, ending) for step in range(steps)]
        assert [item.observation["tick"][0] for item in own] == list(range(0, len(own) * length, length))


@quick
@given(batches(), st.integers(1, 6), st.integers(1, 6), endings)
def test_padded_windows_match_brute_force(batch, one, other, ending):
    stride, length = sorted([one, other])
    items = cut(PaddedCutter(length, stride), batch, ending)
    for env, kinds in enumerate(batch):
        expected = [
            x for start, _, steps in episodes_in(kinds, ending) for x in windows_of(start, steps, length, stride)
        ]
        assert found_windows(items, env) == expected


@quick
@given(batches(), st.integers(1, 6), st.sampled_from(["split", "drop"]), endings)
def test_episodes_match_brute_force(batch, length, on_overflow, ending):
    cutter = EpisodeCutter(length, on_overflow)
    items = cut(cutter, batch, ending)
    for env, kinds in enumerate(batch):
        kept = [episode for episode in episodes_in(kinds, ending) if on_overflow == "split" or episode[1] <= length]
        expected = [window for start, _, steps in kept for window in windows_of(start, steps, length, length)]
        assert found_windows(items, env) == expected
    assert cutter.overflows == sum(taken > length for kinds in batch for _, taken, _ in episodes_in(kinds, ending))


@pytest.mark.parametrize(("on_overflow", "fifth"), [("error", []), ("drop", []), ("split", [20, 1])])
def test_episodes_up_to_the_limit_batch_together_and_a_longer_one_spares_the_next(on_overflow, fifth):
    cutter, parts, errors = EpisodeCutter(20, on_overflow), [], []
    for row in rows_of(np.array([parse("".join("a" * steps + "A" for steps in (1, 7, 19, 20, 21, 3)))])):
        try:
            parts.append(cutter.add(row))
        except ConfigError as error:
            errors.append(str(error))
    items = nests.concatenate([part for part in parts if part])
    assert items.step_type.shape[1] == 21
    assert steps_of(items).sum(1).tolist() == [1, 7, 19, 20, *fifth, 3]
    assert cutter.overflows == 1
    message = "An episode reached step 21, but max_episode_steps is 20. Raise it, or set on_overflow='split'."
    assert errors == [message] * (on_overflow == "error")


def test_an_overflow_error_keeps_what_other_envs_completed_on_that_tick():
    cutter = EpisodeCutter(2, "error")
    with pytest.raises(ConfigError):
        cut(cutter, [parse("abc"), parse("abC")])
    assert spell(nests.take(cutter.finish(), 0)) == "abC"


@pytest.mark.parametrize("observer", ["pack", "pad", "episode"])
def test_finishing_truncates_and_starts_afresh(observer):
    cutter = make_cutter(plan(observer, 3))
    assert cutter.finish() is None
    for ending, expected in [("seen", "abCC"), ("unseen", "aBBB")]:
        (item,) = cut(cutter, [parse("ab")], ending)
        assert (spell(item), item.discount.tolist()) == (expected, [1] * 4)
        assert cutter.finish() is None
