"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al., 2018)."""

from distrl.algorithms.sac.learner import SAC, Fixed, SACLearner
from distrl.algorithms.sac.policy import SACPolicy

__all__ = ["SAC", "Fixed", "SACLearner", "SACPolicy"]
