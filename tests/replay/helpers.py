import contextlib
import time

import numpy as np
import reverb

from distrl.core.types import MID, Trajectory
from distrl.replay.tables import Unreachable

PATIENCE = 20.0  # Only a failing test waits this long.


def queue(size=1000, name="items", signature=None):
    return reverb.Table.queue(name, size, signature=signature)


def newest_only(name):
    return reverb.Table(name, reverb.selectors.Fifo(), reverb.selectors.Fifo(), 1, reverb.rate_limiters.MinSize(1))


def eventually(function):
    """The first result of `function` that is true."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(Unreachable):
            if result := function():
                return result
        time.sleep(0.002)
    raise AssertionError("The condition never held.")


def drain(connection, table="items"):
    """Asks for no more than is there: when a request's wait runs out, Reverb drops the replies that it has not sent."""
    size = connection.info().tables[table].size
    return [bytes(sample.data) for part in connection.sample(table, size, PATIENCE) for sample in part] if size else []


def numbered(count):
    """Items of two rows, each with its number as its action."""
    number = np.repeat(np.arange(count)[:, None], 2, 1)
    kinds, ones = np.full((count, 2), MID, np.int32), np.ones((count, 2), np.float32)
    observation = {"pixels": np.multiply.outer(number, [1, 2, 3]).astype(np.uint8), "flags": (number % 2 == 0,)}
    return Trajectory(kinds, observation, number, {"log_prob": -ones}, kinds.copy(), ones / 2, ones)
