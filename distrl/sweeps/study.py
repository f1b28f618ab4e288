"""A sweep's trials in Optuna's storage, which several machines may share."""

import collections
import contextlib
import enum
import importlib
import itertools
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrl.config.history import setting_differences
from distrl.core.compare import in_words
from distrl.core.errors import ConfigError, OtherSetup, missing_module
from distrl.sweeps.space import MOST_TRIALS, Between, Space, Values, grid_size, labels
from distrl.system import files

FORMAT = 1
_USUAL_TRIALS = 20
_ATTEMPTS = 2  # At a trial that fails, in one call.


class Outcome(str, enum.Enum):
    """How a trial has ended, in the order of the ranking."""

    FINISHED = "finished"
    PARTIAL = "partial"  # Only some of its seeds gave the metric.
    PRUNED = "pruned"
    UNFINISHED = "unfinished"
    OVER_LIMITS = "over its limits"  # The final policy of a seed breaks `Experiment.constraints`.
    NO_METRIC = "no metric"
    UNTRAINED = "untrained"
    DIVERGED = "diverged"
    FAILED = "failed"


def outcome_of(trial: Any) -> Outcome:
    return Outcome(trial.user_attrs.get("outcome", Outcome.UNFINISHED))


def scores_of(trial: Any) -> list[float]:
    """Returns the scores of the seeds that gave the metric. The stored list has None for the others."""
    return [score for score in trial.user_attrs.get("scores", []) if score is not None]


def number_of(trial: Any) -> int:
    """Returns a trial's number. Optuna cannot reopen a trial, so a retry is a new one that uses the first's number."""
    return int(trial.user_attrs.get("retry_of", trial.number))


def import_optuna() -> Any:
    try:
        return importlib.import_module("optuna")
    except ImportError as error:
        raise missing_module("A sweep", error) from None


class Study:
    """Hands out a sweep's trials to any thread, and stores their outcomes.

    `about` has the settings that must stay the same for the sweep to resume, besides the space.
    """

    def __init__(
        self, root: Path, storage: str | None, space: Space, trials: int | None, about: dict[str, Any], seed: int
    ) -> None:
        self._root = root
        self._space = space
        self._metric = about.get("metric")
        self._lock = threading.Lock()
        self._failures = collections.Counter[int]()  # By trial, in this call.
        self.is_grid = grid_size(space) <= (trials or MOST_TRIALS)
        if not (trials or self.is_grid or any(isinstance(part, Between) for part in space.values())):
            raise ConfigError(
                f"The grid has {grid_size(space):,} trials, but may have {MOST_TRIALS:,}. Set trials, to search it."
            )
        self.size = int(grid_size(space)) if self.is_grid else trials or _USUAL_TRIALS
        optuna = self._optuna = import_optuna()
        self._distributions = {name: _distribution(optuna, part) for name, part in space.items()}
        self._owner = _owner_of(root)
        self._study = _opened(optuna, root, storage)
        self._check_is_same({name: str(x) for name, x in self._distributions.items()} | about | {"format": FORMAT})
        # A restart or another machine must not draw the same points again.
        self._study.sampler = optuna.samplers.TPESampler(
            seed=None if storage else seed + len(self.trials()), constant_liar=True
        )

    def trials(self) -> list[Any]:
        """Returns the latest attempt at each trial. Of a grid's point that two machines took at once, one counts."""
        begun = [trial for trial in self._study.get_trials(deepcopy=False) if "owner" in trial.user_attrs]
        return list({number_of(trial): trial for trial in begun if "twin" not in trial.user_attrs}.values())

    def values(self, trial: Any) -> Values:
        """Returns a trial's value for each varied setting."""
        parts = self._space.items()
        return {
            name: trial.params[name] if isinstance(x, Between) else x[labels(x).index(trial.params[name])]
            for name, x in parts
        }

    def folder(self, trial: Any) -> Path:
        return self._root / f"trial-{number_of(trial):03d}"

    def is_here(self, trial: Any) -> bool:
        """Returns whether a trial runs in this folder, and not on another machine."""
        return bool(trial.user_attrs["owner"] == self._owner)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Any | None]:
        """Yields a trial to run: an unfinished one of this folder, a new one, or one to try again. Or else None."""
        with contextlib.ExitStack() as stack:
            with self._lock, files.briefly_locked(self._root):
                trial = self._claim_unfinished(stack)
                if not trial and (trial := self._start_new()):
                    stack.enter_context(files.exclusive(self.folder(trial), "sweep"))
                if not trial and self._add_retry():
                    trial = self._claim_unfinished(stack)
            yield trial

    def tell(self, trial: Any, outcome: Outcome, score: float | None = None) -> None:
        """Stores a trial's outcome. A search avoids a pruned trial's settings, but not a failed one's."""
        outcome = Outcome(outcome)
        states = self._optuna.trial.TrialState
        state = {Outcome.FINISHED: states.COMPLETE, Outcome.FAILED: states.FAIL}.get(outcome, states.PRUNED)
        self._failures[number_of(trial)] += outcome is Outcome.FAILED
        trial.set_user_attr("metric", self._metric)
        trial.set_user_attr("outcome", outcome.value)
        self._study.tell(trial, score, state)

    def _add_retry(self) -> bool:
        """Adds an attempt at a trial that has failed, or that lacked another metric. Returns whether there was one."""
        for trial in sorted(self.trials(), key=lambda trial: self._failures[number_of(trial)]):
            outcome = outcome_of(trial)
            known = trial.user_attrs
            may_have_it = outcome is Outcome.NO_METRIC and known["metric"] != self._metric
            may_work = outcome is Outcome.FAILED and self._failures[number_of(trial)] < _ATTEMPTS
            if trial.state.is_finished() and (may_have_it or may_work):
                scores = known.get("scores", []) if self.is_here(trial) else []
                attempt = self._optuna.trial.create_trial(
                    state=self._optuna.trial.TrialState.RUNNING,
                    params=trial.params,
                    distributions=trial.distributions,
                    intermediate_values=trial.intermediate_values,
                    user_attrs={"owner": self._owner, "retry_of": number_of(trial), "scores": scores},
                )
                self._study.add_trial(attempt)
                return True
        return False

    def _claim_unfinished(self, stack: contextlib.ExitStack) -> Any | None:
        """Locks and returns a trial of this folder that was begun, and that nobody is running."""
        for trial in self.trials():
            if not trial.state.is_finished() and self.is_here(trial):
                with contextlib.suppress(ConfigError):
                    stack.enter_context(files.exclusive(self.folder(trial), "sweep"))
                    return self._optuna.Trial(self._study, trial._trial_id)  # It has no public way to go on with one.
        return None

    def _start_new(self) -> Any | None:
        """Returns a new trial, or None if all have begun."""
        while len(begun := self.trials()) < self.size:
            if self.is_grid:
                taken = {tuple(trial.params[name] for name in self._space) for trial in begun}
                points = itertools.product(*(one.choices for one in self._distributions.values()))
                point = next(point for point in points if point not in taken)
                self._study.enqueue_trial(dict(zip(self._space, point, strict=True)))
            trial = self._study.ask(self._distributions)
            trial.set_user_attr("owner", self._owner)
            if not (self.is_grid and any(x.params == trial.params and x.number < trial.number for x in self.trials())):
                return trial
            trial.set_user_attr("twin", True)
            self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
        return None

    def _check_is_same(self, ours: dict[str, Any]) -> None:
        """Refuses settings other than the sweep began with. A misspelt metric may change until a trial has a score."""
        theirs = self._study.user_attrs.get("distrl") or ours
        if self._metric and not any(map(scores_of, self.trials())):
            theirs = theirs | {"metric": self._metric}
        if found := setting_differences(ours, theirs, is_strict=True):
            words = in_words(found, "there")
            raise OtherSetup(
                f"The sweep {self._study.study_name!r} began with other settings: {words}. Nothing was "
                "changed. Go back to those, or choose another --root_dir."
            )
        self._study.set_user_attr("distrl", ours)


def _opened(optuna: Any, root: Path, storage: str | None) -> Any:
    """Opens or makes the Optuna study. In a shared storage, it has the name of the folder."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        place = storage or optuna.storages.JournalStorage(
            optuna.storages.journal.JournalFileBackend(str(root / "study.log"))
        )
        name = root.absolute().name if storage else "sweep"
        pruner = optuna.pruners.MedianPruner(n_startup_trials=3)
        return optuna.create_study(
            storage=place, study_name=name, direction="maximize", pruner=pruner, load_if_exists=True
        )
    except Exception as error:  # Each database driver has errors of its own.
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ConfigError(
            f"Cannot open the sweep's storage: {cause}. It takes a URL such as postgresql://HOST/DATABASE."
        ) from None


def _distribution(optuna: Any, part: Any) -> Any:
    if not isinstance(part, Between):
        return optuna.distributions.CategoricalDistribution(labels(part))
    is_whole = isinstance(part.low, int) and isinstance(part.high, int)
    kind = optuna.distributions.IntDistribution if is_whole else optuna.distributions.FloatDistribution
    return kind(part.low, part.high, log=part.is_log)


def _owner_of(root: Path) -> str:
    """Returns the folder's random id, which tells its trials from those of other machines."""
    path = root / ".owner"
    try:
        with files.briefly_locked(root):
            if not path.exists():
                files.write_text(path, secrets.token_hex(8))
        return path.read_text()
    except OSError as error:
        raise ConfigError(f"Cannot write to {root}: {error.strerror}. Choose another --root_dir.") from None
