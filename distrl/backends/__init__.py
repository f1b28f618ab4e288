"""The frameworks that learners train with. `protocol.py` says what each provides."""

import functools
from typing import TYPE_CHECKING

from distrl.core.lazy import require_torch

if TYPE_CHECKING:
    from distrl.backends.protocol import Backend

_current = "tensorflow"


@functools.cache
def backend_named(name: str) -> "Backend":
    """Returns the backend `'tensorflow'` or `'torch'`. TensorFlow is imported only by the first operation."""
    # The imports are late, since the launcher needs no NumPy.
    if name == "torch":
        require_torch()
        from distrl.backends.torch.backend import TorchBackend

        return TorchBackend()
    from distrl.backends.tensorflow.backend import TensorFlowBackend

    return TensorFlowBackend()


def use_backend(name: str) -> str:
    """Chooses the backend of the learners that this process makes, and returns the earlier one. It imports nothing."""
    global _current
    earlier, _current = _current, name
    return earlier


def current_backend() -> "Backend":
    """Returns the backend that `use_backend` has chosen, which by default is TensorFlow."""
    return backend_named(_current)
