"""Steps envs that are a batch already: gymnasium's vector envs, in any autoreset mode, and EnvPool's pools."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorObservationWrapper

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.specs import Spaces
from distrl.envs.autoreset import SAMPLES, AutoresetDetector
from distrl.envs.batch import AGENT, TIMED_OUT, Envs, StepResult, SyncEnvs, Tick, first_tick, next_tick
from distrl.envs.infos import plain_infos, vector_infos
from distrl.envs.multi_agent.teams import has_paired_tuples, pays_each_agent
from distrl.envs.overrides import vector_overrides
from distrl.envs.spaces import conform, stack, to_spaces
from distrl.envs.tensors import CRITIC_GROUP, Simulator, has_tensors
from distrl.envs.trial import legal_actions
from distrl.envs.wrappers.layers import copy_observations, is_pool, layers_of
from distrl.envs.wrappers.rewards import recorder_of
from distrl.envs.wrappers.seeding import seed_globals
from distrl.system import env_progress

_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_STOCK = (SyncVectorEnv, AsyncVectorEnv)
_SAMPLING_SECONDS, _PROBING_SECONDS = 1.0, 10.0
_BEHAVIOURS = {
    AutoresetMode.SAME_STEP: "resets on the same step that ends an episode",
    AutoresetMode.NEXT_STEP: "resets on the step after an episode's last",
    AutoresetMode.DISABLED: "does not reset by itself, so its reset() must obey options['reset_mask']",
}

Remake = Callable[[int], Any]  # Makes the env again from a seed.


def vector_batch(env: Any, remake: Remake | None, info_names: Iterable[str]) -> Envs:
    """Returns the batch that steps a vector env. `remake` is used if the env ignores the seed of a reset."""
    if not hasattr(env, "single_observation_space"):
        raise ConfigError("The env's pool does not have gymnasium's API. Make it with envpool.make_gymnasium.")
    if is_pool(env):
        if env.config["max_num_players"] > 1:
            raise ConfigError("The env's pool has several players in each env, and a vector env can have only one.")
        return PoolEnvs(env, info_names, remake)
    if is_pool(env.unwrapped) and env.unwrapped.is_async:
        raise ConfigError("Vector wrappers need every env in each step. Remove them, or the pool's batch_size.")
    if has_paired_tuples(env.single_observation_space, env.single_action_space) and pays_each_agent(env):
        raise ConfigError("The env has several agents, and a vector env can have only one.")
    return (NativeEnvs if _declared_mode(env) is AutoresetMode.NEXT_STEP else VectorEnvs)(env, info_names, remake)


def with_seeded_pool(env: Any, seed: int) -> Any:
    """Returns the env with its pool, if it is one or wraps one, replaced by a like one that has this seed."""
    pool, *wrappers = layers_of(env)
    if not is_pool(pool):
        return env
    seeded = type(pool)(type(pool.spec)(pool.spec.config._replace(seed=seed)))
    pool.close()
    if not wrappers:
        return seeded
    wrappers[0].env = seeded
    return env


def _declared_mode(env: Any) -> AutoresetMode | None:
    """Returns the autoreset mode that the env declares, or None."""
    # The metadata is shared between instances, so the attribute is more reliable.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return None if mode is None else AutoresetMode(mode)


def _spaces(env: Any) -> dict[str, Spaces]:
    spaces = to_spaces(env.single_observation_space, env.single_action_space, max_items=1)
    if any(leaf.marks_padding for leaf in nests.leaves(spaces.observation)):
        raise ConfigError("A vector env cannot have a Sequence or a Graph in its observation. Use the plain env.")
    groups = spaces.observation.keys() if isinstance(spaces.observation, dict) else ()
    if isinstance(env.unwrapped, Simulator) and CRITIC_GROUP in groups and len(groups) > 1:
        spaces = dataclasses.replace(spaces, critic_only=(f"observation/{CRITIC_GROUP}",))
    return {AGENT: spaces}


def _entry(info: Any, key: str) -> Any:
    """Returns all envs' values of a key, or None. `info` is a dict of arrays, or a list of dicts."""
    if isinstance(info, Mapping):
        return info.get(key)
    values = [one.get(key) if one else None for one in (() if info is None else info)]
    return values if any(value is not None for value in values) else None


def _metrics(names: Sequence[str], info: Any, stepped: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a column for each name, from either form of `info`. Envs that have not stepped get NaN."""
    if info is None or isinstance(info, Mapping):
        return vector_infos(names, info, stepped)
    return plain_infos(names, [one if has_stepped else None for one, has_stepped in zip(info, stepped, strict=False)])


def _truncate(tick: Tick, flags: np.ndarray) -> None:
    """Turns the flagged ends into truncations. There is a flag for each env, or for each that ended."""
    envs = tick.ended.nonzero()[0]
    tick.agents[AGENT].discount[envs[flags if len(flags) == len(envs) else flags[envs]]] = 1


def _differ(one: Nest, other: Nest) -> np.ndarray:
    """Returns, for each field, whether two observations differ in it."""
    return ~np.array(list(map(np.array_equal, nests.leaves(one), nests.leaves(other))))


class _VectorAdapter:
    """Resets a vector env, turns its results into ticks, and finds or checks its autoreset mode."""

    def __init__(self, env: Any, info_names: Iterable[str], remake: Remake | None) -> None:
        self.env, self.info_names, self._recorder = env, tuple(info_names), recorder_of(env)
        self.size, self.spaces, self.mode = env.num_envs, _spaces(env), _declared_mode(env)
        # Such a wrapper leaves the observations in `info` as they were.
        has_wrapped = any(isinstance(layer, VectorObservationWrapper) for layer in layers_of(env))
        self._final_keys = () if has_wrapped and self.mode is None else _FINAL_KEYS
        self._detector: AutoresetDetector | None = None
        self._remake = remake if is_pool(env.unwrapped) else None
        is_known = isinstance(env.unwrapped, _STOCK) or (isinstance(env.unwrapped, Simulator) and self.mode)
        if not (is_pool(env.unwrapped) or is_known):
            with env_progress.during(env_progress.STEP):
                resets = self._sample_resets()
                # A process may be able to make a simulator of tensors only once.
                if remake and not has_tensors(env) and _differ(resets[0], self.reset([0])).any():
                    self._remake = remake
            self._detector = None if self.mode is AutoresetMode.DISABLED else AutoresetDetector(resets)

    def observed(self, observation: Nest, count: int) -> Nest:
        """Checks and copies a batch of observations."""
        spec = self.spaces[AGENT].observation
        return nests.map_leaves(lambda leaf, values: conform(leaf, values, count, "observation"), spec, observation)

    def remake(self, seed: int) -> None:
        """Makes the env again, if that is the only way to seed it."""
        if self._remake:
            self.env.close()
            self.env = self._remake(seed // 2)  # A pool adds each env's number, and the sum must fit in 31 bits.
            self._recorder = recorder_of(self.env)

    def reset(self, seeds: Sequence[int]) -> Nest:
        self.remake(seeds[0])
        seed_globals(seeds[0])
        seed = list(seeds) if isinstance(self.env.unwrapped, _STOCK) else seeds[0]
        observation = self.env.reset(seed=None if is_pool(self.env.unwrapped) else seed)[0]
        if self._recorder:
            self._recorder.take()  # A wrapper may have stepped.
        if self._detector:
            self._detector.begin(self.size)
        return self.observed(observation, self.size)

    def tick(self, was_reset: np.ndarray, result: Sequence[Any]) -> Tick:
        """Turns what `step()` returned into a tick. An env that was only reset earns nothing, whatever it says."""
        observation, reward, terminated, truncated, info = result
        reward = np.array(reward)
        reward[was_reset] = 0
        tick = next_tick(was_reset, self.observed(observation, len(was_reset)), reward, terminated, truncated)
        if (type(info) is not dict or TIMED_OUT in info or "final_info" in info) and tick.ended.any():
            for flags in (_entry(info, TIMED_OUT), _entry(_entry(info, "final_info"), TIMED_OUT)):
                if flags is not None:
                    _truncate(tick, np.asarray(flags, bool).ravel())
        if self.info_names:
            tick = tick._replace(info=_metrics(self.info_names, info, ~was_reset))
        if executed := vector_overrides(AGENT, info, ~was_reset):
            tick = tick._replace(executed=executed)
        if self._recorder:
            tick = tick._replace(own_rewards={AGENT: np.where(was_reset, 0.0, self._recorder.take())})
        if self._detector:
            self._check_mode(self._detector, tick, info)
        return tick

    def finals(self, info: Any, ended: np.ndarray) -> tuple[np.ndarray, Nest] | None:
        """Returns which of the ended envs have a final observation in `info`, and those observations."""
        key = next((key for key in self._final_keys if _entry(info, key) is not None), None)
        if key is None:
            return None
        finals, spec, envs = _entry(info, key), self.spaces[AGENT].observation, ended.nonzero()[0]
        is_by_field = isinstance(finals, dict | tuple) and isinstance(spec, dict | tuple)
        count = len(nests.leaves(finals)[0] if is_by_field else finals)
        has_only_ended = count == len(envs) and (is_by_field or not isinstance(finals, dict))
        places = range(count) if has_only_ended else envs.tolist()
        each = [nests.take(finals, place) if is_by_field else finals[place] for place in places]
        is_given = np.array([one is not None for one in each])
        if (mask := _entry(info, f"_{key}")) is not None:
            is_given &= np.asarray(mask, bool)[envs]
        if not is_given.any():
            return None
        return envs[is_given], stack(spec, [each[place] for place in is_given.nonzero()[0]], "final observation")

    def probe_mode(self, tick: Tick) -> None:
        """Plays on from `tick` with random actions until the mode shows. The env needs a reset afterwards."""
        detector, rng, nobody = self._detector, np.random.default_rng(0), np.zeros(self.size, bool)
        deadline = time.monotonic() + _PROBING_SECONDS
        assert detector
        while self.mode is None:
            actions = legal_actions(self.spaces[AGENT], tick.agents[AGENT].observation, rng.standard_normal)
            with env_progress.during(env_progress.STEP):
                tick = self.tick(nobody, self.env.step(actions))
            if self.mode is None and (detector.is_done or time.monotonic() > deadline):
                self._settle(detector.best_guess())

    def _sample_resets(self) -> list[Nest]:
        """Returns first observations, which the detector compares later ones with."""
        resets, deadline = [self.reset([0])], time.monotonic() + _SAMPLING_SECONDS
        while len(resets) * self.size < SAMPLES and time.monotonic() < deadline:
            resets.append(self.reset([len(resets) * self.size]))
        return resets

    def _check_mode(self, detector: AutoresetDetector, tick: Tick, info: Any) -> None:
        """Gives the detector one step, and acts on its verdict."""
        step = tick.agents[AGENT]
        given = self.finals(info, tick.ended) if tick.ended.any() else None
        detector.add(step.observation, tick.own_rewards.get(AGENT, step.reward), tick.ended)
        if given and _differ(given[1], nests.take(step.observation, given[0])).any():
            detector.verdict = AutoresetMode.SAME_STEP
        if detector.verdict:
            self._settle(detector.verdict)
        if detector.is_done:
            self._detector = None

    def _settle(self, found: AutoresetMode) -> None:
        """Takes the mode that was found, or refuses the env if it has declared another."""
        if found is AutoresetMode.DISABLED or self.mode not in (None, found):
            raise ConfigError(
                f"The vector env {_BEHAVIOURS[found]}. Say so in its metadata: "
                f"{{'autoreset_mode': gymnasium.vector.AutoresetMode.{found.name}}}."
            )
        self.mode = found


class NativeEnvs(SyncEnvs):
    """A vector env that resets on the next step, as gymnasium's do by default. Its rows need no change."""

    def __init__(self, env: Any, info_names: Iterable[str] = (), remake: Remake | None = None) -> None:
        self._vector = _VectorAdapter(env, info_names, remake)
        self.size, self.spaces = self._vector.size, self._vector.spaces

    def reset(self, seeds: Sequence[int]) -> Tick:
        self._ended = np.zeros(self.size, bool)
        return first_tick(self._vector.reset(seeds), self.size, self._vector.info_names)

    def step(self, actions: dict[str, Nest]) -> Tick:
        tick = self._vector.tick(self._ended, self._vector.env.step(actions[AGENT]))
        self._ended = tick.ended
        return tick

    def close(self) -> None:
        self._vector.env.close()


class _AsyncVector(Envs):
    def __init__(self, env: Any, info_names: Iterable[str], remake: Remake | None) -> None:
        self._vector = _VectorAdapter(env, info_names, remake)
        self.size, self.spaces = self._vector.size, self._vector.spaces

    def close(self) -> None:
        self._vector.env.close()


class VectorEnvs(_AsyncVector):
    """A vector env in any other mode, or in one that it does not declare.

    An env that resets at once gives two results, its last row and its first, before any env steps again.
    """

    def __init__(self, env: Any, info_names: Iterable[str], remake: Remake | None) -> None:
        super().__init__(env, info_names, remake)
        self._all = np.arange(self.size)
        self._actions = nests.map_leaves(
            lambda spec: np.zeros((self.size, *spec.shape), spec.dtype), self.spaces[AGENT].action
        )
        # A reset writes over the final observation if the env reuses an array. SyncEnvs in this process can copy it.
        is_local = isinstance(env.unwrapped, SyncVectorEnv)
        for one in env.unwrapped.envs if is_local else ():
            copy_observations(one)
        self._has_real_finals = np.full(len(nests.leaves(self.spaces[AGENT].observation)), is_local)  # By field.

    def start(self, seeds: Sequence[int]) -> None:
        self._seeds, self._is_resetting = seeds, np.zeros(self.size, bool)
        with env_progress.during(env_progress.STEP):
            self._observation = self._at_start = self._vector.reset(seeds)
        bare = self._vector.env.unwrapped
        resumed = bare.mid_episode.nonzero()[0].tolist() if isinstance(bare, Simulator) else ()
        self._firsts: StepResult | None = self._first_rows(self._all)._replace(resumed=resumed)

    def receive(self) -> StepResult:
        if self._firsts:
            ready, self._firsts = self._firsts, None
        else:
            with env_progress.during(env_progress.STEP):
                ready = self._stepped()
        self._asked = ready.envs
        return ready

    def send(self, actions: dict[str, Nest]) -> None:
        nests.put(self._actions, self._asked, actions[AGENT])
        if not self._firsts:
            with env_progress.during(env_progress.STEP):
                self._result = self._vector.env.step(nests.map_leaves(np.copy, self._actions))

    def _first_rows(self, envs: np.ndarray) -> StepResult:
        return StepResult(envs, first_tick(nests.take(self._observation, envs), len(envs), self._vector.info_names))

    def _stepped(self) -> StepResult:
        """Returns the result of the latest step, and prepares the first rows of the envs that have reset."""
        vector = self._vector
        tick = vector.tick(self._is_resetting, self._result)
        before, self._observation = self._observation, tick.agents[AGENT].observation
        if vector.mode is AutoresetMode.NEXT_STEP:
            self._is_resetting = tick.ended
        elif tick.ended.any():
            if vector.mode is None:
                vector.probe_mode(tick)
                self.start(self._seeds)
                return StepResult(lost=self._all.tolist())
            self._observation = nests.map_leaves(np.copy, self._observation)
            if vector.mode is AutoresetMode.SAME_STEP:
                self._put_finals(tick, before, self._result[-1])
                at_ends = vector_overrides(AGENT, _entry(self._result[-1], "final_info"), tick.ended)
                tick = tick._replace(executed=tick.executed | at_ends)
            else:
                self._reset_ended(tick.ended)
            self._firsts = self._first_rows(self._all[tick.ended])
        return StepResult(self._all, tick)

    def _reset_ended(self, ended: np.ndarray) -> None:
        """Resets the ended envs of a vector env that does not do so by itself."""
        first = self._vector.observed(self._vector.env.reset(options={"reset_mask": ended.copy()})[0], self.size)
        nests.put(self._observation, ended, nests.take(first, ended))
        if _differ(first, self._observation).any() and not _differ(first, self._at_start).any():
            raise ConfigError("The vector env's reset() resets all of its envs. Make it obey options['reset_mask'].")

    def _put_finals(self, tick: Tick, before: Nest, info: Any) -> None:
        """Replaces the next episodes' first observations in `tick` with the final ones.

        Where there is no final one, the one before it stands in. That is also so for a field whose final value has
        always been the next first, as when the reset writes over it.
        """
        observation = tick.agents[AGENT].observation
        nests.put(observation, tick.ended, nests.take(before, tick.ended))
        if given := self._vector.finals(info, tick.ended):
            envs, finals = given
            self._has_real_finals |= _differ(finals, nests.take(self._observation, envs))
            for field in self._has_real_finals.nonzero()[0]:
                nests.leaves(observation)[field][envs] = nests.leaves(finals)[field]
        if (final_info := _entry(info, "final_info")) is not None:
            for name, column in _metrics(self._vector.info_names, final_info, tick.ended).items():
                tick.info[name][tick.ended] = column[tick.ended]


class PoolEnvs(_AsyncVector):
    """Steps an EnvPool pool. A synchronous pool is one whose `batch_size` is all of its envs."""

    def __init__(self, env: Any, info_names: Iterable[str], remake: Remake | None) -> None:
        super().__init__(env, info_names, remake)
        self.is_ordered = not env.is_async

    def start(self, seeds: Sequence[int]) -> None:
        self._is_resetting = np.ones(self.size, bool)
        with env_progress.during(env_progress.STEP):
            self._vector.remake(seeds[0])
            self._vector.env.async_reset()

    def receive(self) -> StepResult:
        with env_progress.during(env_progress.STEP):
            result = self._vector.env.recv()
        self._asked = envs = result[-1]["env_id"].copy()
        tick = self._vector.tick(self._is_resetting[envs], result)
        self._is_resetting[envs] = tick.ended
        return StepResult(envs, tick)

    def send(self, actions: dict[str, Nest]) -> None:
        self._vector.env.send(actions[AGENT], self._asked)
