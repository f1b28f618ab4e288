"""What a collector needs when its envs are elsewhere: in outside simulators, or in the run's own `distrl-env`."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from distrl.acting.driver import Driver, Seat
from distrl.clients.port import Port, takes_other_hosts
from distrl.config.build import RunSettings
from distrl.config.env_description import EnvDescription, env_settings
from distrl.config.run_spec import RunSpec
from distrl.core.errors import RunError
from distrl.envs.batch import AGENT
from distrl.envs.external import ClientEnvs
from distrl.gateway import ports
from distrl.monitoring.reporter import Reporter
from distrl.networks.actor import Actor
from distrl.replay.messages import Publication
from distrl.replay.reverb.client import name_of_run
from distrl.roles.collect.policy_client import PolicyClient
from distrl.roles.collect.realtime import timed
from distrl.system.notices import Topic
from distrl.system.stop import Ended, Stop, start_thread
from distrl.system.waits import WaitTimer

_POLL_SECONDS = 0.02

log = logging.getLogger(__name__)


@contextlib.contextmanager
def listening(setup: RunSettings, number: int, root: Path, stop: Stop) -> Iterator[Port]:
    """Yields the collector's port. If training has ended by the end of the block, the clients are told so."""
    runtime = setup.runtime
    most_envs = max(runtime.max_clients, 2 * runtime.env_hosts * setup.experiment.num_envs)
    settings = env_settings(setup.config) if runtime.env_hosts else None
    listeners = ports.take(number, takes_other_hosts(runtime), "Runtime.client_port")
    port = Port(listeners, name_of_run(root), most_envs, settings)
    log.info(f"taking clients at {port.address}.")
    try:
        yield port
    finally:
        port.close(str(stop.reason).capitalize() if isinstance(stop.reason, Ended) else None)


def await_description(port: Port, timeout: float, stop: Stop) -> EnvDescription:
    """Waits for the first `distrl-env`, and returns its description of the env."""
    port.explain = lambda: "waiting for the first distrl-env, which knows the env's spaces"
    timer = WaitTimer(first=10.0, every=20.0)
    fix = "Start it with this address as its --collector, and the same gin flags."
    while not port.offered:
        stop.check()
        time.sleep(_POLL_SECONDS)
        if timer.seconds > timeout:
            raise RunError(f"No distrl-env came to {port.address} in {timeout:g} s (Runtime.connect_timeout). {fix}")
        if timer.is_due():
            message = f"waiting for a distrl-env at {port.address}, for {timer.seconds:.0f} s. {fix}"
            log.warning(message, extra={"topic": Topic.WAIT})
    port.explain = lambda: "starting"
    return port.offered


def batch_for(run_spec: RunSpec, port: Port) -> ClientEnvs:
    """Returns an empty batch, with a slot for each env that the port's clients may bring."""
    info_names = list(run_spec.experiment.info_reductions)
    spaces = dataclasses.replace(run_spec.env.spaces[AGENT], costs=tuple(run_spec.experiment.constraints or ()))
    return ClientEnvs(spaces, port.most_envs, info_names, port.address)


def open_port(port: Port, run_spec: RunSpec, training: ClientEnvs, policy: PolicyClient, reporter: Reporter) -> None:
    """Lets clients in. Greedy ones are served by a thread of their own, so they never wait for room in a table."""
    greedy = batch_for(run_spec, port)
    port.explain = lambda: reporter.activity.value
    port.open(training, greedy)
    start_thread("greedy clients", _serve_greedy_clients, run_spec, greedy, policy)


def _serve_greedy_clients(run_spec: RunSpec, envs: ClientEnvs, policy: PolicyClient) -> None:
    """Acts with the weights that `policy` has pulled, and gives it the episodes to report."""
    while not (policy.publication and envs.taken):
        time.sleep(_POLL_SECONDS)
    on_gpu = run_spec.runtime.inference_device == "gpu"
    actor = Actor(policy.spec.policy, greedy=True, any_batch=True, on_backend=on_gpu)
    driver = Driver(
        timed(envs, policy.latencies) if run_spec.runtime.realtime else envs,
        [Seat(actor)],
        (),
        run_spec.experiment.info_reductions,
    )
    loaded: Publication | None = None
    while True:
        publication = policy.publication
        if publication is not loaded:
            actor.load(publication.weights)
        loaded = publication
        policy.greedy_episodes.extend(episode for _, episode in driver.step())
