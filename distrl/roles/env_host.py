"""The role of `distrl-env`: it steps envs, and asks a collector for their actions. It never has weights."""

import logging
import secrets
from typing import Any

import numpy as np

from distrl.clients.client import Session
from distrl.clients.protocol import Request
from distrl.config.env_description import EnvDescription
from distrl.core import nests
from distrl.core.errors import ConfigError, RunError
from distrl.core.types import LAST
from distrl.envs.batch import AGENT, Envs, Tick
from distrl.envs.overrides import OVERRIDE
from distrl.system.stop import Stop

log = logging.getLogger(__name__)


def host(envs: Envs, description: EnvDescription, address: str, greedy: bool, timeout: float, stop: Stop) -> None:
    """Steps the envs for the collector at `address`, until training ends or `stop` has a reason."""
    if description.is_external:
        raise ConfigError("The env is a distrl.External, which has nothing to step. Pass the simulator with --env.")
    if list(envs.spaces) != [AGENT]:
        raise ConfigError("The env has several agents, and distrl-env takes only one. Set Runtime.env_hosts = 0.")
    hello = {"num_envs": envs.size, "greedy": greedy, "description": description.encode()}
    session = Session(address, hello, timeout, keeps_to_run=True)
    try:
        while True:
            session.begin_waiting()
            session.connect()
            log.info(f"stepping {envs.size} env{'s' * (envs.size > 1)} for the collector at {address}.")
            # Nothing here knows how often it has started before, so seeds from the config would repeat.
            envs.start([secrets.randbits(31) for _ in range(envs.size)])
            _step_until_disconnected(envs, session, stop)
    except TimeoutError as error:
        raise RunError(str(error)) from None
    finally:
        session.close()


def _step_until_disconnected(envs: Envs, session: Session, stop: Stop) -> None:
    while True:
        stop.check()
        # A lost episode need not be reported: the collector ends it when that env starts another.
        result = envs.receive()
        if result.tick:
            session.begin_waiting()
            actions = session.ask(_request(session, result.envs, result.tick))
            if actions is None:
                return
            envs.send({AGENT: actions})


def _request(session: Session, envs: np.ndarray, tick: Tick) -> Any:
    """Returns the message that asks for the actions of `envs`, whose rows `tick` has."""
    step = tick.agents[AGENT]
    is_truncated = (step.step_type == LAST) & (step.discount > 0)
    executed = {int(envs[row]): action for (_, row), action in tick.executed.items()}
    return Request(
        **session.overrides(executed, f"info[{OVERRIDE!r}]") if executed else {},
        envs=envs.tolist(),
        # A kind has the number of its step type, but for a truncation, which has the next.
        kinds=(step.step_type + is_truncated).tolist(),
        rewards=step.reward.tolist(),
        observation=session.observation.encode(nests.leaves(step.observation)),
        info=[{"name": name, "data": values.tobytes()} for name, values in tick.info.items()],
        own_rewards=tick.own_rewards[AGENT].tolist() if tick.own_rewards else (),
    )
