"""The loop that runs policies in a batch of envs, for collectors and for eval alike."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distrl.acting.episodes import Episode, EpisodeTracker
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.specs import Spec
from distrl.core.types import COSTS, FIRST, OVERRIDDEN, PLAYER, Lanes, PolicyStep, TimeStep, Trajectory
from distrl.envs.batch import AGENT, WAITING, Envs, Tick
from distrl.envs.overrides import checked_actions
from distrl.envs.spaces import EnvError
from distrl.networks.actor import Actor
from distrl.replay.windows import NOTE
from distrl.system import env_progress

Until = Callable[[], Any] | None  # Asked before each step. Playing stops once it returns something true.


@dataclasses.dataclass(frozen=True)
class Seat:
    """One policy, the agents that it plays, and the observers that get its rows."""

    actor: Actor
    agents: Sequence[str] = (AGENT,)
    observers: Sequence[Any] = ()


class Driver:
    """Acts on whichever envs are ready, and hands each completed row to the seats' observers.

    Episodes and policy state carry on from one call of `run` to the next. Unless the envs are in lockstep, the number
    of rows changes from step to step, so the actors need `any_batch`.
    """

    def __init__(
        self, envs: Envs, seats: Sequence[Seat], seeds: Sequence[int], info: Mapping[str, str] | None = None
    ) -> None:
        """Resets the envs. `info` says how to sum up over an episode each value that the envs report."""
        self.env_steps = 0
        self.limit: int | None = None  # For eval: an episode is cut after so many steps, and its env plays no more.
        self._envs = envs
        self._is_lockstep = envs.is_lockstep
        self._tracker = EpisodeTracker(envs.spaces, envs.size, info or {}, envs.is_lockstep)
        runner = _LockstepSeatRunner if envs.is_lockstep else _SeatRunner
        self._runners = [runner(seat, envs) for seat in seats]
        envs.start(seeds)

    @property
    def ticks(self) -> int:
        """How many ticks it has acted on."""
        return self._tracker.ticks

    @property
    def failure_counts(self) -> dict[str, int]:
        """The lost episodes and rebuilt envs since the start, by the names of their metrics."""
        if self._is_lockstep:
            return {}
        return {"collect/lost_episodes": self._tracker.lost, "collect/env_rebuilds": self._envs.rebuilds}

    def step(self) -> list[tuple[int, Episode]]:
        """Acts on one tick. Returns the episodes whose last rows it had, each with its env."""
        result = self._envs.receive()
        env_progress.beats[0] += 1
        tick = result.tick
        if tick:
            actions: dict[str, Nest] = {}
            for runner in self._runners:
                runner.act(result.envs, tick, actions)
            self._envs.send(actions)  # First, so that async envs work while their rows are stored.
            for runner in self._runners:
                runner.record(tick)
        if len(result.lost):
            for runner in self._runners:
                runner.end_episodes(np.asarray(result.lost))
        episodes, env_steps = self._tracker.add(result, self.limit)
        self.env_steps += env_steps
        return episodes

    def run(self, max_steps: int | None = None, max_episodes: int | None = None, until: Until = None) -> list[Episode]:
        """Steps until a budget is spent or `until()` holds, and returns the episodes that ended.

        An episode budget gives each env a fixed share, and leaves out what it does beyond that. Taking the first
        episodes to end would favour short ones.
        """
        budgets = [budget for budget in (max_steps, max_episodes) if budget is not None]
        if min(budgets, default=0) < 1:
            raise ConfigError("A driver needs a budget: pass max_steps or max_episodes, 1 or more.")
        size = self._envs.size
        shares = [len(range(env, max_episodes, size)) if max_episodes else math.inf for env in range(size)]
        return [episode for _, episode in self.run_shares(shares, max_steps, until)]

    def run_shares(
        self, shares: Sequence[float], max_steps: int | None = None, until: Until = None
    ) -> list[tuple[int, Episode]]:
        """Steps until each env has played its share of episodes, and returns those, each with its env."""
        episodes: list[tuple[int, Episode]] = []
        left = list(shares)
        wanted = sum(shares)
        last_step = self.env_steps + (max_steps or math.inf)
        while self.env_steps < last_step and len(episodes) < wanted and not (until and until()):
            for env, episode in self.step():
                if left[env] <= 0:
                    continue
                left[env] -= 1
                episodes.append((env, episode))
                if episode.is_cut:  # The env is in the middle of that episode, so it can start no other.
                    wanted -= left[env]
                    left[env] = 0
        return episodes

    def end_episodes(self) -> None:
        """Has the observers store the episodes in progress as truncated ones."""
        for runner in self._runners:
            runner.end_episodes(np.arange(self._envs.size))


class _SeatRunner:
    """Runs one seat's policy on the lanes that are ready, and makes rows of what happens.

    A lane is one agent in one env, and has its own policy state. A row is complete only when its lane is ready again,
    so until then its first half, from the step type to the policy's info, is kept here.
    """

    def __init__(self, seat: Seat, envs: Envs) -> None:
        self._seat = seat
        self._envs = envs
        self._num_lanes = len(seat.agents) * envs.size
        self._first_lanes = np.arange(len(seat.agents))[:, None] * envs.size  # `[agents, 1]`
        self._agent_info: dict[str, np.ndarray] = {}  # Which agent each lane is, if the env has several.
        if len(envs.spaces) > 1:
            numbers = [list(envs.spaces).index(agent) for agent in seat.agents]
            self._agent_info[PLAYER] = np.repeat(np.array(numbers, np.int32), envs.size)
        self._costs = seat.actor.policy.spaces.costs
        self._initial_state = seat.actor.policy.initial_state(self._num_lanes)
        self._state = nests.map_leaves(np.array, self._initial_state)
        self._acted: tuple[np.ndarray, TimeStep, PolicyStep] | None = None  # The lanes, what they saw and did.
        self._halves: Nest = None
        self._half_columns: list[np.ndarray] = []
        self._has_half = np.zeros(self._num_lanes, bool)

    def act(self, envs: np.ndarray, tick: Tick, actions: dict[str, Nest]) -> None:
        """Adds to `actions` those of the seat's agents in `envs`, whose rows `tick` has."""
        action = self._choose(envs, tick)
        agents = self._seat.agents
        if len(agents) == 1:
            actions[agents[0]] = action
            return
        for index, agent in enumerate(agents):
            actions[agent] = nests.take(action, slice(index * len(envs), (index + 1) * len(envs)))

    def record(self, tick: Tick) -> None:
        """Completes the previous rows of the lanes that have just acted on `tick`, and starts their next ones."""
        if not (self._acted and self._seat.observers):
            return
        lanes, time_step, step = self._acted
        self._acted = None
        info = step.info | {name: values[lanes] for name, values in self._agent_info.items()}
        half = (time_step.step_type, time_step.observation, step.action, info)
        if self._halves is None:
            self._halves = nests.zeros_like_rows(half, self._num_lanes)
            self._half_columns = nests.leaves(self._halves)
        self._complete_rows(lanes, time_step, tick)
        for column, leaf in zip(self._half_columns, nests.leaves(half), strict=True):
            column[lanes] = leaf

    def end_episodes(self, envs: np.ndarray) -> None:
        """Truncates the episodes of `envs`. The observation whose action got no answer becomes the final one."""
        lanes = self._lanes(envs)
        lanes = lanes[self._has_half[lanes]]
        if not len(lanes):
            return
        self._has_half[lanes] = False
        _, observation, *_ = self._halves
        for observer in self._seat.observers:
            observer.end_lanes(nests.take(observation, lanes), Lanes(lanes, self._num_lanes))

    def _time_step(self, tick: Tick) -> TimeStep:
        agents = self._seat.agents
        return tick.agents[agents[0]] if len(agents) == 1 else nests.concatenate([tick.agents[one] for one in agents])

    def _lanes(self, envs: np.ndarray) -> np.ndarray:
        return envs if len(self._first_lanes) == 1 else (self._first_lanes + envs).ravel()

    def _choose(self, envs: np.ndarray, tick: Tick) -> Nest:
        """Returns an action for each of the seat's rows. An agent that waits for its turn gets zeros."""
        time_step = self._time_step(tick)
        lanes = self._lanes(envs)
        if tick.executed:
            self._override(lanes, tick, self._halves and self._halves[2:])
        if not self._envs.takes_turns:
            return self._call_policy(lanes, time_step)
        spec = self._seat.actor.policy.spaces.action
        action = nests.map_leaves(lambda leaf: np.zeros((len(lanes), *leaf.shape), leaf.dtype), spec)
        moves = time_step.step_type != WAITING
        if moves.any():
            nests.put(action, moves, self._call_policy(lanes[moves], nests.take(time_step, moves)))
        return action

    def _call_policy(self, lanes: np.ndarray, time_step: TimeStep) -> Nest:
        state = self._initial_state
        if len(state):
            state = _reset_at_starts(nests.take(self._state, lanes), nests.take(state, lanes), time_step)
        step = self._seat.actor.act(time_step.observation, state, len(lanes))
        if len(state):
            nests.put(self._state, lanes, step.state)
        self._acted = (lanes, time_step, step)
        return self._seat.actor.to_env(step.action)

    def _override(self, lanes: np.ndarray, tick: Tick, stored: tuple[Nest, Nest] | None) -> None:
        """Puts the actions that led to `tick` in place of the policy's: in its memory, and in `stored`.

        `stored` has the latest action and policy info of every lane. `lanes` are the lanes of the tick's rows.
        """
        agents, actor = self._seat.agents, self._seat.actor
        own = {key: action for key, action in tick.executed.items() if key[0] in agents}
        if not own:
            return
        lanes = lanes[[agents.index(agent) * len(tick.ended) + row for agent, row in own]]
        spec = actor.policy.spaces.action
        action = nests.map_leaves(Spec.as_sampled, spec, checked_actions(spec, list(own.values())))
        if len(self._state):
            self._state = nests.map_leaves(np.array, self._state)
            nests.put(self._state, lanes, actor.after_action(nests.take(self._state, lanes), action))
        if stored:
            nests.put(stored[0], lanes, action)
            stored[1]["version"][lanes] = OVERRIDDEN

    def _outcomes(self, tick: Tick) -> dict[str, Nest]:
        """Returns the parts of `policy_info` that follow an action, and so come with the `tick` after it."""
        outcomes = {NOTE: tick.notes} if len(tick.notes) else {}
        if self._costs:
            amounts = np.column_stack([tick.info[name] for name in self._costs]).astype(np.float32)
            if np.isinf(amounts).any():
                raise EnvError(
                    f"The env's info has a cost that is NaN or infinite. Correct {' or '.join(self._costs)}."
                )
            outcomes[COSTS] = {"amount": np.nan_to_num(amounts), "known": np.ones(len(amounts), bool)}
        return outcomes

    def _complete_rows(self, lanes: np.ndarray, after: TimeStep, tick: Tick) -> None:
        """Gives the observers the rows of those lanes that have a first half."""
        has_half = self._has_half[lanes]
        if np.count_nonzero(has_half) < len(lanes):
            self._has_half[lanes] = True
            lanes = lanes[has_half]
            after = nests.take(after, has_half)
        if not len(lanes):
            return
        row = Trajectory._make((*nests.take(self._halves, lanes), after.step_type, after.reward, after.discount))
        row.policy_info.update(nests.take(self._outcomes(tick), has_half))
        for observer in self._seat.observers:
            observer.add_lanes(row, Lanes(lanes, self._num_lanes))


class _LockstepSeatRunner(_SeatRunner):
    """The fast path, for when every lane is ready on every tick. Without it, a step costs 1.2 times as much.

    The envs have stepped by the time that `send` returns, so a row is complete at once, and nothing is indexed by lane.
    """

    _latest: TimeStep | None = None  # The seat's part of the envs' latest tick.

    def record(self, tick: Tick) -> None:
        following = self._envs.receive().tick
        assert following
        assert self._acted
        _, before, step = self._acted
        after = self._latest = self._time_step(following)
        if self._agent_info:
            step.info.update(self._agent_info)
        step.info.update(self._outcomes(following))
        if following.executed:
            step.info["version"] = step.info["version"].copy()  # The actor uses that array again.
            step = step._replace(action=nests.map_leaves(np.array, step.action))
            self._override(np.arange(self._num_lanes), following, (step.action, step.info))
        row = Trajectory(
            before.step_type, before.observation, step.action, step.info, after.step_type, after.reward, after.discount
        )
        for observer in self._seat.observers:
            observer(row)

    def end_episodes(self, envs: np.ndarray) -> None:
        for observer in self._seat.observers:
            observer.end_episodes(self._latest)

    def _choose(self, envs: np.ndarray, tick: Tick) -> Nest:
        actor = self._seat.actor
        time_step = self._latest or self._time_step(tick)
        state = self._state
        if len(state):
            state = _reset_at_starts(state, self._initial_state, time_step)
        step = actor.act(time_step.observation, state, self._num_lanes)
        self._state = step.state
        self._acted = (envs, time_step, step)
        return actor.to_env(step.action)


def _reset_at_starts(state: Nest, initial: Nest, time_step: TimeStep) -> Nest:
    """Returns the policy state, with the initial one in each row that starts an episode."""
    is_first = time_step.step_type == FIRST

    def choose(carried: np.ndarray, fresh: np.ndarray) -> np.ndarray:
        return np.where(is_first.reshape(-1, *[1] * (fresh.ndim - 1)), fresh, carried)

    return nests.map_leaves(choose, state, initial)
