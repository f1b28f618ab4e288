"""The checkpoints that a policy may begin from: its own newest one, or the one that `Policies.start_from` names."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distrl.config.run_spec import RunSpec
from distrl.core.compare import Difference, differences, in_words
from distrl.core.errors import ConfigError, OtherSetup
from distrl.core.fields import unsized
from distrl.core.specs import Spaces, flat_spaces
from distrl.learning.training import with_prefix
from distrl.roles.train.meaning import changed_meaning
from distrl.roles.train.offline_start import can_take_actor, settings_needed, with_actor
from distrl.saving import checkpoints
from distrl.saving.checkpoints import Checkpoint, Checkpoints
from distrl.saving.migrations import upgraded
from distrl.system.files import local_path

_SHAPE_OF = "the shape of "


def resumable(run_spec: RunSpec, store: Checkpoints, blank: Checkpoint) -> Checkpoint | None:
    """The newest whole checkpoint. It must be of the same setup as `blank`."""
    damaged: list[Path] = []
    if not (checkpoint := store.latest(damaged.append)):
        return None
    checkpoint = upgraded(checkpoint, blank)
    # Two envs can have the same spaces, and a run on one must not pass for a run on the other.
    ours = _describe(blank) | {"Experiment.env": blank.env}
    theirs = _describe(checkpoint) | {"Experiment.env": checkpoint.env or blank.env}
    changed = changed_meaning(run_spec, blank, checkpoint, store.folder)
    if found := in_words(_causes(changed, ours, theirs), "in the checkpoint"):
        raise OtherSetup(
            f"The checkpoints in {store.folder} are from another setup: {found}. "
            "Nothing was changed. Go back to the earlier settings, or choose another --root_dir."
        )
    for path in damaged:
        path.rename(path.with_suffix(".damaged"))
    return checkpoint


def borrowed(run_spec: RunSpec, origin: str, name: str, blank: Checkpoint) -> Checkpoint | None:
    """What `start_from` gives the policy `name`, or None for fresh weights. The env may differ, but not its spaces."""
    if re.fullmatch(r"fresh(-\w+)?", origin):
        return None
    path = local_path(origin, "Policies.start_from")
    start = f"Policies.start_from gives {name!r} the checkpoint at {origin}"
    if path.is_file():
        checkpoint: Checkpoint | None = checkpoints.read(path)
    elif saved := checkpoints.saved_policies(path):
        choice = next((candidate for candidate in (name, blank.base) if candidate in saved), None)
        try:
            checkpoint = Checkpoints(path, choice or checkpoints.default_policy(path)).latest()
        except ConfigError as error:
            raise ConfigError(f"{start}. {error} Add train/checkpoints/<policy> to the path.") from None
    else:
        checkpoint = Checkpoints.at(path).latest()
    if checkpoint is None:
        raise ConfigError(f"{start}, but the learner finds none there. Give a run's folder, a .npz file, or 'fresh'.")
    spec = run_spec.policies[name]
    if can_take_actor(spec.policy, checkpoint) and _spaces_of(checkpoint) == _spaces_of(blank):
        if needed := settings_needed(spec, blank, checkpoint):
            raise ConfigError("\n".join([f"{start}, whose actor needs these settings here:", *needed]))
        checkpoint = with_actor(blank, spec.policy, checkpoint)
    checkpoint = upgraded(checkpoint, blank)
    changed = changed_meaning(run_spec, blank, checkpoint, path)
    if found := in_words(_causes(changed, _describe(blank), _describe(checkpoint)), "there"):
        raise ConfigError(
            f"{start}, which does not fit: {found}. "
            "Give the policy that run's algorithm and networks, through Policies.algorithms."
        )
    return checkpoint


def set_aside(store: Checkpoints, paths: Sequence[Path] = ()) -> Path:
    """Moves the best checkpoint to a new folder, copies `paths` there, and returns the folder."""
    folder = next(path for n in itertools.count(1) if not (path := store.folder / f"replaced-{n}").exists())
    folder.mkdir()
    for path in paths:
        (folder / path.name).write_bytes(path.read_bytes())  # The policy must never be without a checkpoint.
    if store.best.exists():
        store.best.rename(folder / store.best.name)
    return folder


def _causes(changed: list[Difference], ours: dict[str, Any], theirs: dict[str, Any]) -> list[Difference]:
    """Another algorithm or other spaces explain any change of meaning. That in turn may explain the shapes."""
    found = differences(ours, theirs)
    is_only_shapes = all(one.key.startswith(_SHAPE_OF) for one in found)
    return changed + found if is_only_shapes else found


def _describe(checkpoint: Checkpoint) -> dict[str, Any]:
    # Fixed observation statistics are among the weights only.
    arrays = checkpoint.state | with_prefix(checkpoint.weights, "observation")
    shapes = {_SHAPE_OF + name: str(array.shape) for name, array in arrays.items()}
    return {"Experiment.algorithm": checkpoint.algorithm} | _spaces_of(checkpoint) | shapes


def _spaces_of(checkpoint: Checkpoint) -> dict[str, Any]:
    spaces = Spaces.from_json(checkpoint.spaces)
    return flat_spaces(Spaces(unsized(spaces.observation), spaces.action))
