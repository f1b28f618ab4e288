"""Checks what every algorithm must do at episodes' boundaries, under masks and across a restart."""

import copy
import dataclasses
from typing import Any

import gymnasium
import numpy as np

from distrl.core.algorithm import Algorithm
from distrl.core.errors import ConfigError
from distrl.core.types import FIRST, LAST, are_finite
from distrl.envs.spaces import to_spaces
from distrl.testing.bench import Bench, Constant, assert_same_state

_ACTION_SPACES: tuple[Any, ...] = (gymnasium.spaces.Discrete(2), gymnasium.spaces.Box(-2, 2, (1,)))
_GAMMA = 0.8
_TOLERANCE = 0.1  # As a share of the right value. Taking truncation for termination is off by half.


def check_algorithm(algorithm: Algorithm) -> None:
    """Runs `check_masks`, `check_resumption` and `check_boundaries` on `algorithm`, in this process."""
    check_masks(algorithm)
    check_resumption(algorithm)
    check_boundaries(algorithm)


def check_boundaries(algorithm: Algorithm, max_batches: int = 1000) -> None:
    """Checks that the values of `algorithm` bootstrap where an episode is truncated, and not where it terminates,
    within `max_batches` batches.

    It sets the algorithm's `gamma`, and trains where every reward is 1. An entropy bonus must not count in the values.
    """
    if not hasattr(algorithm, "gamma"):
        raise ConfigError(f"check_boundaries sets the discount, but {type(algorithm).__name__} has no field `gamma`.")
    algorithm = algorithm.with_values({"gamma": _GAMMA})
    actions = _action_space(algorithm)
    cases = {
        "are truncated": (lambda: Constant(actions), 1 / (1 - _GAMMA)),
        "terminate": (lambda: Constant(actions, terminated=True, truncated=False, steps=1), 1.0),
    }
    for ending, (make_env, expected) in cases.items():
        bench = Bench(algorithm, make_env)
        values = []
        for _ in range(max_batches):
            bench.train(1)
            values.append(bench.value(np.ones(1, np.float32)))
            # A value that is only passing through on its way to a wrong one stays near for less than half of its time.
            if len(values) >= 20 and np.allclose(values[len(values) // 2 :], expected, rtol=_TOLERANCE):
                break
        else:
            raise AssertionError(
                f"Where episodes {ending}, the value should settle at {expected:g}, but after {max_batches} batches it "
                f"is {values[-1]:.3g}. Bootstrap by each row's discount, from the row after it."
            )


def check_masks(algorithm: Algorithm) -> None:
    """Checks that `algorithm` ignores garbage in rows that are no env steps, and a batch without any step."""
    actions = _action_space(algorithm)
    bench = Bench(algorithm, lambda: Constant(actions))
    _warm_up(bench)
    items = bench.collect()
    start = copy.deepcopy(bench.learner.state())

    def state_after(batch: Any) -> tuple[int, dict[str, np.ndarray]]:
        bench.learner.load(start)
        losses = bench.learner.update(batch, bench.clock, bench.hyper).losses
        return len(losses), copy.deepcopy(bench.learner.state())

    _, expected = state_after(copy.deepcopy(items))
    for garbage in (1e6, np.inf, np.nan):
        dirty = copy.deepcopy(items)
        for column in (dirty.reward, dirty.policy_info.get("log_prob", dirty.discount)):
            column[dirty.step_type == LAST] = column[:, -1] = garbage
        why = f"A reward of {garbage} in rows that are no steps changed the update. Select by steps_of(items)."
        assert_same_state(state_after(dirty)[1], expected, why)
    items.step_type[:] = LAST
    count, state = state_after(items)
    assert_same_state(state, start, "A batch without a step changed the learner.")
    if count:
        raise AssertionError("A batch without a step must give no losses.")
    items.step_type[0, 0] = FIRST
    if not are_finite(state_after(items)[1]):
        raise AssertionError("A batch with a single step made the learner's state NaN or infinite.")


def check_resumption(algorithm: Algorithm) -> None:
    """Checks that a new learner of `algorithm` that loads another's `state()` goes on exactly as that one does."""
    env = "CartPole-v1" if _action_space(algorithm) == _ACTION_SPACES[0] else "Pendulum-v1"
    whole, restarted = (Bench(algorithm, lambda: gymnasium.make(env)) for _ in range(2))
    _warm_up(whole)
    whole.train(3)
    restarted.learner.load(copy.deepcopy(whole.learner.state()))
    restarted.clock = dataclasses.replace(whole.clock)
    for _ in range(3):
        items = whole.collect()
        whole.update(copy.deepcopy(items))
        restarted.update(items)
    why = "A resumed learner went another way. Put all that training depends on in state(), and draw from rng(clock)."
    assert_same_state(restarted.learner.state(), whole.learner.state(), why)
    assert_same_state(restarted.weights(), whole.weights(), why)
    blank = whole.policy.initial_weights(np.random.default_rng(0))
    shapes = [{name: np.array(np.shape(x)) for name, x in weights.items()} for weights in (blank, whole.weights())]
    assert_same_state(shapes[0], shapes[1], "The learner's weights() must be shaped as the policy's initial_weights().")


def _warm_up(bench: Bench) -> None:
    """Trains until the learner has made an update."""
    for _ in range(1000):
        bench.train(1)
        if bench.clock.train_steps:
            return
    raise AssertionError("The learner made no update in 1000 batches.")


def _action_space(algorithm: Algorithm) -> Any:
    """Returns the first of the action spaces that the algorithm takes."""
    try:
        algorithm.policy(to_spaces(Constant.observation_space, _ACTION_SPACES[0]))
    except ConfigError:
        return _ACTION_SPACES[1]
    return _ACTION_SPACES[0]
