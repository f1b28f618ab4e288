"""What every source of logged steps offers."""

import abc
from collections.abc import Iterator, Sequence

import numpy as np

from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError
from distrl.core.nests import Nest
from distrl.core.resolution import check_resolution
from distrl.core.specs import Spaces, flat_spaces
from distrl.core.types import Trajectory
from distrl.datasets.units import LEAST_ROWS, Starts, check_actions, check_observations, check_starts
from distrl.replay.windows import Packer

_SAMPLE_PIECES, _SAMPLE_NUMBERS, _NUMBERS_OF_A_PIECE = 300, 5_000_000, 20_000


class Dataset(abc.ABC):
    """A source of logged steps. It is read in pieces, which are episodes or windows, in any order."""

    size: int  # Pieces.
    spaces: Spaces | None
    declares_spaces = True  # Whether its author gave `spaces`. Otherwise they were inferred from its values.
    description = ""  # What was read, where a user may have meant something else.

    @abc.abstractmethod
    def check(self, spaces: Spaces) -> None:
        """Raises `ConfigError` unless its steps can be those of an env with these spaces."""

    @abc.abstractmethod
    def pieces(self, indices: Sequence[int], spaces: Spaces) -> Iterator[Trajectory]:
        """Yields `[rows, ...]` as the data contract has them, without `policy_info`. Each ends with a boundary row."""

    @abc.abstractmethod
    def logged(self, indices: Sequence[int], spaces: Spaces) -> Iterator[tuple[Nest, Nest, np.ndarray]]:
        """Yields each piece's observations, actions and rewards, `[rows, ...]` in the units and dtypes of its file.

        It leaves out pieces that are known to be in the env's units.
        """

    def check_values(
        self, spaces: Spaces, source: object, has_env: bool, starts: Starts | None = None, check_units: bool = True
    ) -> None:
        """Raises `ConfigError` if a sample of the steps is in other units than the env's, or too fine for float32."""
        declared = (self.declares_spaces and self.spaces) or spaces
        order, sample, room = np.random.default_rng(0).permutation(self.size)[:_SAMPLE_PIECES], [], _SAMPLE_NUMBERS
        if starts and check_units:
            check_starts(starts, spaces, declared, self.pieces(order.tolist(), spaces), source)
        for piece in self.logged(order.tolist(), spaces):
            sample.append(nests.map_leaves(_thinned, piece))
            room -= sum(leaf.size for leaf in nests.leaves(piece))
            if room < 0:
                break
        if not sample:
            return
        observation, action, reward = nests.concatenate(sample)
        check_resolution(reward.reshape(-1, 1), "reward", np.array(np.inf))
        specs = nests.named_leaves({"observation": spaces.observation, "action": spaces.action})
        for (path, spec), rows in zip(specs, nests.leaves({"observation": observation, "action": action}), strict=True):
            if not spec.categorical and not np.can_cast(rows.dtype, np.float32):
                check_resolution(rows.reshape(len(rows), -1), path, spec.span.ravel())
        are_its_own = not self.declares_spaces and self.spaces and flat_spaces(self.spaces) == flat_spaces(spaces)
        if are_its_own or not check_units:
            return
        check_actions(spaces, declared, action, source)
        if has_env:  # Observations are never clipped, so their bounds only matter as a sign of the env's units.
            check_observations(spaces, declared, observation, source)

    def items(self, indices: Sequence[int], spaces: Spaces, spec: ReplaySpec) -> Iterator[Trajectory]:
        """Yields the pieces as batches of a table's items."""
        packer = Packer(spec)
        for piece in self.pieces(indices, spaces):
            yield from packer.add(piece)
        yield from packer.flush()


def _thinned(rows: np.ndarray) -> np.ndarray:
    """Returns an even sample of the rows, if they are many or large."""
    step = min(rows.size // _NUMBERS_OF_A_PIECE, len(rows) // LEAST_ROWS)
    return rows[:: max(step, 1)].copy()


def shapes_of(spaces: Spaces) -> dict[str, str]:
    fields = nests.named_leaves({"observation": spaces.observation, "action": spaces.action})
    return {f"the shape of {path}": str(spec.shape) for path, spec in fields}


def check_same(source: object, ours: dict[str, str], theirs: dict[str, str], where: str) -> None:
    """Raises `ConfigError` if two flat descriptions of spaces differ."""
    if found := differences(ours, theirs):
        raise other_spaces(source, in_words(found, where))


def other_spaces(source: object, found: str) -> ConfigError:
    return ConfigError(f"{source} has other spaces than this env: {found}. Use data of the same env and wrappers.")
