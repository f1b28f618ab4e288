"""Whether this process is inside the env's code, and whether that is getting anywhere. Another thread reads it."""

import contextlib
import mmap
from collections.abc import Iterator
from typing import Any

STEP = "one step"
START_FACTOR = 5  # A simulator may take this many times `env_timeout` to start.

inside: str | None = None  # Which part of the env has been called, in words.
# It changes whenever one env has done something. Worker processes share it until they have made their envs.
beats: Any = memoryview(mmap.mmap(-1, 8)).cast("Q")


@contextlib.contextmanager
def during(part: str) -> Iterator[None]:
    global inside  # noqa: PLW0603
    before, inside = inside, part
    beats[0] += 1
    try:
        yield
    finally:
        inside = before
        beats[0] += 1
