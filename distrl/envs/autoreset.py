"""Tells from its behaviour when a vector env resets: on the step that ends an episode, or on the next."""

import numpy as np
from gymnasium.vector import AutoresetMode

from distrl.core import nests
from distrl.core.nests import Nest

SAMPLES = 128  # Of each kind of observation.
_MOST_ENTRIES = 4096  # That are kept of each field of an observation.
_ENOUGH_LENGTHS, _FEW_LENGTHS = 32, 3
_MARGIN = 4.0  # In standard errors.


class AutoresetDetector:
    """Finds a vector env's autoreset mode from two kinds of evidence that do not depend on the task.

    An env's first observations come either with the end of an episode, or a step later. And if all episodes are equally
    long, a reset that takes a step makes each later one seem a step longer than the first.
    """

    def __init__(self, resets: list[Nest]) -> None:
        """`resets` are batches of observations from `reset()`."""
        self._firsts = np.concatenate([_rows(batch, slice(SAMPLES)) for batch in resets])
        self._at_ends = self._after_ends = self._firsts[:0]
        self._first_lengths: set[int] = set()
        self._later_lengths: list[int] = []
        self._acts_after_ends = False
        self._judged = 0
        self.verdict: AutoresetMode | None = None  # DISABLED stands for an env that never resets.

    @property
    def is_done(self) -> bool:
        has_seen_enough = len(self._after_ends) >= SAMPLES and len(self._later_lengths) >= _ENOUGH_LENGTHS
        return self.verdict is not None or has_seen_enough

    def begin(self, size: int) -> None:
        """Starts counting episodes anew. Call it after each `reset()`."""
        self._steps = np.zeros(size, int)
        self._has_ended = np.zeros(size, bool)

    def add(self, observation: Nest, reward: np.ndarray, ended: np.ndarray) -> None:
        """Takes the result of one `step()`."""
        self._steps += 1
        follows_end = self._has_ended & (self._steps == 1)
        if not (ended.any() or follows_end.any()):
            return
        self._at_ends = _with_rows(self._at_ends, observation, ended)
        self._after_ends = _with_rows(self._after_ends, observation, follows_end)
        self._acts_after_ends |= bool(reward[follows_end].any() or ended[follows_end].any())
        self._first_lengths.update(self._steps[ended & ~self._has_ended].tolist())
        self._later_lengths += self._steps[ended & self._has_ended].tolist()
        self._steps[ended], self._has_ended[ended] = 0, True
        count = len(self._after_ends) + len(self._later_lengths)
        if count > 1.5 * self._judged or self.is_done:
            self._judged = count
            self.verdict = self._by_observations() or self._by_lengths(_ENOUGH_LENGTHS)

    def best_guess(self) -> AutoresetMode:
        """Returns the verdict, or else what weaker signs suggest. Without any, that is gymnasium's default."""
        if mode := self.verdict or self._by_lengths(_FEW_LENGTHS):
            return mode
        starts_at_ends = _distance(self._at_ends, self._firsts) == 0 < _distance(self._after_ends, self._firsts)
        return AutoresetMode.SAME_STEP if starts_at_ends or self._acts_after_ends else AutoresetMode.NEXT_STEP

    def _by_observations(self) -> AutoresetMode | None:
        """Returns the mode whose first observations are clearly more like those of `reset()`."""
        count = len(self._after_ends)
        lead = _distance(self._after_ends, self._firsts) - _distance(self._at_ends[:count], self._firsts)
        if abs(lead) < _MARGIN:
            return None
        return AutoresetMode.SAME_STEP if lead > 0 else AutoresetMode.NEXT_STEP

    def _by_lengths(self, least: int) -> AutoresetMode | None:
        """Returns the mode that the episodes' lengths show, if `least` of them are all equal."""
        if len(self._later_lengths) < least or len(set(self._later_lengths)) > 1:
            return None
        later = self._later_lengths[0]
        if later == 1 < min(self._first_lengths):
            return AutoresetMode.DISABLED
        if self._first_lengths == {later}:
            return AutoresetMode.SAME_STEP
        return AutoresetMode.NEXT_STEP if self._first_lengths == {later - 1} else None


def _rows(observation: Nest, envs: np.ndarray | slice) -> np.ndarray:
    """Returns the observations of some envs as `[envs, entries]`."""
    fields = [leaf.reshape(len(leaf), -1) for leaf in nests.leaves(observation)]
    return np.hstack([field[envs, :: field.shape[1] // _MOST_ENTRIES + 1] for field in fields]).astype(float)


def _with_rows(rows: np.ndarray, observation: Nest, envs: np.ndarray) -> np.ndarray:
    return rows if len(rows) >= SAMPLES else np.concatenate([rows, _rows(observation, envs)])[:SAMPLES]


def _distance(sample: np.ndarray, firsts: np.ndarray) -> float:
    """Returns by how many standard errors two samples of `[rows, entries]` differ most, in a mean or a spread."""
    if not len(sample):
        return 0.0
    centre = np.median(firsts, 0)

    def features(rows: np.ndarray) -> np.ndarray:
        spread = np.abs(rows - centre)
        return np.hstack([rows - centre, spread, spread.sum(1, keepdims=True)])

    ours, theirs = features(sample), features(firsts)
    half_gap = np.abs(ours.mean(0) - theirs.mean(0)) / 2
    deviation = np.sqrt((ours.var(0) + theirs.var(0)) / 2 + half_gap**2)  # Of both samples, with equal weight.
    correlation = half_gap / np.where(deviation > 0, deviation, 1)
    return float(correlation.max() * np.sqrt(2 * min(len(sample), len(firsts))))
