"""What an algorithm is written with. `docs/api.md` describes each name."""

from distrl.core.algorithm import Clock, Limiter, Mixture, Overflow, ReplaySpec, Update
from distrl.core.settings import Count, Fraction, Positive, Schedule, SettingError, Whole, scheduled
from distrl.core.types import PolicyStep, Trajectory, steps_of
from distrl.learning.fused import averages
from distrl.learning.lag import usable_steps
from distrl.learning.minibatches import Sequences, Transitions, Windows
from distrl.learning.neural import Neural, NeuralLearner, NeuralPolicy, as_sequences
from distrl.learning.off_policy import OffPolicy
from distrl.learning.offline import Offline
from distrl.learning.optimizers import Adam, AdamW, LaProp, Optimizer
from distrl.learning.q_learning import QLearning
from distrl.learning.returns import advantages, n_step, v_trace
from distrl.learning.rewards import RewardUnit
from distrl.learning.training import (
    Terms,
    Trainable,
    Variables,
    agent_losses,
    agents_of,
    flatten_time,
    gather,
    scan,
    with_prefix,
)
from distrl.learning.wild_rewards import WildRewards
from distrl.learning.xla import suits_xla

__all__ = [
    "Adam",
    "AdamW",
    "Clock",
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
    "scan",
    "scheduled",
    "steps_of",
    "suits_xla",
    "usable_steps",
    "v_trace",
    "with_prefix",
]
