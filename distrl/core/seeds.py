"""Draws seeds that depend only on where in a run they are used."""

import numpy as np


def draw_seeds(count: int, *path: int) -> list[int]:
    """Returns seeds that depend on `path` alone, and are unrelated to those of any other path.

    Those of a smaller `count` are the first of these.
    """
    # Some envs take only 31 bits. The length keeps trailing zeros in the path from being ignored.
    return [int(seed) >> 1 for seed in np.random.SeedSequence([len(path), *path]).generate_state(count)]
