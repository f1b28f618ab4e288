"""What every source of logged steps offers."""

import abc
from collections.abc import Iterator, Sequence

from distrl.core import nests
from distrl.core.algorithm import ReplaySpec
from distrl.core.errors import ConfigError, differences
from distrl.core.specs import Spaces
from distrl.core.types import Trajectory
from distrl.replay.packer import Packer


class Dataset(abc.ABC):
    """It is read in pieces, which are episodes or windows, in any order."""

    size: int  # Pieces.
    spaces: Spaces | None

    @abc.abstractmethod
    def check(self, spaces: Spaces) -> None:
        """Raises `ConfigError` unless its steps can be those of an env with these spaces."""

    @abc.abstractmethod
    def pieces(self, indices: Sequence[int], spaces: Spaces) -> Iterator[Trajectory]:
        """`[rows, ...]` as the data contract has them, without `policy_info`. Each ends with a boundary row."""

    def items(self, indices: Sequence[int], spaces: Spaces, spec: ReplaySpec) -> Iterator[Trajectory]:
        packer = Packer(spec)
        for piece in self.pieces(indices, spaces):
            yield from packer.add(piece)
        yield from packer.flush()


def shapes_of(spaces: Spaces) -> dict[str, str]:
    fields = nests.named_leaves({"observation": spaces.observation, "action": spaces.action})
    return {f"the shape of {path}": str(spec.shape) for path, spec in fields}


def check_same(source: object, ours: dict[str, str], theirs: dict[str, str], where: str) -> None:
    if found := differences(ours, theirs, where):
        raise other_spaces(source, "; ".join(found[:6]))


def other_spaces(source: object, found: str) -> ConfigError:
    return ConfigError(f"{source} has other spaces than this env: {found}. Use data of the same env and wrappers.")
