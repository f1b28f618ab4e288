"""What the exports to one file have in common: their inputs and outputs, and the check that they run."""

import contextlib
import importlib
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from distrl.backends.protocol import ExportedModel, Ops
from distrl.core import nests
from distrl.core.algorithm import Policy, acting_spaces, to_env
from distrl.core.errors import ConfigError, missing_module
from distrl.core.nests import Nest
from distrl.core.types import Array, Weights
from distrl.system.process import native_output_hidden

_EXAMPLE_ROWS = 2


class GreedyFunction:
    """A policy as a function from raw observations and the state, to the env's actions and the next state.

    `inputs` has an example batch of each input, and `outputs` the outputs' names. Both are named by path, as in
    `observation/camera`. `action_spec` replaces the policy's, for a backend that computes actions in other types.
    """

    def __init__(self, policy: Policy, action_spec: Nest = None) -> None:
        self._policy = policy
        self._action_spec = policy.spaces.action if action_spec is None else action_spec
        specs = acting_spaces(policy).observation
        observation = nests.map_leaves(lambda spec: spec.nearest_zeros(_EXAMPLE_ROWS).astype(spec.dtype), specs)
        state = policy.initial_state(_EXAMPLE_ROWS)
        self._structure = (observation, state)
        self.inputs = dict((*nests.named_leaves(observation, "observation"), *nests.named_leaves(state, "state")))
        named = (*nests.named_leaves(self._action_spec, "action"), *nests.named_leaves(state, "next_state"))
        self.outputs = [name for name, _ in named]
        spaces = {"observation": specs, "action": policy.spaces.action}
        self._described = {f"{name}_space": _described(spec, name) for name, spec in spaces.items()}

    def __call__(self, ops: Ops, weights: Weights, *inputs: Array) -> list[Array]:
        """Returns the outputs, for tensors in the order of `inputs`."""
        observation, state = nests.unflatten(self._structure, list(inputs))
        step = self._policy.act(ops, weights, observation, state, greedy=True)
        return nests.leaves((to_env(ops, self._action_spec, step.action), step.state))

    def checked_onnx(self, model: Any) -> ExportedModel:
        """Returns an `onnx.ModelProto` of this function as a file's content, once onnxruntime has run it."""
        for end in (*model.graph.input, *model.graph.output):
            for axis in end.type.tensor_type.shape.dim[:1]:
                axis.dim_param = "batch"
        for key, described in self._described.items():
            model.metadata_props.add(key=key, value=json.dumps(described))
        content = model.SerializeToString()
        session = importlib.import_module("onnxruntime").InferenceSession(content, providers=["CPUExecutionProvider"])
        session.run(self.outputs, nests.take(self.inputs, slice(1)))
        results: list[np.ndarray] = session.run(self.outputs, self.inputs)
        return ExportedModel(content, self.inputs, dict(zip(self.outputs, results, strict=True)))


def _described(spec: Nest, name: str) -> dict[str, Any]:
    """Returns each field's space as plain data, by the name of its input or output."""

    def bound(values: np.ndarray) -> Any:
        """Returns one number if all entries have the same. None is no bound, since JSON has no infinity."""
        plain = values.astype(object)
        plain[np.abs(values) >= 1e30] = None
        return plain.flat[0] if (values == values.flat[0]).all() else plain.tolist()

    return {
        path: {"dtype": leaf.dtype.name, "shape": leaf.shape, "discrete": leaf.categorical}
        | {"low": bound(leaf.low), "high": bound(leaf.high)}
        for path, leaf in nests.named_leaves(spec, name)
    }


def require_onnx(converter: str) -> None:
    """Raises `ConfigError` unless ONNX's packages are installed, and the module `converter`."""
    for module in ("onnx", "onnxruntime", converter):
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise missing_module("ONNX export", error) from None


@contextlib.contextmanager
def converting(target: str, way_out: str) -> Iterator[None]:
    """Hides a converter's output, and turns its failure into a `ConfigError` that ends with `way_out`."""
    try:
        with native_output_hidden():
            yield
    except ConfigError:
        raise
    except Exception as error:  # No converter has a class that covers its errors.
        first: BaseException = error
        while first.__cause__:
            first = first.__cause__
        operation = re.search(r"No Op registered for (\w+)|No ONNX function found for .*?op='([\w.]+)", str(first))
        cause = " ".join(str(first).split())[:300].rstrip(".")
        if operation:
            cause = f"ONNX has no {operation[1] or operation[2]} operation"
        raise ConfigError(f"This policy cannot be converted to {target}: {cause}. {way_out}") from None
