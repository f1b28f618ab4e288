"""Writes a policy as a SavedModel that takes raw observations and returns env-ready actions."""

import contextlib
import io
import re
import shutil
from pathlib import Path
from typing import Any

from distrl.core import nests
from distrl.core.algorithm import Clock, Policy
from distrl.core.lazy import import_tf_agents, tf
from distrl.core.specs import Spec
from distrl.core.types import Weights
from distrl.networks.actions import to_env
from distrl.networks.actor import acting_weights
from distrl.networks.ops import TensorFlowOps


def _named(specs: Any, prefix: str) -> Any:
    """Names specs by path. PolicySaver's own names fail on a key with a space, or anything else that no op may have."""

    def rename(path: str, spec: Any) -> Any:
        name = re.sub(r"[^A-Za-z0-9_./-]", lambda match: f"_{ord(match[0]):x}_", path)
        if hasattr(spec, "minimum"):
            return type(spec)(spec.shape, spec.dtype, spec.minimum, spec.maximum, name)
        return tf.TensorSpec(spec.shape, spec.dtype, name)

    return nests.unflatten(specs, [rename(path, spec) for path, spec in nests.named_leaves(specs, prefix)])


def _tf_policy(policy: Policy, weights: Weights, greedy: bool) -> Any:
    trajectories, specs = import_tf_agents("trajectories"), import_tf_agents("specs")
    spaces = policy.spaces

    def bounded(spec: Spec) -> Any:
        return specs.BoundedTensorSpec(spec.shape, spec.dtype, spec.low, spec.high)

    class Exported(import_tf_agents("policies").TFPolicy):  # type: ignore[misc]
        def __init__(self) -> None:
            observation_spec = nests.map_leaves(lambda spec: tf.TensorSpec(spec.shape, spec.dtype), spaces.observation)
            state_spec = nests.map_leaves(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), policy.initial_state(1))
            # TFPolicy resets the state to zeros at each episode's first step.
            super().__init__(
                _named(trajectories.time_step_spec(observation_spec), "0"),
                _named(nests.map_leaves(bounded, spaces.action), "action"),
                _named(state_spec, "state"),
            )
            self._weights = {name: tf.Variable(array) for name, array in acting_weights(weights).items()}

        def _action(self, time_step: Any, policy_state: Any, seed: Any = None) -> Any:
            ops, tensors = TensorFlowOps(), {name: variable.value() for name, variable in self._weights.items()}
            step = policy.act(ops, tensors, time_step.observation, policy_state, greedy)
            return trajectories.PolicyStep(to_env(ops, spaces.action, step.action), step.state)

    return Exported()


def save_model(policy: Policy, weights: Weights, clock: Clock, folder: Path, greedy: bool = True) -> None:
    partial, old = (folder.with_name(f".{folder.name}.{word}") for word in ("partial", "old"))
    for leftover in (partial, old):
        shutil.rmtree(leftover, ignore_errors=True)
    train_step, env_step = (tf.Variable(count, dtype=tf.int64) for count in (clock.train_steps, clock.env_steps))
    # TF-Agents warns about the distributions that a policy like this does not have.
    with contextlib.redirect_stderr(io.StringIO()):
        saver = import_tf_agents("policies").PolicySaver(
            _tf_policy(policy, weights, greedy),
            use_nest_path_signatures=False,
            train_step=train_step,
            metadata={"env_step": env_step},
        )
        saver.save(str(partial))
    if folder.exists():
        folder.rename(old)
    partial.rename(folder)
    shutil.rmtree(old, ignore_errors=True)
