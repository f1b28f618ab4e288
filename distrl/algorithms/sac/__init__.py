"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al., 2018)."""

from distrl.algorithms.sac.learner import Fixed, SACLearner
from distrl.algorithms.sac.policy import SACPolicy
from distrl.algorithms.sac.settings import SAC

__all__ = ["SAC", "Fixed", "SACLearner", "SACPolicy"]
