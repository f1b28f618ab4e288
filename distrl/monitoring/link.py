"""A role's side of its link to a replay server.

It registers the run with a server that has no tables yet, checks that the server runs the same config, watches
whether it answers, and carries the role's heartbeats.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distrl.backends import current_backend
from distrl.config import limits
from distrl.config.build import RunSettings
from distrl.config.env_description import EnvDescription, env_settings
from distrl.config.history import (
    bearing_on_training,
    changed_since,
    defaults_of,
    flat_settings,
    setting_differences,
    stored_bindings,
)
from distrl.config.run_spec import ENV_SOURCE_KEYS, RunSpec
from distrl.core.compare import Difference, differences, in_words
from distrl.core.errors import ConfigError, RunError
from distrl.core.settings import name_of
from distrl.monitoring.status import read_document
from distrl.replay import tables
from distrl.replay.items import describe_arrays
from distrl.replay.registration import PROTOCOL, ExperienceSource, Flags, PolicyTables, Registration
from distrl.replay.tables import NoSuchTable, NotStarted, Tables, Unreachable, Writer
from distrl.system.notices import Topic
from distrl.system.stop import Stop
from distrl.system.waits import AwakeClock, WaitTimer

if TYPE_CHECKING:
    from distrl.replay.reverb.client import Connection

_REDIAL_SECONDS = 10.0
_CONFIRM_SECONDS = 0.25
_POLL_SECONDS = 0.05
_SAME_FLAGS = "Give every role the same gin flags."
_FIRST_ROLE = "The server has the config of the first role that registered: restart it if that was the mistaken one."
_SAME_ENV = (
    "Give every role the same gin flags and the same env. If the env has changed since the run in the learner's "
    "folder, choose another --root_dir."
)
_CHECK_SERVER = "Check --server, that distrl-replay is running, and that it has --listen=all if it is on another host."

log = logging.getLogger(__name__)


def register(shards: Sequence["Connection"], run_spec: RunSpec, root: Path, flags: Flags) -> None:
    """Has each connection register the run, whenever it finds a server without tables.

    An eval with an env of its own registers nothing, since the tables are made for the collectors' env.
    """
    if run_spec.has_eval_env and not run_spec.experiment.is_offline:
        return
    registration = registration_of(run_spec, root, flags)
    data = registration.encode()

    def check_server(address: str, theirs: dict[str, Any]) -> None:
        other_protocol = differences({"protocol": PROTOCOL}, theirs, defaults={})
        _refuse_differences(address, other_protocol or registration.conflicts(theirs), _SAME_FLAGS)

    for shard in shards:
        shard.register(data, functools.partial(check_server, shard.address))


def registration_of(run_spec: RunSpec, root: Path, flags: Flags) -> Registration:
    """Returns all that a server needs to know of a run. `root` and `flags` are the role's own."""
    experiment = run_spec.experiment
    memory_needs = tuple(limits.server_needs(run_spec))  # First, since it refuses items too large to lay out.
    trained = {
        name: PolicyTables(
            replay=spec.replay.holding_out(experiment.held_out_steps),
            layout=spec.layout,
            base=spec.entry.base,
            algorithm=type(spec.algorithm).__name__,
            most_items=limits.most_items(run_spec, spec),
            capacity_setting=_setting_in_words(spec.algorithm, "capacity"),
            warmup_setting=_setting_in_words(spec.algorithm, "warmup_steps"),
        )
        for name, spec in run_spec.trained.items()
    }
    by_field = {name: spec for name, spec in run_spec.policies.items() if spec.by_field}
    return Registration(
        flags=flags,
        settings=run_spec.fingerprint(),
        arguments=run_spec.arguments(),
        env=run_spec.env.encode().decode(),
        spaces={spec.entry.base: spec.policy.spaces for spec in run_spec.trained.values()},
        trained=trained,
        frozen=tuple(run_spec.frozen),
        members=tuple(run_spec.members),
        weight_shapes={name: describe_arrays(spec.blank_acting_weights) for name, spec in by_field.items()},
        memory_needs=memory_needs,
        runtime=run_spec.runtime,
        max_env_steps=experiment.max_env_steps,
        save_period=experiment.save_period,
        prefill=experiment.prefill,
        dataset_options=experiment.dataset_options,
        starts=run_spec.env.starts,
        source=_experience_source(run_spec, root),
    )


def _experience_source(run_spec: RunSpec, root: Path) -> ExperienceSource:
    settings = run_spec.experience_source()
    earlier = flat_settings(stored_bindings(root), ENV_SOURCE_KEYS, with_helpers=True)
    env_defaults = {f"{owner.rpartition('.')[2]}.{name}": text for _, owner, name, text in run_spec.env.defaults}
    defaults = defaults_of(settings, earlier) | env_defaults
    changes = in_words(bearing_on_training(changed_since(root, run_spec.config)), "before")
    return ExperienceSource(run_spec.env.name, settings, defaults, earlier, changes)


def _setting_in_words(algorithm: object, field: str) -> str:
    value = getattr(algorithm, field, None)
    return f"{name_of(algorithm)}.{field} of {value:,}" if isinstance(value, int) else field


def await_description(setup: RunSettings, server: Tables, root: Path, stop: Stop) -> EnvDescription:
    """Returns the env's description for a learner, once the server answers.

    The server's comes first, so that if the env has changed, the learner refuses its checkpoints and changes nothing.
    If the server has no tables yet, the learner uses that in its folder or its dataset, and then registers the run.
    """
    current_backend().ops  # noqa: B018 - the import takes seconds, in which the server can start.
    if setup.experiment.has_envs:
        own = EnvDescription.load(root, setup.config)
    else:
        own = EnvDescription.of_dataset(setup.experiment, setup.config)
    limit = setup.runtime.connect_timeout
    absence = WaitTimer(clock=AwakeClock())
    warnings = WaitTimer()
    while True:
        stop.check()
        try:
            description = EnvDescription.decode(server.newest(tables.SPACES))
            if description:
                found = differences(env_settings(setup.config), description.settings)
                _refuse_differences(server.address, found, f"{_SAME_FLAGS} {_FIRST_ROLE}")
                return description
            reason = Unreachable("it has not published the env's spaces")
        except NotStarted as error:
            if own:
                return own
            reason = error
            absence.restart()  # A server that waits for other roles may take as long as they do.
        except Unreachable as error:
            reason = error
        if absence.seconds > limit:
            raise giving_up(server.address, reason, limit)
        if warnings.is_due():
            log.warning(waiting(server.address, reason, limit - absence.seconds), extra={"topic": Topic.SERVER_LOST})
        time.sleep(_POLL_SECONDS)


class Link:
    """Watches one server for a role, and writes the role's heartbeats to it.

    Attributes:
        connection: The server's tables. `watch` keeps their `answers` up to date.
        server_id: That of the server that was last found to run the same config.
        unreachable: Seconds since the server last answered.
        absent: Seconds since it or its gateway did.
        period: Seconds between heartbeats, as the last one gave them. The server expects the next by then.
    """

    def __init__(self, connection: Tables, run_spec: RunSpec) -> None:
        self.connection = connection
        self.server_id: int | None = None
        self.unreachable = 0.0
        self.absent = 0.0
        self.period = 0.0
        self._run_spec = run_spec
        # Now, since a layout runs the policy, which the heartbeat's thread must not do.
        policies = {} if run_spec.has_eval_env else run_spec.trained
        self._layouts = {name: spec.layout.digest for name, spec in policies.items()}
        self._heartbeats: Writer | None = None
        self._redialled_at = 0.0  # In seconds of `unreachable`.
        self._sent_at = 0.0
        self._checked_stream = 0

    @property
    def is_sound(self) -> bool:
        """Whether heartbeats are confirmed on a stream that has not broken, which shows the same live server."""
        writer = self._heartbeats
        if not writer or self.unreachable or writer.streams != self._checked_stream:
            return False
        return not writer.pending or time.monotonic() < self._sent_at + _CONFIRM_SECONDS

    def watch(self, elapsed: float) -> None:
        """Checks on the server, `elapsed` seconds after the last call.

        Raises `Unreachable` if it does not answer, and `ConfigError` if it runs another config.
        """
        if self.is_sound:
            return
        self._checked_stream = self._heartbeats.streams if self._heartbeats else 0
        try:
            info = self.connection.info()
            if info.id != self.server_id:
                self._check_config()
                self.server_id = info.id
                self._sent_at = 0.0
                self._heartbeats = self._heartbeats or self.connection.writer(tables.HEARTBEATS)
        except Unreachable as error:
            self.connection.answers = False
            self.unreachable += elapsed
            self.absent = 0.0 if isinstance(error, NotStarted) else self.absent + elapsed
            if self.unreachable > self._redialled_at + _REDIAL_SECONDS:  # On a cut network, nothing else ends a call.
                self._redialled_at = self.unreachable
                self.connection.reconnect()
            raise
        self.connection.answers = True
        self.unreachable = self.absent = self._redialled_at = 0.0

    def beat(self, heartbeat: Callable[[], bytes], period: float) -> None:
        """Sends `heartbeat()` if one is due, and the server has confirmed the one before."""
        is_due = time.monotonic() >= self._sent_at + min(period, self.period)
        if self._heartbeats and not self._heartbeats.pending and is_due:
            self._sent_at = time.monotonic()
            self.period = period
            self._heartbeats.write_bytes(heartbeat())

    def part(self, heartbeat: bytes) -> None:
        """Sends the role's last heartbeat, and waits a moment for it to arrive."""
        if self._heartbeats:
            self._heartbeats.write_bytes(heartbeat)
            with contextlib.suppress(NoSuchTable):
                self._heartbeats.flush(1.0 if self.connection.answers else 0.1)
            self._heartbeats.close()

    def _check_config(self) -> None:
        """Raises `ConfigError` if the server's config differs. It names settings first, since they explain the rest."""
        address = self.connection.address
        theirs = read_document(self.connection, tables.CONFIG, lambda config: "protocol" in config)
        if theirs is None:
            raise Unreachable("it has not published its config")
        arguments = theirs.pop("arguments", {})
        layouts = theirs.pop("layouts", {})
        ours = self._run_spec.fingerprint()
        spaces = self._run_spec.flat_spaces()
        settings = {key: value for key, value in ours.items() if key not in spaces}
        found = differences(settings, theirs, defaults={}) or setting_differences(self._run_spec.arguments(), arguments)
        _refuse_differences(address, found, f"{_SAME_FLAGS} {_FIRST_ROLE}")
        found = differences(ours, theirs)
        if self._run_spec.has_eval_env:
            refuse_other_eval_spaces(found)
        _refuse_differences(address, found, _SAME_ENV)
        found = differences(self._layouts, layouts, defaults={})
        found = [one._replace(key=f"the item layout of {one.key}") for one in found]
        _refuse_differences(address, found, f"Give every role the same network code. {_FIRST_ROLE}")


def refuse_other_eval_spaces(found: list[Difference]) -> None:
    """Raises `ConfigError` if any differences were `found` between eval's spaces and the collectors'."""
    if found:
        words = in_words(found, "in the collectors' env")
        raise ConfigError(f"Experiment.eval_env has other spaces: {words}. Give both the same.")


def _refuse_differences(address: str, found: list[Difference], way_out: str) -> None:
    if found:
        raise ConfigError(f"The server at {address} runs another config: {in_words(found, 'there')}. {way_out}")


def waiting(address: str, reason: Unreachable, left: float) -> str:
    """Returns the warning of a role that waits for its server, and gives up in `left` seconds."""
    if isinstance(reason, NotStarted):
        return f"waiting for the replay server at {address}: {reason}."
    deadline = f"giving up in {left:.0f} s (Runtime.connect_timeout)"
    return f"waiting for the replay server at {address}: {reason}; {deadline}. {_CHECK_SERVER}"


def giving_up(address: str, reason: Unreachable, limit: float) -> RunError:
    """Returns the error of a role that has waited `limit` seconds for its server."""
    return RunError(f"Gave up on the replay server at {address} after {limit:g} s ({reason}). {_CHECK_SERVER}")
