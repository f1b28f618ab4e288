"""Keeps roles running, for `distrl run` and inside a container: restarts one that crashes, and stops them in order."""

import signal
import time
from collections.abc import Callable, Sequence

from distrl.core.errors import ConfigError, Diverged, NotSaved, RunError
from distrl.launch.children import Child
from distrl.system.notices import Notice, Topic
from distrl.system.stop import Stop
from distrl.system.waits import STEADY_SECONDS

TICK_SECONDS = 0.1
_SAVING_SECONDS = 600.0
# The exit codes that a restart would not cure.
_FINAL_ERRORS: dict[int, type[RunError]] = {
    ConfigError.exit_code: ConfigError,
    Diverged.exit_code: Diverged,
    NotSaved.supervised_exit_code: NotSaved,
}

Say = Callable[[str], None]  # Shows a line to the user.


def _has_lasted(child: Child) -> bool:
    return time.monotonic() > child.started_at + STEADY_SECONDS


class Supervisor(Stop):
    """Restarts its `children` when they fail, and passes on their warnings. It stops when `outer` does, too.

    `is_forgiven` says whether a child that has just failed had made progress since its earlier failures.
    """

    def __init__(
        self,
        say: Say,
        max_restarts: int | None = None,
        is_forgiven: Callable[[Child], bool] = _has_lasted,
        outer: Stop | None = None,
    ) -> None:
        super().__init__()
        self.say = say
        self.children: list[Child] = []
        # While roles are starting, it is no news that one waits for the server or for another.
        self.server_is_starting = False
        self.roles_are_starting = False
        self.saving_roles = {"train", "replay"}  # Those that are given time to save at the end.
        self.why_no_restart = ""  # If it is set, a child that fails ends the run.
        self._max_restarts = max_restarts
        self._is_forgiven = is_forgiven
        self._outer = outer or Stop()
        self._said_of_env: set[str] = set()
        self._cut_off: set[Child] = set()  # Those that the user has seen waiting for the server.

    def watch(
        self,
        until: Callable[[], object],
        *monitors: Callable[[], None],
        on_failure: Callable[[Child], None] | None = None,
        period: float = TICK_SECONDS,
    ) -> None:
        """Calls each of `monitors` and then `check_children`, again and again, until `until()` is true."""
        while not until():
            time.sleep(period)
            for monitor in monitors:
                monitor()
            self.check_children(on_failure)

    def check_children(self, on_failure: Callable[[Child], None] | None = None) -> None:
        """Looks at every child once, and restarts those that are due. Raises if the run must end.

        `on_failure` gets a child that has just failed, and may raise in place of its restart.
        """
        self._outer.check()
        self.check()
        for child in self.children:
            code = child.exit_code
            self._pass_on_warnings(child)
            if code and child.restart_at is None:
                if on_failure:
                    on_failure(child)
                self._schedule_restart(child, code)
            elif child.restart_at is not None and time.monotonic() >= child.restart_at:
                self._restart(child)

    def exit_now(self, signal_number: int) -> None:
        """Kills the children at a second Ctrl-C. This process stays, to clean up."""
        for child in self.children:
            child.send(signal.SIGKILL)

    def wait_for_exits(self, children: Sequence[Child], seconds: float) -> list[Child]:
        """Waits up to `seconds`, passes on the children's last warnings, and returns those that still run."""
        running = still_running(children, seconds)
        for child in children:
            self._pass_on_warnings(child)
        return running

    def shut_down(self) -> None:
        """Ends every child. The server goes last, so that its snapshot has the collectors' last steps."""
        for child in self.children:
            child.send(signal.SIGCONT)
        clients = [child for child in self.children if child.role != "replay"]
        for group, seconds in ((clients, 3.0), (self.children, 5.0)):
            for child in group:
                child.send(signal.SIGTERM)
            running = self.wait_for_exits(group, seconds)
        saving = [child for child in running if child.role in self.saving_roles]
        if saving:
            self.say(f"Waiting for {' and '.join(child.name for child in saving)} to save. Ctrl-C again skips that.")
            self.wait_for_exits(saving, _SAVING_SECONDS)
        for child in self.children:
            child.close()

    def _schedule_restart(self, child: Child, code: int) -> None:
        if code in _FINAL_ERRORS:
            raise failure(child, _FINAL_ERRORS[code])
        delay = child.backoff.fail(self._is_forgiven(child))
        what = f"{child.name} {_how_it_ended(code)}"
        if child.error:
            what += f" ({child.error.text.rstrip('.')})"
        if self.why_no_restart:
            raise RunError(child.explain(f"{what}. {self.why_no_restart}"))
        limit = self._max_restarts
        if limit is not None and child.backoff.failures > limit:
            raise RunError(child.explain(f"{what}, after {limit} restarts (Runtime.max_restarts)."))
        child.restart_at = time.monotonic() + delay
        of_limit = f" of {limit}" if limit else ""
        self.say(f"{what}; restart {child.backoff.failures}{of_limit} in {delay:g} s.")

    def _restart(self, child: Child) -> None:
        child.start()
        # A run that was ending must end again, and for that it needs the roles that had already left.
        if child.role in ("replay", "train"):
            for other in self.children:
                if other.role != "collect" and other.exit_code == 0:
                    other.start()

    def _pass_on_warnings(self, child: Child) -> None:
        for notice in child.warnings():
            if self._is_news(child, notice):
                self.say(f"{child.name}: {notice.text}")

    def _is_news(self, child: Child, notice: Notice) -> bool:
        """Returns whether the user should see a warning, and remembers what has been shown."""
        if notice.topic == Topic.ABOUT_ENV:
            is_new = notice.text not in self._said_of_env
            self._said_of_env.add(notice.text)
            return is_new
        if notice.topic == Topic.SERVER_LOST:
            # A role that starts faster than the server would advise checking flags that the user never gave.
            if not self.server_is_starting:
                self._cut_off.add(child)
            return not self.server_is_starting
        if notice.topic == Topic.SERVER_FOUND:
            was_cut_off = child in self._cut_off
            self._cut_off.discard(child)
            return was_cut_off
        return not (notice.topic == Topic.WAIT and self.roles_are_starting)


def have_finished(children: Sequence[Child]) -> bool:
    return all(child.exit_code == 0 for child in children)


def still_running(children: Sequence[Child], seconds: float) -> list[Child]:
    """Waits up to `seconds` for the children to exit, and returns those that have not."""
    deadline = time.monotonic() + seconds
    while (running := [child for child in children if child.exit_code is None]) and time.monotonic() < deadline:
        time.sleep(TICK_SECONDS / 4)
    return running


def failure(child: Child, kind: type[RunError]) -> RunError:
    """Returns the error for a child that a restart would not cure."""
    if child.error:
        return kind(f"{child.name}: {child.error.text}\n{child.error.traceback}".rstrip())
    if kind is NotSaved:  # On a full disk, its own message may not have got through.
        return kind(f"{child.name} could not write its last checkpoint. The earlier ones are intact. Free some space.")
    return kind(child.explain(f"{child.name} {_how_it_ended(child.exit_code or 0)}, which a restart would not cure."))


def _how_it_ended(code: int) -> str:
    if code - 128 in set(signal.Signals):
        return f"was ended by {signal.Signals(code - 128).name}"
    return f"exited with {code}"
