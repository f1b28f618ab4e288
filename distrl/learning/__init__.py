"""What an algorithm is written with: the bases of its settings, policy and learner, and the parts of an update.

In shapes, `B` counts items, and `L` an item's steps. An item has `L+1` rows.
"""

from distrl.backends.protocol import Terms
from distrl.core.algorithm import Clock, Limiter, Mixture, Overflow, ReplaySpec, Update
from distrl.core.settings import Count, Fraction, Positive, Schedule, SettingError, Whole, scheduled
from distrl.core.types import PolicyStep, Trajectory, overridden_steps, steps_of
from distrl.learning.costs import Costs
from distrl.learning.minibatches import Sequences, Transitions, Windows, as_sequences
from distrl.learning.neural import NeuralLearner, NeuralPolicy, ReplayLearner, suits_xla
from distrl.learning.optimizers import Adam, AdamW, LaProp, Optimizer
from distrl.learning.q_learning import QLearning
from distrl.learning.returns import advantages, n_step, usable_steps, v_trace
from distrl.learning.rewards import RewardUnit, WildRewards
from distrl.learning.settings import Neural, Offline, OffPolicy
from distrl.learning.training import (
    Trainable,
    Variables,
    agent_losses,
    agents_of,
    averages,
    flatten_time,
    gather,
    scan,
    with_prefix,
)

__all__ = [
    "Adam",
    "AdamW",
    "Clock",
    "Costs",
    "Count",
    "Fraction",
    "LaProp",
    "Limiter",
    "Mixture",
    "Neural",
    "NeuralLearner",
    "NeuralPolicy",
    "OffPolicy",
    "Offline",
    "Optimizer",
    "Overflow",
    "PolicyStep",
    "Positive",
    "QLearning",
    "ReplayLearner",
    "ReplaySpec",
    "RewardUnit",
    "Schedule",
    "Sequences",
    "SettingError",
    "Terms",
    "Trainable",
    "Trajectory",
    "Transitions",
    "Update",
    "Variables",
    "Whole",
    "WildRewards",
    "Windows",
    "advantages",
    "agent_losses",
    "agents_of",
    "as_sequences",
    "averages",
    "flatten_time",
    "gather",
    "n_step",
    "overridden_steps",
    "scan",
    "scheduled",
    "steps_of",
    "suits_xla",
    "usable_steps",
    "v_trace",
    "with_prefix",
]
