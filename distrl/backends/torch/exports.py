"""Exports a policy with `torch.export`, and from that as ONNX. Both compute on the CPU, in float32."""

import dataclasses
import io
from typing import Any

import numpy as np
import torch

from distrl.backends.exports import GreedyFunction, converting, require_onnx
from distrl.backends.protocol import ExportedModel
from distrl.backends.torch.ops import TorchOps, as_tensor
from distrl.core import nests
from distrl.core.algorithm import Policy, acting_weights
from distrl.core.specs import Spec
from distrl.core.types import Array, Weights

OPSET = 18  # The lowest that torch writes.

_TRACEABLE = (
    "A module's forward must not branch on a tensor's values, turn one into a number or an array, or fix the size of "
    "the batch, as len(x) does and x.shape[0] does not. distrl.load_policy runs any module."
)


class _Greedy(torch.nn.Module):
    """A `GreedyFunction` from a dict of tensors to a dict of tensors. A trace keeps the weights that it uses."""

    def __init__(self, policy: Policy, weights: Weights) -> None:
        super().__init__()
        self.function = GreedyFunction(policy, nests.map_leaves(_with_int64, policy.spaces.action))
        self._action_specs = dict(nests.named_leaves(policy.spaces.action, "action"))
        self._weights = {name: as_tensor(array, "cpu") for name, array in acting_weights(weights).items()}

    def forward(self, inputs: dict[str, Array]) -> dict[str, Array]:
        ops: Any = TorchOps()
        results = self.function(ops, self._weights, *(_as_in_acting(inputs[name]) for name in self.function.inputs))
        outputs = dict(zip(self.function.outputs, results, strict=True))
        return outputs | {name: ops.cast(outputs[name], spec.dtype) for name, spec in self._action_specs.items()}

    def examples(self) -> dict[str, Array]:
        """Returns a batch of each input."""
        return {name: torch.tensor(array) for name, array in self.function.inputs.items()}

    def traced(self) -> Any:
        """Returns this as a `torch.export.ExportedProgram` that takes batches of any size."""
        examples = self.examples()
        # Unlike a named dimension, this one allows the upper bounds that torch's choice of kernels may assume.
        shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in examples}
        with torch.no_grad():
            return torch.export.export(self, (examples,), dynamic_shapes=(shapes,), strict=False)


def _with_int64(spec: Spec) -> Spec:
    """Returns the spec with int64 for any whole numbers. torch and onnxruntime lack arithmetic for some others."""
    return spec if spec.dtype.kind == "f" else dataclasses.replace(spec, dtype=np.dtype(np.int64))


def _as_in_acting(x: Array) -> Array:
    """Returns an input in the type in which an actor has it."""
    if x.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return x.long()
    return x.float() if x.is_floating_point() else x


def to_program(policy: Policy, weights: Weights) -> ExportedModel:
    """Returns the greedy policy as the content of a `.pt2` file, once that has loaded and run."""
    module = _Greedy(policy, weights)
    with converting("a torch.export program", _TRACEABLE):
        file = io.BytesIO()
        torch.export.save(module.traced(), file)
        loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
        loaded(nests.take(module.examples(), slice(1)))
        outputs = {name: tensor.numpy(force=True) for name, tensor in loaded(module.examples()).items()}
    return ExportedModel(file.getvalue(), module.function.inputs, outputs)


def to_onnx(policy: Policy, weights: Weights) -> ExportedModel:
    """Does `Backend.to_onnx`."""
    require_onnx("onnxscript")
    module = _Greedy(policy, weights)
    function = module.function
    with converting("ONNX", _TRACEABLE):
        program = module.traced()
    with converting("ONNX", "Use --format=torch."):
        names = {"input_names": list(function.inputs), "output_names": function.outputs}
        converted = torch.onnx.export(program, dynamo=True, opset_version=OPSET, verbose=False, **names)
        return function.checked_onnx(converted.model_proto)
