"""Compares two flat dicts of settings, spaces or shapes, and puts the differences into words."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

DIGEST_MARK = "<values>"  # In the key of a digest of a Python object. Earlier releases have not recorded those.

_QUOTED_TEXT_OR_POINT_ZERO = re.compile(r"""('[^']*'|"[^"]*")|(?<=\d)\.0\b""")


class Difference(NamedTuple):
    """A key that has another value on each side."""

    key: str
    ours: Any
    theirs: Any


def differences(
    ours: Mapping[str, Any],
    theirs: Mapping[str, Any],
    defaults: Mapping[str, str] | None = None,
    is_strict: bool = False,
) -> list[Difference]:
    """Returns the keys whose values differ, with both values.

    Without `defaults`, keys that only one side has are listed only if nothing else differs, since another algorithm
    or another space explains them.

    With `defaults`, a side that lacks a key has its default. A key that has no known default counts as the same,
    unless `is_strict`: a process cannot know the defaults of a module that it has not imported.
    """
    one_sided = sorted(ours.keys() ^ theirs.keys())
    found = [Difference(key, ours[key], theirs[key]) for key in ours if key in theirs]
    found = [one for one in found if not _are_equal(one.ours, one.theirs)]
    if defaults is None:
        return found or [Difference(key, ours.get(key, "absent"), theirs.get(key, "absent")) for key in one_sided]
    for key in one_sided:
        if DIGEST_MARK in key or not (is_strict or key in defaults):
            continue
        default = defaults.get(key, "not set")
        difference = Difference(key, ours.get(key, default), theirs.get(key, default))
        if not _are_equal(difference.ours, difference.theirs):
            found.append(difference)
    return sorted(found, key=lambda one: one.key)


def in_words(found: Sequence[Difference], where: str, most: int = 8) -> str:
    """Returns a phrase for each of the first `most` differences. `where` names their side, as "in the checkpoint"."""
    phrases = [f"{key} is {ours} here and {theirs} {where}" for key, ours, theirs in found[:most]]
    if len(found) > most:
        phrases.append(f"and {len(found) - most} more")
    return "; ".join(phrases)


def _are_equal(one: Any, other: Any) -> bool:
    """Returns whether two values are equal. In the text of a value, 1 is 1.0 at any depth."""
    if isinstance(one, str) and isinstance(other, str):
        return _QUOTED_TEXT_OR_POINT_ZERO.sub(r"\1", one) == _QUOTED_TEXT_OR_POINT_ZERO.sub(r"\1", other)
    return bool(one == other)
