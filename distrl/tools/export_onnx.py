"""Converts a greedy policy to ONNX. Its inputs and outputs are named by path, as in `observation/camera`."""

import importlib
import logging
import re
from typing import Any, NamedTuple

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import Policy
from distrl.core.errors import ConfigError, missing_module
from distrl.core.lazy import tf
from distrl.core.types import Weights
from distrl.networks.actions import to_env
from distrl.networks.actor import acting_spaces, acting_weights
from distrl.networks.ops import TensorFlowOps
from distrl.system.process import native_output_hidden

OPSET = 17


class Converted(NamedTuple):
    content: bytes
    inputs: dict[str, np.ndarray]  # An example of each, for a batch.
    outputs: dict[str, np.ndarray]


def require_extra() -> None:
    for module in ("onnx", "onnxruntime", "tf2onnx"):
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise missing_module("ONNX export", error) from None


def to_onnx(policy: Policy, weights: Weights) -> Converted:
    """Raises `ConfigError` unless the result runs in onnxruntime."""
    require_extra()
    onnxruntime = importlib.import_module("onnxruntime")
    seen = acting_spaces(policy).observation
    observation = nests.map_leaves(lambda spec: np.zeros((2, *spec.shape), spec.dtype), seen)
    state = policy.initial_state(2)
    inputs = dict((*nests.named_leaves(observation, "observation"), *nests.named_leaves(state, "state")))
    named = (*nests.named_leaves(policy.spaces.action, "action"), *nests.named_leaves(state, "next_state"))
    outputs = [name for name, _ in named]

    def act(*leaves: Any) -> list[Any]:
        ops, tensors = TensorFlowOps(), {name: tf.constant(x) for name, x in acting_weights(weights).items()}
        seen, memory = nests.unflatten((observation, state), list(leaves))
        step = policy.act(ops, tensors, seen, memory, greedy=True)
        return nests.leaves((to_env(ops, policy.spaces.action, step.action), step.state))

    try:
        with native_output_hidden():
            model = _convert(act, list(inputs.values()))
            _name_ends(model.graph, list(inputs), outputs)
            content = model.SerializeToString()
            results = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(outputs, inputs)
    except ConfigError:
        raise
    except Exception as error:  # Neither library has a class that covers its errors.
        operation = re.search(r"No Op registered for (\w+)", str(error))
        cause = f"ONNX has no {operation[1]} operation" if operation else " ".join(str(error).split())[:300].rstrip(".")
        raise ConfigError(f"This policy cannot be converted to ONNX: {cause}. Use --format=saved_model.") from None
    return Converted(content, inputs, dict(zip(outputs, results, strict=True)))


def _convert(function: Any, examples: list[np.ndarray]) -> Any:
    import tf2onnx

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    signature = [tf.TensorSpec((None, *x.shape[1:]), x.dtype, f"input_{place}") for place, x in enumerate(examples)]
    traced = tf.function(function, autograph=False)
    handlers: dict[str, Any] = {"BroadcastArgs": (_broadcast_args, [])}
    return tf2onnx.convert.from_function(traced, signature, opset=OPSET, custom_op_handlers=handlers)[0]


def _broadcast_args(graph: Any, node: Any, name: str, arguments: Any) -> None:
    """The shape that two shapes broadcast to. The distributions of every stock agent use it, and tf2onnx lacks it."""
    import onnx

    dtype, outputs = graph.get_dtype(node.output[0]), node.output
    first, second = (graph.make_node("Cast", [x], {"to": onnx.TensorProto.INT64}).output[0] for x in node.input)
    expanded = graph.make_node("Expand", [graph.make_node("ConstantOfShape", [first]).output[0], second])
    shape = graph.make_node("Shape", expanded.output)
    graph.remove_node(node.name)
    graph.make_node("Cast", shape.output, {"to": dtype}, name=node.name, outputs=outputs, dtypes=[dtype])


def _name_ends(graph: Any, inputs: list[str], outputs: list[str]) -> None:
    """TensorFlow would refuse or change many of the names that an env may give its fields."""
    import onnx

    nodes = list(graph.node)
    before, after = [], []
    for end, name in zip(graph.input, inputs, strict=True):
        before.append(onnx.helper.make_node("Identity", [name], [end.name]))
        end.name = name
    for end, name in zip(graph.output, outputs, strict=True):
        after.append(onnx.helper.make_node("Identity", [end.name], [name]))
        end.name = name
    del graph.node[:]
    graph.node.extend([*before, *nodes, *after])
    for end in (*graph.input, *graph.output):
        for axis in end.type.tensor_type.shape.dim[:1]:
            axis.dim_param = "batch"
