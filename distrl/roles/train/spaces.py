"""How the learner learns the env's spaces: from the server, which may need them from the learner's folder first."""

import logging
import time
from pathlib import Path

from distrl.config.env_description import EnvDescription, env_settings
from distrl.config.setup import Setup
from distrl.core.lazy import tf
from distrl.core.notices import Topic
from distrl.core.stop import Stop
from distrl.monitoring.link import check_if_starting, check_same, giving_up, waiting
from distrl.replay import tables
from distrl.replay.client.connection import Connection, Unreachable

_POLL_SECONDS, _FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS, _LONGEST_TICK = 0.05, 5.0, 10.0, 5.0

log = logging.getLogger(__name__)


def await_description(setup: Setup, connection: Connection, root: Path, stop: Stop) -> EnvDescription:
    """The server's comes first: if the env has changed, the learner refuses its checkpoints and changes nothing."""
    tf.nest  # noqa: B018 - the import takes seconds, in which the server can start.
    settings, stored = env_settings(setup.config), EnvDescription.load(root, setup.config)
    if not setup.experiment.has_envs:
        stored = EnvDescription.of_dataset(setup.experiment, setup.config)
    connection.dialer.registration = stored.encode() if stored else b""
    address, limit = connection.address, setup.runtime.connect_timeout
    absent, before = 0.0, time.monotonic()
    word_due = before + _FIRST_WORD_SECONDS
    while True:
        stop.check()
        try:
            return _fetch(connection, settings)
        except Unreachable as error:
            reason = error
        elapsed, before = min(time.monotonic() - before, _LONGEST_TICK), time.monotonic()
        absent = 0.0 if check_if_starting(address, settings, reason) else absent + elapsed
        if absent > limit:
            raise giving_up(address, reason, limit)
        if before > word_due:
            word_due = before + _NEXT_WORD_SECONDS
            log.warning(waiting(address, reason, limit - absent), extra={"topic": Topic.SERVER_LOST})
        time.sleep(_POLL_SECONDS)


def _fetch(connection: Connection, settings: dict[str, str]) -> EnvDescription:
    description = EnvDescription.decode(connection.newest(tables.SPACES))
    if not description:
        raise Unreachable("it has not published the env's spaces")
    check_same(connection.address, settings, description.settings)
    return description
