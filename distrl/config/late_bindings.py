"""Bindings that wait until gin first looks them up.

Gin refuses a binding until its module is imported, and a role imports some modules late or never.
"""

import threading
from collections.abc import Callable
from typing import Any

import gin

Key = tuple[str, str]  # A scope, and the full name of a configurable.

waiting: dict[str, Callable[[], None]] = {}  # By a configurable's name, with or without its module: what binds it.
_lock = threading.RLock()


class _Bindings(dict[Key, dict[str, Any]]):
    """Gin's table of bindings. It has no public hook for a lookup, so this takes the place of its dict."""

    def get(self, key: Key, default: Any = None) -> Any:
        _bind(key)
        return super().get(key, default)

    def setdefault(self, key: Key, default: Any = None) -> Any:
        _bind(key)
        return super().setdefault(key, default)

    def __contains__(self, key: Any) -> bool:
        _bind(key)
        return super().__contains__(key)


def _bind(key: Key) -> None:
    with _lock:
        names = [name for name in waiting if f".{key[1]}".endswith(f".{name}")]
        for bind in [waiting.pop(name) for name in names]:
            with gin.unlock_config():
                bind()


gin.config._CONFIG = _Bindings(gin.config._CONFIG)
