"""Exports a policy as a SavedModel or as ONNX. Both take raw observations, and return actions as the env takes them."""

import contextlib
import importlib.metadata
import io
import json
import logging
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from distrl.backends.exports import GreedyFunction, converting, require_onnx
from distrl.backends.protocol import ExportedModel
from distrl.backends.tensorflow.ops import TensorFlowOps
from distrl.core import nests
from distrl.core.algorithm import Clock, Policy, acting_spaces, acting_weights, framework_of, to_env
from distrl.core.lazy import import_tf_agents, tf
from distrl.core.nests import Nest
from distrl.core.specs import Spec
from distrl.core.types import SAMPLED_ACTION, PolicyStep, Weights
from distrl.system import files
from distrl.system.cache import Entry, cached

OPSET = 17

_GRAPH_FILES = ("saved_model.pb", "policy_specs.pbtxt")
_KEYS = "keys.json"
_TOP_LEVEL_NAMES = {*_GRAPH_FILES, "fingerprint.pb", "assets", "variables"}
_STEP_VARIABLE = "distrl_train_step"  # By this name, distrl's graphs can be told from those of other programs.


def _named(specs: Any, prefix: str) -> Any:
    """Names specs by path. PolicySaver's own names fail on a key with a space, or anything else that no op may have."""

    def rename(path: str, spec: Any) -> Any:
        name = re.sub(r"[^A-Za-z0-9_./-]", lambda match: f"_{ord(match[0]):x}_", path)
        if hasattr(spec, "minimum"):
            return type(spec)(spec.shape, spec.dtype, spec.minimum, spec.maximum, name)
        return tf.TensorSpec(spec.shape, spec.dtype, name)

    return nests.unflatten(specs, [rename(path, spec) for path, spec in nests.named_leaves(specs, prefix)])


def _tf_policy(policy: Policy, weights: Weights, greedy: bool, with_info: bool) -> Any:
    """Returns the policy as a `TFPolicy` of TF-Agents, with a variable for each of `weights`."""
    trajectories = import_tf_agents("trajectories")
    specs = import_tf_agents("specs")
    spaces = policy.spaces if with_info else acting_spaces(policy)  # A collector has the critic's fields too.

    def bounded(spec: Spec) -> Any:
        return specs.BoundedTensorSpec(spec.shape, spec.dtype, spec.low, spec.high)

    def info_of(step: PolicyStep) -> Nest:
        return step.info | {SAMPLED_ACTION: step.action} if with_info else ()

    def tensor_spec(leaf: Any) -> Any:
        return tf.TensorSpec(leaf.shape[1:], leaf.dtype)

    example = PolicyStep((), (), {})
    if with_info:
        constants = {name: tf.constant(array) for name, array in weights.items()}
        observation, state = nests.map_leaves(tf.constant, (spaces.zero_observation(1), policy.initial_state(1)))
        example = policy.act(TensorFlowOps(), constants, observation, state, greedy)

    class Exported(import_tf_agents("policies").TFPolicy):  # type: ignore[misc]
        def __init__(self) -> None:
            observation_spec = nests.map_leaves(lambda spec: tf.TensorSpec(spec.shape, spec.dtype), spaces.observation)
            state_spec = nests.map_leaves(tensor_spec, policy.initial_state(1))
            # TFPolicy resets the state to zeros at each episode's first step.
            super().__init__(
                _named(trajectories.time_step_spec(observation_spec), "0"),
                _named(nests.map_leaves(bounded, spaces.action), "action"),
                _named(state_spec, "state"),
                _named(nests.map_leaves(tensor_spec, info_of(example)), "info"),
            )
            self.weights = {name: tf.Variable(array) for name, array in weights.items()}
            self._other_variables = tf.train.Checkpoint()

        def _action(self, time_step: Any, policy_state: Any, seed: Any = None) -> Any:
            ops = TensorFlowOps()
            tensors = {name: variable.value() for name, variable in self.weights.items()}
            step = policy.act(ops, tensors, time_step.observation, policy_state, greedy)
            # A SavedModel must own every variable that it reads, such as the one behind DDPG's noise.
            # A graph has no public list of them until its trace has ended.
            known = {variable.ref() for variable in self.weights.values()}
            read = getattr(tf.compat.v1.get_default_graph(), "_watched_variables", ())
            for place, variable in enumerate(x for x in read if x.ref() not in known):
                setattr(self._other_variables, f"variable_{place}", variable)
            return trajectories.PolicyStep(to_env(ops, spaces.action, step.action), step.state, info_of(step))

    return Exported()


def _checkpoint_key(path: str) -> str:
    return f"{path}/.ATTRIBUTES/VARIABLE_VALUE"


class SavedModelWriter:
    """Writes SavedModels of one policy. `with_info` adds what an observer needs to write the policy's steps to its run.

    It traces the policy once, and each export is then that graph and a file of weights, which takes milliseconds.
    Saving through TensorFlow again would trace again, which takes most of a second and leaks memory. The graph is
    kept on disk too, which saves a later run 1.4 s, most of it the import of TF-Agents.
    """

    def __init__(self, policy: Policy, greedy: bool, with_info: bool = False) -> None:
        self._policy = policy
        self._greedy = greedy
        self._with_info = with_info
        self._graph: dict[str, bytes] = {}  # The content of each of its files.
        self._keys: dict[str, str] = {}  # Of each weight, in the file of variables.
        self._tensors: dict[str, Any] = {}  # All else in that file, by key.

    def write(self, weights: Weights, clock: Clock, folder: Path) -> None:
        """Replaces `folder`. If that fails, it raises OSError and the old one stays."""
        partial, old = (folder.with_name(f".{folder.name}.distrl-{word}") for word in ("partial", "old"))
        try:
            if not self._graph:
                self._load_graph(acting_weights(weights))
            shutil.rmtree(partial, ignore_errors=True)
            self._fill(partial, weights, clock)
            if folder.exists():
                shutil.rmtree(old, ignore_errors=True)
                folder.rename(old)
            partial.rename(folder)
        except tf.errors.OpError as error:  # TensorFlow's files raise these.
            raise OSError(None, error.message.splitlines()[0].rpartition("; ")[2]) from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            if old.exists() and not folder.exists():
                old.rename(folder)
        shutil.rmtree(old, ignore_errors=True)

    def _load_graph(self, weights: Weights) -> None:
        """Gets all of the SavedModel but the weights: from the cache, unless the policy has variables of its own."""
        from tensorflow.core.framework.tensor_pb2 import TensorProto

        if framework_of(self._policy):
            entry = self._trace(weights)
        else:
            entry = cached("exports", self._cache_key(weights), lambda: self._trace(weights))
        self._keys = json.loads(entry.pop(_KEYS))
        self._graph = {name: entry.pop(name) for name in _GRAPH_FILES}
        self._tensors = {key: tf.make_ndarray(TensorProto.FromString(content)) for key, content in entry.items()}

    def _cache_key(self, weights: Weights) -> bytes:
        """Returns all that `_trace` depends on. The policy's own code counts by the graph that it makes."""
        policy = self._policy
        spaces = policy.spaces if self._with_info else acting_spaces(policy)

        def act(tensors: Weights, observation: Nest, state: Nest) -> tuple[Nest, PolicyStep]:
            ops = TensorFlowOps()
            step = policy.act(ops, tensors, observation, state, self._greedy)
            return to_env(ops, spaces.action, step.action), step

        observation = nests.map_leaves(lambda spec: tf.TensorSpec((None, *spec.shape), spec.dtype), spaces.observation)
        state = nests.map_leaves(lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype), policy.initial_state(1))
        tensors = {name: tf.TensorSpec(np.shape(x), x.dtype) for name, x in weights.items()}
        traced = tf.function(act, autograph=False).get_concrete_function(tensors, observation, state)
        versions = tf.version.VERSION, importlib.metadata.version("tf-agents")
        about = (versions, self._with_info, spaces.to_json(), tensors, state, traced.structured_outputs)
        graph = traced.graph.as_graph_def().SerializeToString(deterministic=True)
        return b"".join((repr(about).encode(), graph, Path(__file__).read_bytes()))

    def _trace(self, weights: Weights) -> Entry:
        """Saves the policy through TF-Agents. Returns the graph's files, the weights' keys, and every other tensor."""
        # TF-Agents warns about the distributions that a policy like this does not have.
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
            exported = _tf_policy(self._policy, weights, self._greedy, self._with_info)
            import_tf_agents("policies").PolicySaver(
                exported,
                use_nest_path_signatures=False,
                train_step=tf.Variable(0, dtype=tf.int64, name=_STEP_VARIABLE),
                metadata={"env_step": tf.Variable(0, dtype=tf.int64)},
            ).save(scratch)
            places = {variable.ref(): place for place, variable in enumerate(exported.variables())}
            keys = {name: _checkpoint_key(f"model_variables/{places[x.ref()]}") for name, x in exported.weights.items()}
            saved = tf.train.load_checkpoint(f"{scratch}/variables/variables")
            others = saved.get_variable_to_shape_map().keys() - keys.values()
            entry = {key: tf.io.serialize_tensor(saved.get_tensor(key)).numpy() for key in others}
            entry |= {name: Path(scratch, name).read_bytes() for name in _GRAPH_FILES}
            return entry | {_KEYS: json.dumps(keys).encode()}

    def _fill(self, folder: Path, weights: Weights, clock: Clock) -> None:
        """Writes the graph and the variables to a new folder, and syncs them."""
        (folder / "variables").mkdir(parents=True)
        for name, content in self._graph.items():
            (folder / name).write_bytes(content)
        counts = {"train_step": clock.train_steps, "metadata/env_step": clock.env_steps}
        values = self._tensors | {_checkpoint_key(path): np.int64(count) for path, count in counts.items()}
        values |= {key: weights[name] for name, key in self._keys.items()}
        with tf.device("CPU"):
            tf.raw_ops.SaveV2(
                prefix=str(folder / "variables" / "variables"),
                tensor_names=list(values),
                shape_and_slices=[""] * len(values),
                tensors=[tf.constant(value) for value in values.values()],
            )
        for path in folder.rglob("*"):
            files.sync(path)


def save_model(policy: Policy, weights: Weights, clock: Clock, folder: Path) -> None:
    """Replaces `folder` with a SavedModel of the greedy policy."""
    SavedModelWriter(policy, greedy=True).write(weights, clock, folder)


def is_export(folder: Path) -> bool:
    """Returns whether `folder` holds a SavedModel of distrl's, and nothing else."""
    graph = folder / _GRAPH_FILES[0]
    inside = (path for path in folder.rglob("*") if not path.match("variables/variables.*"))
    is_bare = all(path.parent == folder and path.name in _TOP_LEVEL_NAMES for path in inside)
    return is_bare and graph.is_file() and _STEP_VARIABLE.encode() in graph.read_bytes()


def to_onnx(policy: Policy, weights: Weights) -> ExportedModel:
    """Does `Backend.to_onnx`."""
    require_onnx("tf2onnx")
    function = GreedyFunction(policy)

    def act(*inputs: Any) -> list[Any]:
        tensors = {name: tf.constant(x) for name, x in acting_weights(weights).items()}
        return function(TensorFlowOps(), tensors, *inputs)

    with converting("ONNX", "Use --format=saved_model."):
        model = _convert(act, list(function.inputs.values()))
        _rename_inputs_and_outputs(model.graph, list(function.inputs), function.outputs)
        return function.checked_onnx(model)


def _convert(function: Any, examples: list[np.ndarray]) -> Any:
    """Returns `function` as an ONNX model that takes batches of any size, which are otherwise like `examples`."""
    import tf2onnx

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    signature = [tf.TensorSpec((None, *x.shape[1:]), x.dtype, f"input_{place}") for place, x in enumerate(examples)]
    traced = tf.function(function, autograph=False)
    handlers: dict[str, Any] = {"BroadcastArgs": (_broadcast_args, [])}
    return tf2onnx.convert.from_function(traced, signature, opset=OPSET, custom_op_handlers=handlers)[0]


def _broadcast_args(graph: Any, node: Any, name: str, arguments: Any) -> None:
    """Converts the operation that broadcasts two shapes, which every stock agent uses and tf2onnx lacks."""
    import onnx

    outputs = node.output
    dtype = graph.get_dtype(outputs[0])
    first, second = (graph.make_node("Cast", [x], {"to": onnx.TensorProto.INT64}).output[0] for x in node.input)
    expanded = graph.make_node("Expand", [graph.make_node("ConstantOfShape", [first]).output[0], second])
    shape = graph.make_node("Shape", expanded.output)
    graph.remove_node(node.name)
    graph.make_node("Cast", shape.output, {"to": dtype}, name=node.name, outputs=outputs, dtypes=[dtype])


def _rename_inputs_and_outputs(graph: Any, inputs: list[str], outputs: list[str]) -> None:
    """Names the graph's inputs and outputs. TensorFlow would refuse or change many names of an env's fields."""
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
