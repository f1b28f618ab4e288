"""What stands in for a value that only another process can have."""

from typing import Any

import gin

from distrl.core.errors import NeedsTensorFlow


class Absent:
    """A function or a class. To call it is to learn that the work belongs in the engine."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise NeedsTensorFlow(
            f"Collectors need {self.__name__}, but its module imports TensorFlow, and distrl's light install has none. "
            "Import it inside the functions that use it, or write: from distrl.networks import tf"
        )


def absent() -> Absent:
    """`@Name/distrl.absent()` takes the place of `@Name`."""
    return Absent(gin.current_scope()[-1])


def absent_result() -> Any:
    """`@Name/distrl.absent_result()` takes the place of `@Name()`."""
    return absent()()
