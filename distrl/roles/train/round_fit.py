"""Keeps an on-policy learner's lag near one version, however many collectors there are.

Each env fills a window of its own, so the steps in hand are a window for each agent in each env. If those are more
than a batch, they wait for as many updates.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from distrl.config.run_spec import PolicySpec
from distrl.core.settings import name_of
from distrl.monitoring import explain
from distrl.monitoring.status import Status
from distrl.system.machine import memory

_LARGE_LAG = 3.0
_COPIES_OF_A_BATCH = 32  # So much must be free for a batch to double.

log = logging.getLogger(__name__)


class Collector(NamedTuple):
    envs: int
    agents: int  # That the policy plays in each.
    can_idle: bool  # Whether it steps its envs in turn, so that fewer make as many steps.

    def windows(self, most_envs: int = 0) -> int:
        return self.agents * (min(self.envs, most_envs) if most_envs and self.can_idle else self.envs)


class Fit(NamedTuple):
    most_envs: int  # In each collector. 0 is all.
    batch: int  # Items.


def fit(collectors: Sequence[Collector], batch: int, largest_batch: int) -> Fit:
    """Smaller rounds come first, since a larger batch makes fewer updates of the same steps."""
    most_envs = 0
    if sum(one.windows() for one in collectors) > batch and any(one.can_idle for one in collectors):
        # Half a batch, since a learner that is behind also has most of one in its queue.
        most_envs = max(1, round(batch / 2 / sum(one.agents for one in collectors)))
    while sum(one.windows(most_envs) for one in collectors) > batch and 2 * batch <= largest_batch:
        batch *= 2
    return Fit(most_envs, batch)


class RoundFit:
    def __init__(self, spec: PolicySpec) -> None:
        self.fit = Fit(0, spec.replay.batch)
        self._spec, self._warned_of = spec, _LARGE_LAG / 2
        self._largest = (
            memory().free // (_COPIES_OF_A_BATCH * spec.layout.item_bytes) if spec.replay.limiter.is_elastic else 0
        )

    def follow(self, status: Status) -> bool:
        """Returns whether `fit` has changed."""
        spec, before = self._spec, self.fit
        told = [role["policies"].get(spec.name, {}) for role in explain.alive(status, "collect")]
        collectors = [Collector(int(x["envs"]), int(x["agents"]), bool(x["can_idle"])) for x in told if "envs" in x]
        if not collectors:
            return False
        if spec.replay.limiter.is_elastic:
            self.fit = fit(collectors, spec.replay.batch, self._largest)
        who = f"{len(collectors):,} collector{'s' * (len(collectors) > 1)}"
        steps = f"batches of {self.fit.batch * spec.replay.length:,} steps"
        if self.fit != before:
            envs = f"{self.fit.most_envs or 'all'} of each one's envs"
            log.warning(f"with {who}, {spec.name} uses {envs} and {steps}, to keep its lag near one version.")
        lag = sum(one.windows(self.fit.most_envs) for one in collectors) / self.fit.batch
        if lag >= 2 * self._warned_of:
            self._warned_of, name = lag, name_of(spec.algorithm)
            fix = f"Raise {name}.batch_size{', or set it to None' * (name == 'PPO')}, or use fewer envs or collectors."
            log.warning(
                f"with {who} and {steps}, {spec.name} will train on steps that are about {lag:.0f} versions old. {fix}"
            )
        return self.fit != before
