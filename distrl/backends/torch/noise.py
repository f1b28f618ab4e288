"""Seeds torch's generator for a while. Importing this does not import torch."""

import contextlib
from collections.abc import Iterator
from typing import Any

from distrl.core.lazy import torch


@contextlib.contextmanager
def drawing_from(seed: int, device: Any) -> Iterator[None]:
    """Seeds torch's noise inside the block."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)
