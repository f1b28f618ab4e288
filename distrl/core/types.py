"""The records that envs, policies and replay exchange. `docs/replay.md` says what their rows mean.

They have the names and fields of TF-Agents' records, and `tf.nest` takes the two for the same structure. They are
declared here because importing TF-Agents imports TensorFlow.
"""

from typing import Any, NamedTuple

import numpy as np

from distrl.core.nests import Nest

FIRST, MID, LAST = 0, 1, 2
STATE = "state"  # In `policy_info`: a recurrent policy's state before the row.
PLAYER = "agent"  # In `policy_info`, if the env has several agents: which of them the row is about, counting from 0.
SAMPLED_ACTION = "sampled_action"  # In an outside program's `policy_info`: the action before scaling and clipping.
UNKNOWN = -1  # The `version` and `generation` of rows from an outside program.
OVERRIDDEN = -2  # The `version` of a row whose action a person or a safety layer chose, and no weights did.
COSTS = (
    "costs"  # In `policy_info`, under constraints: each cost's `amount` for the step, and whether those are `known`.
)
MASK_KEY = "action_mask"  # In a Dict observation: which choices are legal.
ACHIEVED_GOAL, DESIRED_GOAL = "achieved_goal", "desired_goal"  # In a Dict observation, as gymnasium-robotics has them.
HINDSIGHT = "hindsight"  # In `policy_info`: each step's other `goal`s, their `reward` and `discount`, and if `known`.
SUCCESS_KEYS = ("is_success", "success")  # In an env's `info`.
NON_TRAINABLE = ".non_trainable"  # Ends the name of a weight that no optimizer may touch.
FROZEN = f".frozen{NON_TRAINABLE}"  # Ends the name of one that nothing else changes either.

Array = Any  # A NumPy array, or a tensor of the backend.
Weights = dict[str, Array]  # A policy's arrays, by name.


def are_finite(weights: Weights) -> bool:
    """Returns whether all weights are finite, but for frozen ones: an attention mask holds infinities."""
    return all(np.isfinite(array).all() for name, array in weights.items() if not name.endswith(FROZEN))


class TimeStep(NamedTuple):
    """An observation, with the reward and discount of the step that led to it."""

    step_type: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    observation: Nest


class PolicyStep(NamedTuple):
    """An action, the policy's memory after it, and what else the learner needs to know about the choice."""

    action: Nest
    state: Nest
    info: dict[str, Array]


class Trajectory(NamedTuple):
    """An observation, the action taken on it, and the reward and discount that followed."""

    step_type: np.ndarray
    observation: Nest
    action: Nest
    policy_info: Nest
    next_step_type: np.ndarray
    reward: np.ndarray
    discount: np.ndarray


class Lanes(NamedTuple):
    """Says which of `size` lanes some rows belong to, when not all have one. A lane is one agent in one env."""

    indices: np.ndarray
    size: int


def steps_of(items: Trajectory, values: np.ndarray | None = None) -> np.ndarray:
    """Returns `values` `[B, L+1]` without each item's last row, which is only there to bootstrap from.

    With no `values`, it returns the `[B, L]` mask of the rows that are env steps.
    """
    return (items.step_type != LAST if values is None else values)[:, :-1]


def overridden_steps(items: Trajectory) -> np.ndarray:
    """Returns the `[B, L]` mask of the steps of `items` whose action replaced the one that the policy chose."""
    return steps_of(items) & steps_of(items, items.policy_info["version"] == OVERRIDDEN)
