"""Refuses more envs than memory can hold, before they have filled it."""

import psutil

from distrl.core.errors import ConfigError
from distrl.core.machine import in_units, memory

_NOISE_BYTES = 32 << 20


def check_room_for_envs(count: int, needed: float) -> None:
    at_hand = memory()
    if needed > at_hand.free:
        raise ConfigError(
            f"{count:,} envs need about {in_units(needed)} more, and {at_hand}. "
            "Lower Experiment.num_envs, or in eval Experiment.num_eval_envs."
        )


class EnvGrowth:
    """What the envs so far have taken says what the rest will. The first also pays for imports, and is left out."""

    def __init__(self, size: int) -> None:
        self._size, self._after_first = size, 0

    def check(self, made: int) -> None:
        if made & (made - 1):  # Powers of two are often enough.
            return
        used = psutil.Process().memory_info().rss
        if made == 1:
            self._after_first = used
        elif used > self._after_first + _NOISE_BYTES:
            check_room_for_envs(self._size, (used - self._after_first) / (made - 1) * (self._size - made))
