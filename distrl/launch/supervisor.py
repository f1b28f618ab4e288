"""Keeps roles running, for `distrl run` and inside a container: restarts one that crashes, and stops them in order."""

import signal
import time
from collections.abc import Callable, Sequence

from distrl.core.errors import ConfigError, Diverged, NotSaved, RunError
from distrl.launch.children import Child
from distrl.system.notices import Topic
from distrl.system.stop import Stop

TICK_SECONDS = 0.1
STEADY_SECONDS = 60.0  # A role that has worked this long has its earlier failures forgiven.
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.25, 30.0
_SAVING_SECONDS = 600.0
_FINAL_ERRORS: dict[int, type[RunError]] = {error.exit_code: error for error in (ConfigError, Diverged)} | {
    NotSaved.supervised_exit_code: NotSaved
}
_SIGNALS = set(signal.Signals)


def _has_lasted(child: Child) -> bool:
    return time.monotonic() > child.started_at + STEADY_SECONDS


class Supervisor(Stop):
    """`is_forgiven` says of a child that has just failed whether it had got somewhere since its earlier failures.

    It also stops when `outer` does.
    """

    def __init__(
        self,
        say: Callable[[str], None],
        max_restarts: int | None = None,
        is_forgiven: Callable[[Child], bool] = _has_lasted,
        outer: Stop | None = None,
    ) -> None:
        super().__init__()
        self.children: list[Child] = []
        self.server_is_starting = False
        self.roles_are_starting = False  # While they are, and all is well, it is no news that one waits for another.
        self.saving_roles = {"train", "replay"}  # Those that are given time to save at the end.
        self._say, self._max_restarts, self._is_forgiven = say, max_restarts, is_forgiven
        self._outer = outer or Stop()
        self._said: set[str] = set()
        self._cut_off: set[Child] = set()  # Those that the user has seen waiting for the server.

    def tend(self, on_failure: Callable[[Child], None] = lambda child: None) -> None:
        """One look at every child. Raises if the run cannot go on, or was told to stop."""
        self._outer.check()
        self.check()
        for child in self.children:
            code = child.exit_code
            self._pass_on_warnings(child)
            if code and child.restart_at is None:
                on_failure(child)
                self._plan_restart(child, code)
            elif child.restart_at is not None and time.monotonic() >= child.restart_at:
                self._restart(child)

    def exit_now(self, signal_number: int) -> None:
        for child in self.children:
            child.send(signal.SIGKILL)

    def wait_for_exits(self, children: Sequence[Child], seconds: float) -> list[Child]:
        """Returns the ones that still run."""
        deadline = time.monotonic() + seconds
        while any(child.exit_code is None for child in children) and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS / 4)
        running = [child for child in children if child.exit_code is None]
        for child in children:
            self._pass_on_warnings(child)
        return running

    def shut_down(self) -> None:
        """The server goes last, so that its snapshot has the collectors' last steps."""
        for child in self.children:
            child.send(signal.SIGCONT)
        clients = [child for child in self.children if child.role != "replay"]
        for group, seconds in ((clients, 3.0), (self.children, 5.0)):
            for child in group:
                child.send(signal.SIGTERM)
            running = self.wait_for_exits(group, seconds)
        saving = [child for child in running if child.role in self.saving_roles]
        if saving:
            self._say(f"Waiting for {' and '.join(child.name for child in saving)} to save. Ctrl-C again skips that.")
            self.wait_for_exits(saving, _SAVING_SECONDS)
        for child in self.children:
            child.close()

    def _plan_restart(self, child: Child, code: int) -> None:
        if code in _FINAL_ERRORS:
            raise failure(child, _FINAL_ERRORS[code])
        child.failures = 1 if self._is_forgiven(child) else child.failures + 1
        cause = _ending(code)
        cause += f" ({child.error.text.rstrip('.')})" if child.error else ""
        limit = self._max_restarts
        if limit is not None and child.failures > limit:
            raise RunError(child.explain(f"{child.name} {cause}, after {limit} restarts (Runtime.max_restarts)."))
        delay = min(_FIRST_BACKOFF_SECONDS * 2 ** min(child.failures - 1, 10), _LONGEST_BACKOFF_SECONDS)
        child.restart_at = time.monotonic() + delay
        self._say(f"{child.name} {cause}; restart {child.failures}{f' of {limit}' if limit else ''} in {delay:g} s.")

    def _restart(self, child: Child) -> None:
        child.start()
        # A run that was ending must end again, and needs back the roles that had already left.
        if child.role in ("replay", "train"):
            for other in self.children:
                if other.role != "collect" and other.exit_code == 0:
                    other.start()

    def _pass_on_warnings(self, child: Child) -> None:
        for notice in child.warnings():
            if notice.topic == Topic.ABOUT_ENV:
                if notice.text in self._said:
                    continue
                self._said.add(notice.text)
            elif notice.topic == Topic.WAIT:
                if self.roles_are_starting:
                    continue
            elif notice.topic == Topic.SERVER_LOST:
                # A role that starts faster than the server advises checking flags that the user never gave.
                if self.server_is_starting:
                    continue
                self._cut_off.add(child)
            elif notice.topic == Topic.SERVER_FOUND:
                if child not in self._cut_off:
                    continue
                self._cut_off.remove(child)
            self._say(f"{child.name}: {notice.text}")


def failure(child: Child, kind: type[RunError]) -> RunError:
    """For a child that a restart would not cure."""
    if child.error:
        return kind(f"{child.name}: {child.error.text}\n{child.error.traceback}".rstrip())
    if kind is NotSaved:  # On a full disk, its own words may not have got through.
        return kind(f"{child.name} could not write its last checkpoint. The earlier ones are intact. Free some space.")
    return kind(child.explain(f"{child.name} {_ending(child.exit_code or 0)}, which a restart would not cure."))


def _ending(code: int) -> str:
    return f"was ended by {signal.Signals(code - 128).name}" if code - 128 in _SIGNALS else f"exited with {code}"
