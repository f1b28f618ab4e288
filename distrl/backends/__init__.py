"""The frameworks that learners train with. `protocol.py` says what each provides."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distrl.backends.protocol import Backend


@functools.cache
def current_backend() -> "Backend":
    """Returns this process's backend. That does not import its framework: the first operation does."""
    from distrl.backends.tensorflow.backend import TensorFlowBackend  # Late, since the launcher needs no NumPy.

    return TensorFlowBackend()
