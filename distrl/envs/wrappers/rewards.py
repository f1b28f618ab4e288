"""Records an env's own rewards, from beneath the wrappers that shape them for training."""

import contextlib
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.tensors import to_numpy
from distrl.core.types import FIRST
from distrl.envs.batch import AGENT, SyncEnvs, Tick
from distrl.envs.multi_agent.wrappers import PerTurn
from distrl.envs.wrappers.layers import can_patch, has_remote, inner_envs, is_pool, is_stock, kind_of, layers_of

_UNREADABLE = ""


class RewardRecorder:
    """Takes the place of an env's `step`, and adds up its rewards by agent."""

    def __init__(self, env: Any) -> None:
        self.totals: dict[str, float] = {}
        self.__wrapped__, env.step = env.step, self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        totals = dict(self.totals)  # An env that calls its own `step` returns the sum.
        result = self.__wrapped__(*arguments, **keywords)
        for agent, reward in _by_agent(result).items():
            totals[agent] = totals.get(agent, 0.0) + reward
        self.totals = totals
        return result


def _by_agent(result: Any) -> dict[str, float]:
    """Returns the rewards in the result of a `step`, by agent."""
    try:
        reward = result[1]
        if isinstance(reward, float | int):
            return {AGENT: reward}
        if isinstance(reward, Mapping):
            return {str(agent): np.asarray(one, float).item() for agent, one in reward.items()}
        rewards = np.asarray(to_numpy(reward), float).ravel().tolist()
    except (TypeError, ValueError, LookupError):
        return {_UNREADABLE: 0.0}
    return {AGENT: rewards[0]} if len(rewards) == 1 else {f"agent_{i}": one for i, one in enumerate(rewards)}


def record_own_rewards(layers: Sequence[Any], from_factory: int) -> None:
    """Records the rewards beneath the innermost wrapper that may shape them.

    The first `from_factory` layers came from the factory. Of those, only reward wrappers count, since any other may be
    what defines the task.
    """
    for place, (inner, outer) in enumerate(itertools.pairwise(layers), 1):
        if not _shapes_rewards(outer, is_added=place >= from_factory):
            continue
        if isinstance(outer, PerTurn):  # It adds up the rewards that it is given.
            layers[-1]._distrl_rewards = outer
            return
        if can_patch(inner) and can_patch(layers[-1]):
            layers[-1]._distrl_rewards = RewardRecorder(inner)
            return


def _shapes_rewards(layer: Any, is_added: bool) -> bool:
    """Whether a layer may change rewards. `is_added` says that it is one of `Experiment.wrappers`."""
    kind = kind_of(layer)
    if issubclass(kind, gymnasium.RewardWrapper) or _normalizes(getattr(layer, "sample_wrapper", layer)):
        return True
    if issubclass(kind, gymnasium.Wrapper) and "Reward" in kind.__name__:
        return True
    passes_them_on = kind.step in (gymnasium.ObservationWrapper.step, gymnasium.ActionWrapper.step)  # type: ignore[attr-defined]
    return is_added and not is_stock(layer) and not passes_them_on


def _normalizes(layer: Any) -> bool:
    return "return_rms" in getattr(layer, "__dict__", ())


class _VectorRewardRecorder:
    """Takes the place of a vector env's `step`, and keeps its latest rewards."""

    def __init__(self, env: Any) -> None:
        self._rewards = np.zeros(env.num_envs)
        self.__wrapped__, env.step = env.step, self

    def __call__(self, actions: Any) -> Any:
        result = self.__wrapped__(actions)
        self._rewards = np.array(to_numpy(result[1]), float).ravel()  # A copy, since ClipReward writes into it.
        return result

    def take(self) -> np.ndarray:
        return self._rewards


class _InnerRewardRecorders:
    """The recorders of the envs inside a vector env, as one."""

    def __init__(self, recorders: Sequence[RewardRecorder]) -> None:
        self._recorders = recorders

    def take(self) -> np.ndarray:
        return np.array([recorder.totals.pop(AGENT, 0.0) for recorder in self._recorders])


def record_own_vector_rewards(layers: Sequence[Any]) -> None:
    """Keeps the rewards from beneath each env's own reward wrappers, or a vector wrapper that clips or normalises."""
    recorders = [recorder_of(env) for env in inner_envs(layers[0])]
    if recorders and all(recorders):
        layers[-1]._distrl_rewards = _InnerRewardRecorders(recorders)
        return
    for inner, outer in itertools.pairwise(layers):
        transform = outer.wrapper if isinstance(outer, wrappers.vector.VectorizeTransformReward) else None
        if isinstance(transform, wrappers.ClipReward) or _normalizes(outer):
            layers[-1]._distrl_rewards = _VectorRewardRecorder(inner)
            return


def refuse_hidden_rewards(vector: Any) -> None:
    """Refuses a vector env for eval if its rewards or its episodes are shaped in a place that cannot be reached."""
    causes = [name for name in ("reward_clip", "episodic_life") if is_pool(vector) and vector.config.get(name)]
    if (ale := sys.modules.get("ale_py.vector_env")) and isinstance(vector, ale.AtariVectorEnv) and vector.spec:
        arguments = {"reward_clipping": True} | vector.spec.kwargs  # Only `make_vec` keeps them.
        causes = [name for name in ("reward_clipping", "episodic_life") if arguments.get(name)]
    if any(has_remote(vector, name) for name in ("reward", "return_rms", "was_real_done")):
        with contextlib.closing(vector.env_fns[0]()) as sample:
            hiding = [x for x in layers_of(sample)[1:] if _shapes_rewards(x, False) or "was_real_done" in vars(x)]
        causes = [kind_of(layer).__name__ for layer in hiding]
    if causes:
        raise ConfigError(
            f"The vector env applies {causes[0]} where distrl cannot see beneath it, so eval's return would not be "
            "the task's. Give the factory a parameter distrl_role, and turn it off if that is 'eval'."
        )


def recorder_of(env: Any) -> Any:
    """Returns what records the env's own rewards, or None if no wrapper shapes them."""
    return getattr(env, "__dict__", {}).get("_distrl_rewards")


class OwnRewardEnvs(SyncEnvs):
    """A batch whose ticks also have the envs' own rewards."""

    def __init__(self, batch: SyncEnvs, recorders: Sequence[RewardRecorder]) -> None:
        self.size, self.spaces, self.takes_turns = batch.size, batch.spaces, batch.takes_turns
        self._batch, self._recorders = batch, recorders

    @classmethod
    def if_shaped(cls, batch: SyncEnvs, envs: Sequence[Any]) -> SyncEnvs:
        """Returns `batch`, with the envs' own rewards added if wrappers shape them."""
        recorders = [recorder_of(env) for env in envs]
        return cls(batch, [recorder for recorder in recorders if recorder]) if all(recorders) else batch

    def reset(self, seeds: Sequence[int]) -> Tick:
        for recorder in self._recorders:
            recorder.totals = {}
        tick = self._batch.reset(seeds)
        for recorder in () if self.takes_turns else self._recorders:
            recorder.totals = {}  # A wrapper may have stepped.
        return tick._replace(own_rewards={agent: np.zeros(self.size) for agent in self.spaces})

    def step(self, actions: dict[str, Nest]) -> Tick:
        tick = self._batch.step(actions)
        rewards = {agent: step.reward.astype(float) for agent, step in tick.agents.items()}
        for env, recorder in enumerate(self._recorders):
            totals, recorder.totals = recorder.totals, {}
            # Otherwise a wrapper has made the reward out of something else, such as a vector of objectives.
            if totals.keys() <= rewards.keys() and math.isfinite(sum(totals.values())):
                for agent, column in rewards.items():
                    column[env] = totals.get(agent, 0.0)
        for agent, column in () if self.takes_turns else rewards.items():
            column[tick.agents[agent].step_type == FIRST] = 0
        return tick._replace(own_rewards=rewards)

    def close(self) -> None:
        self._batch.close()

    def first(self, count: int) -> SyncEnvs | None:
        fewer = self._batch.first(count)
        return fewer and OwnRewardEnvs(fewer, self._recorders[:count])

    def gym_envs(self) -> Sequence[gymnasium.Env]:
        return self._batch.gym_envs()
