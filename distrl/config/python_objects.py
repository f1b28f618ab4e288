"""How a config refers to a value that was given from Python and has no gin name. Nothing is ever unpickled for it."""

import contextlib
import functools
import secrets
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from distrl.config.gin_files import Binding, Statement
from distrl.config.literals import Literal, rebuilt
from distrl.core import scripts
from distrl.core.errors import ConfigError

MAIN_OF = "__main__ of "  # Followed by the name of a script.
_held: dict[str, Any] = {}  # What this process has trained with, so that it can open its own runs.


class Unavailable(ConfigError):
    """A config refers to something that only the process that wrote it had."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


@contextlib.contextmanager
def advising(way_out: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise ConfigError(f"{error.message} {way_out}") from None


def python_object(
    path: str,
    key: str | None = None,
    keywords: dict[str, Any] | None = None,
    call: bool = False,
    digest: str | None = None,
    setting: str | None = None,
    literal: Literal | None = None,
) -> Any:
    """The object at `module:name`, with `keywords` bound to it, and called if `call`.

    `digest` stands for the values that it held, so that a resume can tell if they have changed.
    `setting` is where it was given, for messages. A plain value, such as a small array, is rebuilt from `literal`.
    """
    found = _held[key] if key in _held else _rebuilt(literal, path, setting)
    if call:
        return found(**keywords or {})
    return functools.partial(found, **keywords) if keywords else found


def locate(value: Any) -> dict[str, str]:
    """The arguments by which `python_object` finds `value`. There is a `key` unless another process can import it."""
    is_named = hasattr(value, "__qualname__")
    module = getattr(value if is_named else type(value), "__module__", "")
    name = value.__qualname__ if is_named else f"<{type(value).__qualname__}>"
    if module != "__main__" and scripts.member(sys.modules.get(module), name) is value:
        return {"path": f"{module}:{name}"}
    key, script = secrets.token_hex(4), scripts.main_name()
    _held[key] = value
    if module == "__main__" and script:
        module = MAIN_OF + script
    return {"path": f"{module}:{name}", "key": key}


def held_objects(statements: Sequence[Statement]) -> dict[str, Any]:
    """Returns the objects that a config refers to and that only this process has, for `hold` in another."""
    keys = [one.value for one in statements if isinstance(one, Binding) and one.key.endswith("python_object.key")]
    return {key: _held[key] for key in keys if key in _held}


def hold(objects: dict[str, Any]) -> None:
    _held.update(objects)


def is_importable(path: str) -> bool:
    module = path.partition(":")[0]
    is_script = module.startswith(MAIN_OF)
    return "<" not in path and (scripts.has_guard(module.removeprefix(MAIN_OF)) if is_script else module != "__main__")


def _rebuilt(literal: Literal | None, path: str, setting: str | None) -> Any:
    if literal:
        with contextlib.suppress(ImportError, AttributeError, ValueError):  # Its class is missing, or has changed.
            return rebuilt(literal)
    module, _, name = path.partition(":")
    problem = "which only the program that trained had"
    if module.startswith(MAIN_OF):
        script = module.removeprefix(MAIN_OF)
        module = script if script in sys.modules or scripts.has_guard(script) else "__main__"
    if "<" not in name:
        try:
            found = scripts.member(scripts.import_module(module), name)
        except ImportError as error:
            problem = f"which cannot be imported ({error}). Run this from its folder, or put that on PYTHONPATH"
        else:
            if found is not None:
                return found
    raise Unavailable(f"The run was trained with {path}, {problem}." + f" It is in {setting}." * bool(setting))
