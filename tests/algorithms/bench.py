"""What the tests of algorithms share."""

import gymnasium

from distrl.core.types import FIRST, STATE

DISCRETE = gymnasium.spaces.Discrete(2)
CONTINUOUS = gymnasium.spaces.Box(-2, 2, (1,))


def assert_log_probs_follow_the_stored_state(bench):
    state = bench.learner.state()
    bench.learner.load(state | {"weights/actor/output/kernel": 100 * state["weights/actor/output/kernel"]})
    items, start = bench.collect(), bench.learner.state()
    assert (items.step_type[:, 1:-1] == FIRST).any()
    assert bench.update(items).metrics["policy/log_prob_drift"] < 1e-5
    bench.learner.load(start)
    items.policy_info[STATE][:] = 0
    assert bench.update(items).metrics["policy/log_prob_drift"] > 1e-3
