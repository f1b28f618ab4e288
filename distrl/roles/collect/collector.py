"""The collect role: it pulls weights, steps the envs, and writes items."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distrl.acting.driver import Driver, Seat
from distrl.acting.episodes import Episode
from distrl.acting.recorder import Recorder
from distrl.config.run_spec import RunSpec
from distrl.core.seeds import draw_seeds
from distrl.envs.batch import Envs, SyncEnvs
from distrl.envs.external import ClientEnvs
from distrl.envs.goals import Goals, NotedEnvs
from distrl.envs.make import make_plain
from distrl.envs.parameters import set_parameters
from distrl.monitoring import explain
from distrl.monitoring.reporter import Activity, Reporter
from distrl.networks.actor import Actor
from distrl.population.policies import agents_by_policy
from distrl.replay.tables import Tables
from distrl.roles.collect import realtime
from distrl.roles.collect.policy_client import PolicyClient
from distrl.system.stop import Ended, Stop

_SEED_BRANCH = 1
_PULL_SECONDS = 0.5  # Between looks for new weights, or at the status, while a group cannot collect.
_STUCK_SECONDS = 3.0  # A table that has been full for this long may have lost its learner.
_ASYNC_ROUND_SECONDS = 0.5  # Async envs may give nothing for long, and weights and reports must not wait for them.
_WEIGHTS_WAIT_SECONDS = 1.0
_ROOM_WAIT_SECONDS = 0.1
_SHARED_WAIT_SECONDS = 0.002  # With several groups, one that has to wait must not hold up another.
_LAST_FLUSH_SECONDS = 1.0

log = logging.getLogger(__name__)


class _Wait(NamedTuple):
    """What keeps a group of envs from its next round."""

    activity: Activity
    table: str
    block: Callable[[float], Any]  # Waits for it, for so many seconds at most.
    seconds: float = _ROOM_WAIT_SECONDS


class Collector:
    """Collects experience with one batch of envs for each lineup. `task` is its number in the run."""

    done = False  # Only a stop ends it, since a policy that has finished can be given more steps to train.

    def __init__(
        self,
        run_spec: RunSpec,
        batches: Sequence[Envs],
        shards: Sequence[Tables],
        task: int,
        root: Path,
        reporter: Reporter,
        stop: Stop,
    ) -> None:
        self.groups = [
            EnvGroup(run_spec, number, envs, shards, task, root, reporter) for number, envs in enumerate(batches)
        ]
        self._reporter = reporter
        self._stop = stop
        self._waits: list[_Wait] = []
        reporter.stops_on = {"finished", "diverged"}
        self._source = "clients" if isinstance(batches[0], ClientEnvs) else f"{sum(envs.size for envs in batches)} envs"
        self._has_begun = False

    def step(self) -> bool:
        """Collects one round in each group that has weights and room. Returns whether any had."""
        if not self._has_begun:
            log.info(f"collecting from {self._source}.")
            self._has_begun = True
        self._waits = []
        for group in self.groups:
            if wait := group.prepare_round():
                self._waits.append(wait)
            else:
                group.collect_round(self._stop)
        if len(self._waits) < len(self.groups):
            return True
        shown = max(self._waits, key=lambda wait: bool(wait.table))
        self._reporter.doing(shown.activity, shown.table)
        return False

    def wait(self) -> None:
        """Blocks briefly on what each group waits for."""
        for wait in self._waits:
            wait.block(wait.seconds if len(self.groups) == 1 else _SHARED_WAIT_SECONDS)

    def counters(self) -> dict[str, Any]:
        """Returns the env steps so far, and what the learners need to know of each policy's rounds."""
        policies: dict[str, dict[str, float]] = {}
        for group in self.groups:
            for policy in group.policies:
                # The groups take turns, and a policy has the most agents in its first.
                counters = policies.setdefault(policy.name, group.round_shape(policy))
                if policy.publication:
                    counters.update(version=policy.publication.clock.version, lag=policy.lag, unsent=group.unsent_steps)
        return {"env_steps": sum(group.env_steps for group in self.groups), "policies": policies}

    def close(self, error: BaseException | None) -> None:
        """Closes the recordings. Unless it has failed, it first stores its unfinished episodes."""
        with contextlib.ExitStack() as stack:
            for group in self.groups:
                stack.callback(group.close)
            if error is not None and error is not self._stop.reason:
                return
            for group in self.groups:
                group.end_episodes()
            if not isinstance(error, Ended):  # Otherwise no learner is left to use them.
                self._send_last_items()

    def _send_last_items(self) -> None:
        self._reporter.doing(Activity.LEAVING)
        for group in self.groups:
            group.send_round(time.monotonic())
        deadline = time.monotonic() + _LAST_FLUSH_SECONDS
        for group in self.groups:
            for policy in group.wanted_policies:
                policy.finish(max(0.0, deadline - time.monotonic()))


class EnvGroup:
    """The envs and the policies of the lineup with this `number`. It works in rounds of about one item per env."""

    def __init__(
        self,
        run_spec: RunSpec,
        number: int,
        envs: Envs,
        shards: Sequence[Tables],
        task: int,
        root: Path,
        reporter: Reporter,
    ) -> None:
        has_goals = any(spec.replay.hindsight for spec in run_spec.trained.values())
        envs, goals = _with_goals(run_spec, envs) if has_goals else (envs, None)
        self._is_realtime = run_spec.runtime.realtime
        make_client: Callable[..., PolicyClient] = PolicyClient
        if self._is_realtime:
            make_client = functools.partial(
                realtime.RealtimePolicyClient, buffer_steps=run_spec.runtime.realtime_buffer
            )
        self.policies = [
            make_client(run_spec.policies[name], agents, shards, task, goals)
            for name, agents in agents_by_policy(run_spec.lineups[number]).items()
        ]
        self._run_spec = run_spec
        self._envs = envs
        self._task = task
        self._number = number
        self._reporter = reporter
        recorded = self.policies if "collect" in run_spec.experiment.record else []
        self._recorders = {
            policy: Recorder(root, policy.spec, f"collect-{task}", self._is_realtime) for policy in recorded
        }
        self._can_idle = envs.first(1) is not None  # Whether it can leave some envs out, if a learner wants fewer.
        self._driver: Driver | None = None  # It is made once every policy has weights.
        self._seats: list[Seat] = []
        self._episodes: list[Episode] = []  # Those that have not been reported yet.
        self._is_deterministic = run_spec.runtime.is_deterministic
        self._needs_reset = False
        self.episodes_per_env = 0.0  # That have ended since the envs were last reset together.
        self._sent_steps = 0
        self._sent_failures: dict[str, int] = {}
        self._sent_at = self._pulled_at = self._status_at = time.monotonic()

    @property
    def env_steps(self) -> int:
        """The steps taken since the start."""
        return self._driver.env_steps if self._driver else 0

    @property
    def unsent_steps(self) -> int:
        """The steps that have been taken and not yet reported."""
        return self.env_steps - self._sent_steps

    @property
    def wanted_policies(self) -> list[PolicyClient]:
        """The policies whose steps a learner has a use for."""
        return [policy for policy in self.policies if policy.is_wanted]

    def round_shape(self, policy: PolicyClient) -> dict[str, float]:
        """Returns what a learner needs to work out how many items a round gives."""
        return {"envs": self._envs.taken, "agents": len(policy.agents), "can_idle": int(self._can_idle)}

    def prepare_round(self) -> _Wait | None:
        """Returns what the next round has to wait for, or None if it can begin. It does not block."""
        if not self._driver:
            if missing := [policy.subscriber for policy in self.policies if not policy.pull()]:
                return _Wait(Activity.FOR_WEIGHTS, missing[0].table, missing[0].wait, _WEIGHTS_WAIT_SECONDS)
            self._start()
        if self._is_realtime:
            return None
        if self._is_deterministic:  # Its tables are in memory, so this costs little.
            self._pull()
        wanted = self.wanted_policies
        full = [policy for policy in wanted if not policy.has_room(0)]
        if wanted and not full:
            return None
        # One policy of several may have finished, and a finished one may have started again.
        if (len(self._run_spec.trained) > 1 or not wanted) and time.monotonic() > self._pulled_at + _PULL_SECONDS:
            self._pull()
        if not wanted:
            return _Wait(Activity.IDLE_UNTIL_END, "", time.sleep)
        others = [policy for policy in wanted if policy not in full]
        if others and not self._is_deterministic:
            self._drop_if_others_starve(full, others)
        blocking = [policy for policy in full if not policy.is_dropping]
        if others and not blocking:
            return None
        writer = (blocking or full)[0].writer
        return _Wait(Activity.FOR_ROOM, writer.table, writer.flush)

    def collect_round(self, stop: Stop) -> None:
        """Loads the newest weights, steps until about one item per env is complete, and sends the items."""
        if isinstance(self._envs, ClientEnvs) and not self._envs.taken:
            self._reporter.doing(Activity.FOR_CLIENTS, self._envs.address)
        else:
            self._reporter.doing(Activity.COLLECTING)
        self._pull()
        if self._needs_reset or self._wanted_envs() != self._size:
            self.end_episodes()
            self._make_driver(draw_seeds(self._envs.size, *self._seeds))
        assert self._driver
        for policy, seat in zip(self.policies, self._seats, strict=True):
            policy.load(seat.actor, self._driver.ticks)
        started = time.monotonic()
        size = self._size
        deadline = None
        if self._envs.is_async:
            size = min(size, self._run_spec.experiment.num_envs * max(1, self._run_spec.runtime.env_hosts))
            deadline = None if self._is_deterministic else started + _ASYNC_ROUND_SECONDS
        stored = [policy for policy in self.wanted_policies if not policy.is_dropping] or self.policies
        quotas = [(policy.writer, min(size * len(policy.agents), policy.spec.replay.batch)) for policy in stored]
        # The step budget only matters when episodes are dropped or agents are absent, so that no items come.
        max_steps = 2 * size * (max(policy.spec.replay.length for policy in stored) + 1)

        def is_over() -> bool:
            for writer, quota in quotas:
                if writer.held >= quota:
                    return True
            return bool(stop.reason or (deadline and time.monotonic() > deadline))

        episodes = self._driver.run(max_steps, until=is_over)
        self._episodes += episodes
        self.episodes_per_env += len(episodes) / self._size
        self.send_round(started)

    def send_round(self, started: float) -> None:
        """Sends each policy's completed items, and its report on the round that began at `started`."""
        if not self._driver:
            return
        now = time.monotonic()
        failures = self._driver.failure_counts
        amounts = {"time/collecting": now - started, "time/collectors_waiting": started - self._sent_at}
        amounts |= {name: count - self._sent_failures.get(name, 0) for name, count in failures.items()}
        for policy in self.policies:
            policy.send(self.unsent_steps, self._episodes, amounts)
        self._episodes = []
        self._sent_steps = self.env_steps
        self._sent_failures = failures
        self._sent_at = now

    def end_episodes(self) -> None:
        """Has the observers store the episodes in progress as truncated ones."""
        if self._driver and not self._needs_reset:
            self._driver.end_episodes()

    def lend_envs(self) -> None:
        """Ends the episodes in progress, so that another role can use the envs until the next round."""
        self.end_episodes()
        self._needs_reset = bool(self._driver)

    def close(self) -> None:
        """Closes the policies' clients and the recordings. The envs belong to whoever made them."""
        for policy in self.policies:
            policy.close()
        for recorder in self._recorders.values():
            recorder.close()

    def _start(self) -> None:
        """Makes the actors, and resets the envs."""
        self._reporter.doing(Activity.COLLECTING)
        publications = [policy.publication for policy in self.policies if policy.publication]
        # A first start always draws the same seeds. Whichever processes restart, one of these counts changes.
        generations = sum(publication.clock.generation for publication in publications)
        servers = sum(publication.servers for publication in publications)
        starts = 0 if self._is_deterministic else self._reporter.starts  # Then it never restarts without the learner.
        path = (self._run_spec.experiment.seed, _SEED_BRANCH, self._task, starts, self._number)
        seeds = draw_seeds(len(self.policies) + self._envs.size, *path, generations, servers)
        on_gpu = self._run_spec.runtime.inference_device == "gpu"
        any_batch = not self._envs.is_lockstep or any(one.spec.replay.limiter.is_elastic for one in self.policies)
        for policy in self.policies:
            actor = Actor(policy.spec.policy, False, seeds.pop(), any_batch, on_backend=on_gpu)
            observers: list[Any] = [policy.observer] if policy.spec.entry.trains else []
            if policy in self._recorders:
                observers.append(self._recorders[policy])
            self._seats.append(Seat(actor, policy.agents, observers))
        self._set_env_parameters()
        self._make_driver(seeds)
        if self._is_realtime:
            realtime.prepare_process()
        self._sent_at = time.monotonic()

    def _wanted_envs(self) -> int:
        """Returns how many envs to step. A learner asks for fewer if the rounds would not fit in its batch."""
        limits = [policy.publication.most_envs for policy in self.policies if policy.publication and self._can_idle]
        return min((self._envs.size, *filter(None, limits)))

    def _make_driver(self, seeds: list[int]) -> None:
        """Resets as many envs as the learners want, and drives those from now on."""
        self._size = self._wanted_envs()
        self._seeds = seeds
        self._needs_reset = False
        self.episodes_per_env = 0.0
        envs = self._envs
        if self._size < envs.size:
            envs = envs.first(self._size) or envs
        if self._is_realtime:
            envs = realtime.timed(envs, (self.wanted_policies or self.policies)[0].latencies)
        driver = Driver(envs, self._seats, seeds[: envs.size], self._run_spec.experiment.info_reductions)
        driver.env_steps = self.env_steps
        self._driver = driver
        for policy in self.policies:
            policy.generation_began = 0

    def _pull(self) -> None:
        self._pulled_at = time.monotonic()
        for policy in self.policies:
            policy.pull()
        self._set_env_parameters()

    def _set_env_parameters(self) -> None:
        """Gives the envs the parameters that came with the weights of the policy that has trained the longest."""
        if self._run_spec.experiment.env_parameters:
            trained = [policy.publication for policy in self.policies if policy.spec.entry.trains]
            furthest = max(filter(None, trained), key=lambda publication: publication.clock.env_steps)
            set_parameters(furthest.env_parameters)

    def _drop_if_others_starve(self, full: list[PolicyClient], others: list[PolicyClient]) -> None:
        """Starts to drop the steps of the policies whose tables are stuck, if another's learner has no data.

        Policies in one env get their steps together, so one whose learner is away would stop them all.
        """
        now = time.monotonic()
        if now < max(self._sent_at + _STUCK_SECONDS, self._status_at + _PULL_SECONDS):
            return
        self._status_at = now
        status = self._reporter.status()
        if status and (starved := [policy.name for policy in others if explain.is_starved(status, policy.name)]):
            for policy in full:
                if not policy.is_dropping:
                    log.warning(
                        f"dropping the steps of {policy.name} until {policy.writer.table} has room, so that "
                        f"{starved[0]} can train; {explain.about_learner(status, policy.name)}."
                    )
                policy.is_dropping = True


def _with_goals(run_spec: RunSpec, envs: Envs) -> tuple[Envs, Goals]:
    """Returns the envs, which now take notes for hindsight, and what judges goals by those notes."""
    if hasattr(envs, "take_notes"):
        envs.take_notes()
        spare = make_plain(run_spec.experiment, 1)  # Those in workers are out of reach. This one is never stepped.
        return envs, Goals(spare.gym_envs())
    goals = Goals(envs.gym_envs())
    return NotedEnvs(envs) if isinstance(envs, SyncEnvs) else envs, goals
