from hypothesis import given, settings
from hypothesis import strategies as st

from distrl.core.algorithm import Limiter, ReplaySpec
from distrl.replay.registration import rate_limits


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.floats(0.25, 128), st.integers(1, 10_000), st.integers(0, 256), st.integers(0, 10**6))
def test_an_insert_or_a_sample_can_always_go_ahead(ratio, min_size, slack, past_warm_up):
    limits = rate_limits(ReplaySpec("pack", 1, 1, min_size, Limiter("ratio", ratio, min_size, slack)))
    inserts = min_size + past_warm_up
    samples = int(past_warm_up * ratio)
    for taken in range(max(0, samples - 3), samples + 1):
        can_sample = inserts * ratio - taken - 1 >= limits.min_diff
        can_insert = (inserts + 1) * ratio - taken <= limits.max_diff
        assert can_sample or can_insert
    assert inserts * ratio - (samples + 2) < limits.min_diff


def test_a_queue_blocks_at_its_capacity_instead_of_dropping():
    limits = rate_limits(ReplaySpec("pack", 1, batch=4, capacity=8))
    assert limits._asdict() == {"samples_per_insert": 1, "min_size_to_sample": 1, "min_diff": 0, "max_diff": 8}
