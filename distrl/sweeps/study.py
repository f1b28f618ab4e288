"""A sweep's trials in Optuna's storage, which several machines may share."""

import contextlib
import importlib
import itertools
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrl.core import files
from distrl.core.errors import ConfigError, differences, missing_module
from distrl.sweeps.space import MOST_TRIALS, Between, Space, Values, grid_size, labels

FORMAT = 1
_USUAL_TRIALS = 20


def import_optuna() -> Any:
    try:
        return importlib.import_module("optuna")
    except ImportError as error:
        raise missing_module("A sweep", error) from None


class Study:
    """`about` is what makes it the same sweep, besides the space. Any thread may claim trials."""

    def __init__(
        self, root: Path, storage: str | None, space: Space, trials: int | None, about: dict[str, Any], seed: int
    ) -> None:
        self._root, self._space, self._lock = root, space, threading.Lock()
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
        """Those that have begun, without a grid's points that two machines took at once."""
        begun = [trial for trial in self._study.get_trials(deepcopy=False) if "owner" in trial.user_attrs]
        return [trial for trial in begun if "twin" not in trial.user_attrs]

    def values(self, trial: Any) -> Values:
        parts = self._space.items()
        return {
            name: trial.params[name] if isinstance(x, Between) else x[labels(x).index(trial.params[name])]
            for name, x in parts
        }

    def folder(self, trial: Any) -> Path:
        return self._root / f"trial-{trial.number:03d}"

    def is_here(self, trial: Any) -> bool:
        return bool(trial.user_attrs["owner"] == self._owner)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Any | None]:
        """One that was begun in this folder and that nobody is running, or else a new one, or else None."""
        with contextlib.ExitStack() as stack:
            with self._lock, files.in_turn(self._root):
                trial = self._left_unfinished(stack)
                if not trial and (trial := self._new()):
                    stack.enter_context(files.exclusive(self.folder(trial), "sweep"))
            yield trial

    def tell(self, trial: Any, outcome: str, score: float | None = None) -> None:
        states = self._optuna.trial.TrialState
        trial.set_user_attr("outcome", outcome)
        self._study.tell(trial, score, {"finished": states.COMPLETE, "pruned": states.PRUNED}.get(outcome, states.FAIL))

    def _left_unfinished(self, stack: contextlib.ExitStack) -> Any | None:
        for trial in self.trials():
            if not trial.state.is_finished() and self.is_here(trial):
                with contextlib.suppress(ConfigError):
                    stack.enter_context(files.exclusive(self.folder(trial), "sweep"))
                    return self._optuna.Trial(self._study, trial._trial_id)  # It has no public way to go on with one.
        return None

    def _new(self) -> Any | None:
        while len(begun := self.trials()) < self.size:
            if self.is_grid:
                taken = {tuple(trial.params[name] for name in self._space) for trial in begun}
                points = itertools.product(*(one.choices for one in self._distributions.values()))
                self._study.enqueue_trial(
                    dict(zip(self._space, next(x for x in points if x not in taken), strict=True))
                )
            trial = self._study.ask(self._distributions)
            trial.set_user_attr("owner", self._owner)
            if not (self.is_grid and any(x.params == trial.params and x.number < trial.number for x in self.trials())):
                return trial
            trial.set_user_attr("twin", True)
            self.tell(trial, "twin")
        return None

    def _check_is_same(self, ours: dict[str, Any]) -> None:
        theirs = self._study.user_attrs.get("distrl")
        if not theirs:
            self._study.set_user_attr("distrl", ours)
        elif found := differences(ours, theirs, "there"):
            raise ConfigError(
                f"The sweep {self._study.study_name!r} began with other settings: {'; '.join(found[:6])}. Nothing was "
                "changed. Go back to those, or choose another --root_dir."
            )


def _opened(optuna: Any, root: Path, storage: str | None) -> Any:
    """In a shared storage, the study has the name of the folder."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        place = storage or optuna.storages.JournalStorage(
            optuna.storages.journal.JournalFileBackend(str(root / "study.log"))
        )
        name, pruner = root.absolute().name if storage else "sweep", optuna.pruners.MedianPruner(n_startup_trials=3)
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
    """It tells this folder's trials from those of other machines."""
    path = root / ".owner"
    try:
        with files.in_turn(root):
            if not path.exists():
                files.write_text(path, secrets.token_hex(8))
        return path.read_text()
    except OSError as error:
        raise ConfigError(f"Cannot write to {root}: {error.strerror}. Choose another --root_dir.") from None
