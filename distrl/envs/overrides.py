"""Reads `info["intervene_action"]`: the action that was carried out, where something has overridden the policy's."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.specs import Spec
from distrl.core.tensors import to_numpy
from distrl.envs.spaces import EnvError, stack
from distrl.envs.wrappers.layers import can_patch, kind_of

OVERRIDE = "intervene_action"
_ROUNDING = 1e-3  # Of an action's range, by which it may lie outside its bounds.

Executed = dict[tuple[str, int], Any]  # The actions as the env gave them, by agent and by row of a tick.


def plain_overrides(agent: str, infos: Sequence[Any]) -> Executed:
    """Returns the overrides in one `info` for each env."""
    return {
        (agent, row): info[OVERRIDE]
        for row, info in enumerate(infos)
        if isinstance(info, dict) and info.get(OVERRIDE) is not None
    }


def vector_overrides(agent: str, info: Any, stepped: np.ndarray) -> Executed:
    """Returns the overrides of the envs that have `stepped`. `info` is a dict of arrays, or a list of dicts."""
    if not isinstance(info, Mapping):
        found = plain_overrides(agent, () if info is None else info)
        return {key: action for key, action in found.items() if stepped[key[1]]}
    if (actions := info.get(OVERRIDE)) is None:
        return {}
    rows = np.flatnonzero(stepped & np.asarray(info.get(f"_{OVERRIDE}", True), bool)).tolist()
    each = {row: nests.take(actions, row) if isinstance(actions, dict) else actions[row] for row in rows}
    # Gymnasium turns a None among arrays into NaN.
    return {(agent, row): action for row, action in each.items() if not _is_absent(action)}


def _is_absent(action: Any) -> bool:
    is_floats = isinstance(action, np.ndarray | np.floating) and action.dtype.kind == "f"
    return action is None or (is_floats and bool(np.isnan(action).all()))


def checked_actions(spec: Nest, actions: Sequence[Any], path: str = f"info[{OVERRIDE!r}]") -> Nest:
    """Stacks executed actions into `[N, ...]` in the env's dtypes. Raises `EnvError` for one outside the space."""

    def within_bounds(leaf: Spec, values: np.ndarray) -> np.ndarray:
        margin = _ROUNDING * np.where(leaf.bounded, leaf.span, 0)
        for row, *_ in np.argwhere((values < leaf.low - margin) | (values > leaf.high + margin)):
            raise EnvError(
                f"The env's {path} is {values[row]}, outside the action space, which runs from {leaf.low} to "
                f"{leaf.high}. Give it in the units of that space, as it was carried out."
            )
        return values.astype(leaf.dtype)

    return nests.map_leaves(within_bounds, spec, stack(spec, to_numpy(list(actions)), path))


def convert_overrides(layers: Sequence[Any]) -> None:
    """Has overrides from beneath each action wrapper come out in the policy's units. `layers` is innermost first."""
    for inner, outer in itertools.pairwise(layers):
        kind = kind_of(outer)
        keeps_info = getattr(kind, "step", None) is gymnasium.ActionWrapper.step
        if keeps_info and kind is not wrappers.ClipAction and can_patch(inner):
            inner.step = _ConvertingStep(inner, outer)


class _ConvertingStep:
    """Takes the place of `step` beneath an action wrapper. It undoes a `RescaleAction`, and refuses any other."""

    def __init__(self, inner: Any, outer: Any) -> None:
        self.__wrapped__ = inner.step
        self._kind = kind_of(outer)
        self._spaces = (inner.action_space, outer.action_space)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.__wrapped__(*arguments, **keywords)
        info = result[-1] if isinstance(result, tuple) else None
        if not isinstance(info, dict) or info.get(OVERRIDE) is None:
            return result
        inner, outer = self._spaces
        if self._kind is not wrappers.RescaleAction or not inner.is_bounded():
            raise ConfigError(
                f"The env gives info[{OVERRIDE!r}] beneath {self._kind.__name__}, which changes actions in a way that "
                "distrl cannot undo. Override outside that wrapper, or have its step() convert the action back."
            )
        share = (np.reshape(to_numpy(info[OVERRIDE]), inner.shape) - inner.low) / (inner.high - inner.low)
        return *result[:-1], info | {OVERRIDE: outer.low + share * (outer.high - outer.low)}
