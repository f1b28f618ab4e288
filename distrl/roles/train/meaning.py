"""The settings that decide what a policy's weights mean. With other values, the same weights act differently."""

import re
from pathlib import Path

from distrl.config.build import ALGORITHM_KEYS
from distrl.config.history import FlatSettings, arguments_of, flat_settings, setting_differences, stored_bindings
from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.core.compare import Difference
from distrl.core.settings import as_text, name_of
from distrl.learning import Neural
from distrl.networks.trunk import choose_encoders
from distrl.saving.checkpoints import Checkpoint

_IN_ARGUMENTS = re.compile(r"\.\w*(activation|normali[sz]e_obs|preprocessing)\w*$")
_IF_SET = ("critic_only", "bounded_mean")
_IN_OLD_CONFIGS = re.compile(r"\.\w*(activation\w*|observation_statistics)$|^(CNN|Attention|KerasEncoder)\b")


def meaning_of(run_spec: RunSpec, spec: PolicySpec) -> FlatSettings:
    algorithm, found = spec.algorithm, {}
    # What these do is up to the user's code, so only the names of their arguments can tell.
    if getattr(algorithm, "agent", None) or spec.policy.needs_tensorflow:
        arguments = arguments_of(run_spec.config.bindings.values(), ALGORITHM_KEYS)
        found = {key: text for key, text in arguments.items() if _IN_ARGUMENTS.search(key)}
    if isinstance(algorithm, Neural):
        encoders = choose_encoders(spec.policy.spaces.observation, algorithm.encoders)
        values = {
            "activation": algorithm.activation,
            # Running statistics can be fixed later, or the other way round.
            "normalize_observations": "off" if algorithm.normalize_observations in ("off", False) else "on",
            "observation_statistics": algorithm.observation_statistics or None,
            **{f"encoders[{path!r}]": encoder for path, encoder in encoders.items()},
            **{name: value for name in _IF_SET if (value := getattr(algorithm, name, None))},
        }
        found |= {f"{name_of(algorithm)}.{name}": as_text(value) for name, value in values.items()}
    return found


def changed_meaning(run_spec: RunSpec, blank: Checkpoint, stored: Checkpoint, path: Path) -> list[Difference]:
    """`path` is the stored checkpoint, or a folder that it is in."""
    if stored.meaning is not None:
        return setting_differences(blank.meaning or {}, stored.meaning)
    # Format 1 does not say, but the config of its run does, where that has one algorithm.
    root = next((folder for folder in (path, *path.parents[:4]) if (folder / "config.gin").is_file()), path)
    ours, theirs = (flat_settings(side) for side in (run_spec.full_config().bindings.values(), stored_bindings(root)))
    if not theirs or any(side.get("Policies.algorithms", "None") not in ("None", "{}") for side in (ours, theirs)):
        return []
    shared = ours.keys() & theirs.keys()
    return [one for one in setting_differences(ours, theirs) if one.key in shared and _IN_OLD_CONFIGS.search(one.key)]
