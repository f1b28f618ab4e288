"""The frameworks that learners train with. `protocol.py` says what each provides."""

import functools

from distrl.backends.protocol import Backend
from distrl.backends.tensorflow.backend import TensorFlowBackend


@functools.cache
def current_backend() -> Backend:
    """Returns this process's backend. That does not import its framework: the first operation does."""
    return TensorFlowBackend()
