import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrl.population.pbt import PBT, Scorecard

RANGES = {"learning_rate": (1e-5, 1e-1), "gamma": (0.9, 1.0)}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.none() | st.integers(-3, 3), max_size=9), st.sampled_from([0.1, 0.25, 0.5]), st.integers(0, 99))
def test_only_the_worst_take_and_only_from_better_members(values, share, seed):
    pbt, scores = PBT(ranges=RANGES, replaced_share=share), {f"m{i}": value for i, value in enumerate(values)}
    donors = pbt.choose_donors(scores, seed)
    known = sorted(value for value in values if value is not None)
    assert donors == pbt.choose_donors(dict(reversed(scores.items())), seed)
    assert not donors.keys() & set(donors.values())
    assert len(donors) <= max(1, round(share * len(known)))
    for taker, donor in donors.items():
        assert scores[taker] <= known[(len(known) - 1) // 2]
        assert scores[taker] < scores[donor]
    assert bool(donors) or len(set(known)) < len(known) or len(known) < 2


def test_a_share_of_nothing_turns_cloning_off():
    assert PBT(ranges=RANGES).choose_donors({"a": 0, "b": 1}, 0) == {"a": "b"}
    assert PBT(ranges=RANGES, replaced_share=0).choose_donors({"a": 0, "b": 1}, 0) == {}


def test_a_mutation_is_a_seeded_step_on_the_scale_of_its_range():
    pbt, start = PBT(ranges=RANGES, resample=0, mutation=0.25), {"learning_rate": 1e-3, "gamma": 0.99}
    rates, gammas = np.array([[pbt.mutate(start, seed)[name] for seed in range(300)] for name in start])
    assert pbt.mutate(start, 5) == pbt.mutate(start, 5)
    assert (np.log10(rates).min(), np.log10(rates).max()) == pytest.approx((-4, -2), abs=0.05)
    assert (gammas.min(), gammas.max()) == pytest.approx((0.965, 1.0), abs=0.002)


def test_members_start_spread_over_each_range_unless_told():
    pbt = PBT(ranges=RANGES, initial={"gamma": (0.1, 0.2, 0.3, 0.4)})
    values = [pbt.first_values(member, 1) for member in range(4)]
    assert [own["gamma"] for own in values] == [0.1, 0.2, 0.3, 0.4]
    assert sorted(np.log10([own["learning_rate"] for own in values])) == pytest.approx([-4.5, -3.5, -2.5, -1.5])


def test_a_score_needs_enough_episodes_and_uses_no_older_ones_than_it_needs():
    card, scores = Scorecard(4), []
    for episodes, each in [(3, 1.0), (0, 0.0), (1, 5.0), (4, 7.0), (2, 10.0), (0, 0.0)]:
        card.add(episodes, episodes * each)
        scores.append(card.close_period())
    assert scores == [None, None, 2.0, 7.0, 8.0, 8.0]
