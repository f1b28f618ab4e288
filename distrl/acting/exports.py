"""Writes a trained policy as one file: ONNX, or a program of `torch.export`."""

from pathlib import Path

from distrl.backends import backend_named
from distrl.backends.protocol import ExportedModel
from distrl.core.algorithm import Policy, framework_of
from distrl.core.errors import ConfigError
from distrl.core.lazy import require_torch
from distrl.core.types import Weights
from distrl.engine.policy import EnginePolicy
from distrl.system import files

FILE_FORMATS = {".onnx": "onnx", ".pt2": "torch"}  # By a file's suffix.


def write_file(policy: Policy, weights: Weights, out: Path, kind: str, backend: str) -> ExportedModel:
    """Replaces `out` with the greedy policy, in one of the `FILE_FORMATS`. `backend` is the one that writes ONNX."""
    if isinstance(policy, EnginePolicy) or (kind == "torch" and framework_of(policy) == "tensorflow"):
        raise ConfigError(
            "This policy's networks need TensorFlow. Use `distrl export` with --format=onnx or saved_model."
        )
    if kind == "torch":
        require_torch()
        from distrl.backends.torch.exports import to_program

        model = to_program(policy, weights)
    else:
        model = backend_named(backend).to_onnx(policy, weights)
    with files.replacing(out.resolve()) as file:
        file.write(model.content)
    return model
