"""`distrl.Callback`, and what calls it with each row of metrics."""

import contextlib
import json
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from distrl.core.curriculum import as_json, encoded, parameters_at
from distrl.core.errors import ConfigError, RunError, did_you_mean
from distrl.core.experiment import Experiment
from distrl.monitoring.metrics import Row, Tail
from distrl.monitoring.sinks import listening
from distrl.replay import messages, tables
from distrl.replay.tables import Tables, Writer
from distrl.roles.repeatable import Orders
from distrl.system.stop import Stop

_HOOKS = ("on_train", "on_eval", "on_end")
_POLL_SECONDS = 0.05
_REPEAT_SECONDS = 1.0
_QUIET_WAIT_SECONDS = 5.0
_UNKNOWN_LAST_STAGE = (
    "Experiment.stop_at_return could be met by an easy stage, since a callback can change Experiment.env_parameters, "
    "and eval follows them. Give eval the real task with eval_env or eval_env_arguments, or remove stop_at_return and "
    "return True from on_eval. If the values never change, pass them as env_arguments."
)


class Callback:
    """Extend it, and pass an instance in `callbacks`. It runs in your process, one call at a time.

    Training goes on meanwhile, except with `Runtime.one_process` or `Runtime.repeatable`.
    """

    _run: "Callbacks | None" = None
    _may_set_parameters = True

    def on_train(self, row: dict[str, Any]) -> None:
        """Gets each row of `train/metrics.jsonl`."""

    def on_eval(self, row: dict[str, Any]) -> bool | None:
        """Gets each row of `eval/metrics.jsonl`. Returning True finishes the run."""

    def on_end(self, summary: dict[str, Any]) -> None:
        """Is called after the last row, however the run has ended."""

    def set_env_parameters(self, **values: Any) -> None:
        """Gives some of `Experiment.env_parameters` new values, for good: a resume keeps them too."""
        if not self._run:
            raise ConfigError("set_env_parameters needs a run. Call it from on_train or on_eval.")
        self._run.set_env_parameters(values)


def _check_hooks(callback: Callback) -> None:
    """Refuses a method that looks like a hook that the callback lacks, since it would never be called."""
    missing = [name for name in _HOOKS if getattr(getattr(callback, name), "__func__", None) is getattr(Callback, name)]
    for name in dir(callback):
        if name in _HOOKS or not name.lstrip("_").startswith("on_") or not callable(getattr(callback, name)):
            continue
        hint = "" if name.startswith("_") else did_you_mean(name, missing)
        if hint or len(missing) == len(_HOOKS):
            raise ConfigError(f"A callback has {name}, but distrl calls only {', '.join(_HOOKS)}.{hint}")


class Callbacks:
    """Calls a run's callbacks, and sends the learners what those ask for.

    Beside a run of several processes, one thread reads rows before a restart can take them away. Another makes the
    calls, however long they take. In a repeatable run that one gets the rows from the learner, which waits for it. In
    one process, the calls come between the roles' turns.
    """

    def __init__(self, callbacks: Sequence[Callback], experiment: Experiment, root: Path) -> None:
        if not isinstance(callbacks, Sequence) or not all(isinstance(one, Callback) for one in callbacks):
            raise ConfigError(
                f"callbacks is {callbacks!r}, but must be a list of instances of a distrl.Callback subclass."
            )
        for callback in callbacks:
            _check_hooks(callback)
        self._callbacks = callbacks
        self._parameters = experiment.env_parameters or {}
        self._root = root
        scored = next(iter(experiment.eval_envs().values()))
        self._would_stop_early = experiment.stop_at_return is not None and bool(scored.env_parameters)
        has_schedule = parameters_at(self._parameters, 0) != parameters_at(self._parameters)
        if any(one._may_set_parameters for one in callbacks) and self._would_stop_early and not has_schedule:
            raise ConfigError(_UNKNOWN_LAST_STAGE)
        self._request = messages.Request(finish=False, env_parameters={})
        self._rows: queue.SimpleQueue[tuple[str, Row] | None] = queue.SimpleQueue()
        self._error: BaseException | None = None
        self._writers: list[Writer] = []
        self._is_connected = False
        self._has_failed = False

    def set_env_parameters(self, values: dict[str, Any]) -> None:
        """Checks a callback's new values, and adds them to the request for the learners."""
        if self._would_stop_early:
            raise ConfigError(_UNKNOWN_LAST_STAGE)
        for name in values.keys() - set(self._parameters):
            hint = did_you_mean(name, self._parameters) or " Give it a first value there."
            raise ConfigError(f"set_env_parameters got {name!r}, which Experiment.env_parameters does not have.{hint}")
        try:
            chosen = self._request.env_parameters | encoded(values)
            as_json(chosen)
        except ValueError as error:
            raise ConfigError(f"set_env_parameters {error}") from None
        self._request = messages.Request(self._request.finish, chosen)

    def connect(self, connection: Tables, policies: Collection[str]) -> None:
        """Opens a writer to each policy's learner."""
        self._writers = [connection.writer(tables.reports(name)) for name in policies if self._callbacks]
        self._is_connected = True

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[Callable[[], None]]:
        """Yields a function that passes the callbacks the rows that this process has written since its last call."""
        rows: list[tuple[str, Row]] = []

        def call() -> None:
            before = self._request
            try:
                while rows:
                    self._call(*rows.pop(0))
            except BaseException:
                self._has_failed = True
                raise
            for writer in self._writers if self._request is not before else ():
                writer.write_bytes(messages.encode(self._request))

        with self._attached():
            try:
                with listening(lambda role, row: rows.append((role, row))):
                    yield call
            finally:
                self._writers = []
                if not self._has_failed:
                    call()

    @contextlib.contextmanager
    def running(self, stop: Stop, say: Callable[[str], None], ordered_by: Tables | None = None) -> Iterator[None]:
        """Calls the callbacks during the block. By its end the roles must have left, and the summary be written.

        In a repeatable run, the rows are `ordered_by` the learner, through that server.
        """
        if not self._callbacks:
            yield
            return
        closing = threading.Event()
        tail = Tail(self._root)
        tail.read()  # Skips the rows of earlier runs.
        if ordered_by:
            entries = self._ordered_rows(ordered_by, tail, closing)
        else:
            entries = iter(self._rows.get, None)
            threading.Thread(target=self._read, args=(tail, closing), name="rows", daemon=True).start()
        caller = threading.Thread(target=self._call_with_each, args=(entries, stop), name="callbacks", daemon=True)
        with self._attached():
            caller.start()
            try:
                yield
            finally:
                closing.set()
                caller.join(_QUIET_WAIT_SECONDS)
                if caller.is_alive():
                    behind = "" if ordered_by else f", which are {self._rows.qsize():,} rows behind"
                    say(f"Waiting for the callbacks{behind}. Ctrl-C skips those.")
                    caller.join()

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        started = time.time()
        for callback in self._callbacks:
            callback._run = self
        try:
            yield
        finally:
            if self._callbacks:
                self._end(started)

    def _read(self, tail: Tail, closing: threading.Event) -> None:
        """Queues new rows and sends requests, until `closing` is set."""
        sent, sent_at = self._request, 0.0
        is_last = False
        with contextlib.closing(tail):
            while not is_last:
                is_last = closing.wait(_POLL_SECONDS)
                for entry in tail.read():
                    self._rows.put(entry)
                request = self._request
                # A request is repeated, since the server or the learner may restart.
                is_due = request is not sent or time.monotonic() > sent_at + _REPEAT_SECONDS
                if is_due and (request.finish or request.env_parameters):
                    sent, sent_at = request, time.monotonic()
                    for writer in (writer for writer in self._writers if not writer.pending):
                        writer.write_bytes(messages.encode(request))
        self._rows.put(None)
        for writer in self._writers:
            writer.close()

    def _ordered_rows(self, server: Tables, tail: Tail, closing: threading.Event) -> Iterator[tuple[str, Row]]:
        """Yields the rows of each order, and then answers it. Last come the rows that were in no order."""
        orders = Orders(server, "callbacks", "callbacks")
        with contextlib.closing(tail), contextlib.closing(orders.answers):
            while not closing.is_set():
                if not (self._is_connected and (order := orders.poll())):
                    orders.wait()
                    continue
                for role, row in json.loads(order.details)["rows"]:
                    tail.mark(role, row)
                    yield role, row
                orders.answer([], request=vars(self._request))
            yield from tail.read()
        for writer in self._writers:
            writer.close()

    def _call_with_each(self, entries: Iterator[tuple[str, Row]], stop: Stop) -> None:
        """Passes rows to the callbacks. An error in one stops the run."""
        try:
            for role, row in entries:
                self._call(role, row)
        except BaseException as error:
            self._error = error
            stop.request(RunError("A callback has failed."))

    def _call(self, role: str, row: Row) -> None:
        for callback in (one for one in self._callbacks if one._run is self):
            if role == "train":
                callback.on_train(dict(row))
            elif callback.on_eval(dict(row)):
                self._request = messages.Request(True, self._request.env_parameters)

    def _end(self, started: float) -> None:
        """Calls each `on_end`, and then raises any callback's earlier error."""
        path = self._root / "summary.json"
        is_ours = path.exists() and path.stat().st_mtime >= started - 1
        summary = json.loads(path.read_text()) if is_ours else {"status": "failed", "env_steps": 0, "return_mean": None}
        with contextlib.ExitStack() as stack:  # So that each is called, whatever another raises.
            for callback in reversed(self._callbacks):
                callback._run = None
                stack.callback(callback.on_end, dict(summary))
        if self._error:
            raise self._error from self._error.__cause__
