"""A collector whose envs are elsewhere: outside simulators, or the run's own in `distrl-env`."""

import contextlib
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
from distrl.networks.actor import Actor
from distrl.replay.messages import Publication
from distrl.replay.reverb.client import name_of_run
from distrl.roles.collect.policy_client import PolicyClient
from distrl.system.notices import Topic
from distrl.system.stop import Ended, Stop, start_thread

_POLL_SECONDS, _FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS = 0.02, 10.0, 20.0

log = logging.getLogger(__name__)


@contextlib.contextmanager
def listening(setup: RunSettings, number: int, root: Path, stop: Stop) -> Iterator[Port]:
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
    port.explain = lambda: "waiting for the first distrl-env, which knows the env's spaces"
    started, word_due = time.monotonic(), _FIRST_WORD_SECONDS
    while not port.offered:
        stop.check()
        time.sleep(_POLL_SECONDS)
        waited = time.monotonic() - started
        fix = "Start it with this address as its --collector, and the same gin flags."
        if waited > timeout:
            raise RunError(f"No distrl-env came to {port.address} in {timeout:g} s (Runtime.connect_timeout). {fix}")
        if waited > word_due:
            word_due += _NEXT_WORD_SECONDS
            words = f"waiting for a distrl-env at {port.address}, for {waited:.0f} s. {fix}"
            log.warning(words, extra={"topic": Topic.WAIT})
    port.explain = lambda: "starting"
    return port.offered


def batch_for(run_spec: RunSpec, port: Port) -> ClientEnvs:
    return ClientEnvs(run_spec.env.spaces[AGENT], port.most_envs, list(run_spec.experiment.info_reductions))


def serve_greedily(run_spec: RunSpec, envs: ClientEnvs, client: PolicyClient) -> None:
    """In a thread of its own, so that these clients never wait for room in a table. It follows `client`'s weights."""
    start_thread("greedy clients", _play, run_spec, envs, client)


def _play(run_spec: RunSpec, envs: ClientEnvs, client: PolicyClient) -> None:
    while not (client.publication and envs.taken):
        time.sleep(_POLL_SECONDS)
    on_gpu = run_spec.runtime.inference_device == "gpu"
    actor = Actor(client.spec.policy, greedy=True, any_batch=True, in_tensorflow=on_gpu)
    driver = Driver(envs, [Seat(actor)], ())
    loaded: Publication | None = None
    while True:
        publication = client.publication
        if publication is not loaded:
            actor.load(publication.weights)
        loaded = publication
        client.greedy_returns.extend(episode.returns[AGENT] for _, episode in driver.step())
