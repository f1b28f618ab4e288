"""Threads that a role cannot do without."""

import threading
from collections.abc import Callable
from typing import Any

from distrl.core.errors import as_run_error
from distrl.core.stop import Stop


class _Vital(threading.Thread):
    """Unlike a thread that an env or a library has started."""


def start_thread(name: str, target: Callable[..., Any], *arguments: Any) -> threading.Thread:
    thread = _Vital(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def stop_if_one_fails(stop: Stop) -> None:
    """Otherwise the role would wait for ever for what that thread was to bring."""
    usual = threading.excepthook

    def hook(failure: Any) -> None:
        if isinstance(failure.thread, _Vital):
            stop.request(as_run_error(failure.exc_value, f"The thread {failure.thread.name!r} failed: "))
        else:
            usual(failure)

    threading.excepthook = hook
