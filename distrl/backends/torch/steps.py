"""Takes a learner's steps on torch: one operation at a time at first, and compiled once that would pay."""

import logging
import os
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from distrl.backends.protocol import Step, Terms
from distrl.backends.torch.noise import drawing_from
from distrl.backends.torch.ops import as_array, as_tensor, rows_of
from distrl.backends.torch.variables import TorchVariable, noting_uses
from distrl.core import nests
from distrl.core.nests import Nest
from distrl.core.types import Array
from distrl.system.files import cache_folder

_HASHED_ENTRIES = 1024  # Of each array.
_STEPS_THAT_PAY = 10_000  # They take about as long as compiling does, so a short run never waits for it.
_MOST_OPERATIONS = 2000  # An unrolled memory has more, and would take many minutes to compile.

log = logging.getLogger(__name__)


class TorchSteps:
    """`FusedSteps` on `device`.

    Torch's noise follows from the inputs, so a run that resumes draws what it would have drawn.
    """

    def __init__(self, step: Step, device: Any) -> None:
        self._step = step
        self._device = device
        self._until_compiling: int | None = None  # In steps.
        self._only_if_it_pays = False

    def compile_later(self, only_if_it_pays: bool) -> None:
        """Has the step compiled after its first call, or `only_if_it_pays` if it is short and has been taken often."""
        self._until_compiling = _STEPS_THAT_PAY if only_if_it_pays else 1
        self._only_if_it_pays = only_if_it_pays

    def __call__(self, rows: Nest, draws: Nest, count: int, hyper: dict[str, float]) -> dict[str, np.ndarray]:
        arrays = (rows, nests.take(draws, slice(count)), np.array(list(hyper.values()), np.float32))
        rows, draws, numbers = nests.map_leaves(lambda leaf: as_tensor(leaf, self._device), arrays)
        hyper_tensors = dict(zip(hyper, numbers.unbind(), strict=True))
        with torch.no_grad(), drawing_from(_hash_of(arrays), self._device):
            terms = [self._take(rows, draw, hyper_tensors) for draw in rows_of(draws)]
            return {name: as_array(torch.stack([one[name] for one in terms])) for name in terms[0]}

    def _take(self, *inputs: Nest) -> Terms:
        if self._until_compiling is None:
            return self._step(*inputs)
        self._until_compiling -= 1
        if self._until_compiling:
            return self._step(*inputs)
        with noting_uses() as variables:
            terms = self._step(*inputs)
        self._until_compiling = None
        self._compile(list(variables), inputs)
        return terms

    def _compile(self, variables: list[TorchVariable], inputs: Nest) -> None:
        # Torch's own choice is in /tmp, where another user could leave code for it to load.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "torch"))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Torch's own, about its internals.
                self._step = _compiled(self._step, variables, inputs, self._only_if_it_pays)
        except Exception as error:  # There is no compiler, or the step branches on a tensor.
            cause = " ".join(str(error).split())[:200]
            log.warning(f"training goes on more slowly, since torch.compile failed: {type(error).__name__}: {cause}")


def _compiled(step: Step, variables: list[TorchVariable], inputs: Nest, only_if_it_pays: bool) -> Step:
    """Returns `step` as one compiled graph of its loss, gradients and optimizer, which changes `variables`.

    With `only_if_it_pays`, it returns `step` itself if compiling would not make that faster.
    """
    # These imports take seconds. The first is the compiler behind `torch.compile`, without its checks on each call.
    from torch._inductor import compile as compile_graph
    from torch.fx.experimental.proxy_tensor import make_fx

    names: list[str] = []

    def without_effects(*tensors: Array) -> list[Array]:
        """Returns the variables' next values and the terms, given their present values and the inputs' leaves."""
        present = [variable.tensor for variable in variables]
        try:
            _hold(variables, tensors)
            TorchVariable.is_traced = True
            terms = step(*nests.unflatten(inputs, list(tensors[len(variables) :])))
            names[:] = terms
            return [*(variable.tensor for variable in variables), *(term.detach() for term in terms.values())]
        finally:
            _hold(variables, present)
            TorchVariable.is_traced = False

    # Copies, since a compiled graph may assume that its inputs are aligned and apart.
    examples = [x.clone() for x in (*(variable.tensor for variable in variables), *nests.leaves(inputs))]
    traced = make_fx(without_effects)(*examples)
    if only_if_it_pays and not _gains_from_compiling(traced.graph.nodes):
        return step
    log.info("compiling the update with torch.compile. The first time, that can take a minute.")
    graph: Callable[..., list[Array]] = compile_graph(traced, examples, {"compile_threads": 1})
    graph(*examples)

    def compiled(*given: Nest) -> Terms:
        results = graph(*(variable.tensor for variable in variables), *nests.leaves(given))
        _hold(variables, results)
        return dict(zip(names, results[len(variables) :], strict=True))

    return compiled


def _gains_from_compiling(nodes: Any) -> bool:
    """Returns whether a graph is short, and has no bfloat16 on a CPU, which took up to 3 times as long compiled."""
    values = [value for node in nodes if isinstance(value := node.meta.get("val"), torch.Tensor)]
    return len(nodes) <= _MOST_OPERATIONS and not any(x.dtype == torch.bfloat16 and x.is_cpu for x in values)


def _hold(variables: list[TorchVariable], tensors: Any) -> None:
    for variable, tensor in zip(variables, tensors, strict=False):
        variable.tensor, variable.is_shared = tensor, True


def _hash_of(nest: Nest) -> int:
    """Returns a checksum of the first entries of each array."""
    return zlib.crc32(b"".join(np.asarray(leaf).flat[:_HASHED_ENTRIES].tobytes() for leaf in nests.leaves(nest)))
