"""Finds the columns of a table that hold each field of a step."""

import re
from collections.abc import Mapping, Sequence

from distrl.core.errors import ConfigError, did_you_mean

OBSERVATION, NEXT, ACTION, REWARD = "observation", "next_observation", "action", "reward"
TERMINATED, TRUNCATED, EPISODE = "terminated", "truncated", "episode"
# The names of each field's columns. The later ones are D4RL's, Minari's, RLDS's and LeRobot's.
_NAMES = {
    OBSERVATION: ("observation", "observations", "obs"),
    NEXT: ("next_observation", "next_observations", "next_obs"),
    ACTION: ("action", "actions"),
    REWARD: ("reward", "rewards", "next/reward"),
    TERMINATED: ("terminated", "terminal", "terminals", "terminations", "is_terminal"),
    TRUNCATED: ("truncated", "timeout", "timeouts", "truncations"),
    EPISODE: ("episode", "episodes", "episode_id", "episode_index"),
}
_NESTED = (OBSERVATION, NEXT, ACTION)
_EITHER_END = ("done", "dones", "next/done")
_SETTING = "Experiment.dataset_columns"

Given = Mapping[str, str | Sequence[str]]  # As in `Experiment.dataset_columns`.
Columns = dict[str, list[str]]  # By the path of a field, such as `action` or `observation/arm`.


def plain(name: str) -> str:
    """Returns a name in a form that ignores letter case and spaces, with slashes between its parts."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower()).replace(".", "/")


def field_of(path: str) -> str:
    return path.partition("/")[0]


def is_header(names: Sequence[str], given: Given) -> bool:
    """Returns whether a line with these cells names a column of the action."""
    mapped = {plain(name) for path, value in given.items() if field_of(path) == ACTION for name in _listed(value)}
    return bool(mapped.intersection(map(plain, names)) if mapped else _by_default(ACTION, names))


def find_columns(table: str, names: Sequence[str], given: Given, needs_rewards: bool) -> Columns:
    """Returns the columns of each field that the `table` has. Raises `ConfigError` if it lacks one that is needed."""
    for path in given:
        if field_of(path) not in _NAMES or ("/" in path and field_of(path) not in _NESTED):
            hint = did_you_mean(path, _NAMES) or f" Use {', '.join(_NAMES)}."
            raise ConfigError(f"{_SETTING} has {path!r}, which is no field of a step.{hint}")
    found = {path: [_named(table, name, names) for name in _listed(value)] for path, value in given.items()}
    mapped = set(map(field_of, given))
    for field in (field for field in _NAMES if field not in mapped):
        if field == NEXT and OBSERVATION in mapped:  # The default ones may be others, or in another order.
            found |= _next_of(found, names)
        else:
            found |= {path: _in_order(table, path, numbered) for path, numbered in _by_default(field, names).items()}
    settled = set(map(field_of, found))  # The fields that were found, or left out on purpose.
    found = {path: columns for path, columns in found.items() if columns}

    for field in (OBSERVATION, ACTION, *[REWARD] * needs_rewards):
        if field not in map(field_of, found):
            fix = f"Rename it, or map it: {_SETTING} = {{{field!r}: ['COLUMN', ...]}}."
            raise ConfigError(f"{table} has no column {field!r}, but only {listing(names)}. {fix}")
    ambiguous = [name for name in names if plain(name) in _EITHER_END]
    if needs_rewards and ambiguous and TERMINATED not in settled and ambiguous[:1] != found.get(TRUNCATED):
        raise ConfigError(
            f"{table} has the column {ambiguous[0]!r}, which may mean that the task has ended, or only that time ran "
            f"out. Say which: {_SETTING} = {{'terminated': {ambiguous[0]!r}}}, or the same with 'truncated'."
        )
    if needs_rewards and settled.isdisjoint((EPISODE, TERMINATED, TRUNCATED, NEXT)):
        raise ConfigError(
            f"{table} has no column 'episode', 'terminated' or 'truncated', but only {listing(names)}. Map one in "
            f"{_SETTING}. If each file is one unbroken episode, say so there with {{'episode': []}}."
        )
    for name in (name for columns in found.values() for name in columns if names.count(name) > 1):
        raise ConfigError(f"{table} has the column {name!r} twice. Rename one.")
    return found


def _listed(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def listing(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:30])) + ", ..." * (len(names) > 30)


def _named(table: str, name: str, names: Sequence[str]) -> str:
    """Returns the column that a setting means by `name`."""
    alike = [name] if name in names else [other for other in names if plain(other) == plain(name)]
    if len(alike) > 1:
        raise ConfigError(f"{table} has the columns {listing(alike)}, and {name!r} could be either. Rename one.")
    if not alike:
        hint = did_you_mean(name, names) or f" It has {listing(names)}."
        raise ConfigError(f"{table} has no column {name!r}, which {_SETTING} names.{hint}")
    return alike[0]


def _next_of(found: Columns, names: Sequence[str]) -> Columns:
    """Returns the next observation's columns, if each of the observation's has one named `next_` and its name."""
    by_plain = {plain(name): name for name in names}
    paths = {f"next_{path}": columns for path, columns in found.items() if field_of(path) == OBSERVATION}
    wanted = {path: [f"next_{plain(name)}" for name in columns] for path, columns in paths.items()}
    if not all(name in by_plain for columns in wanted.values() for name in columns):
        return {}
    return {path: [by_plain[name] for name in columns] for path, columns in wanted.items()}


def _by_default(field: str, names: Sequence[str]) -> dict[str, list[tuple[int, str]]]:
    """Returns the columns that are named after a field, by path. Each has its number, or -1 if it has none."""
    for stem in _NAMES[field]:
        rest = r"(/.+?)??(?:[_\[](\d+)\]?)?" if field in _NESTED else "()()"
        found: dict[str, list[tuple[int, str]]] = {}
        for name in names:
            if match := re.fullmatch(stem + rest, re.sub(rf"^{stem}(?=\d)", f"{stem}_", plain(name))):
                found.setdefault(field + (match[1] or ""), []).append((int(match[2] or -1), name))
        if found:
            return found
    return {}


def _in_order(table: str, path: str, numbered: list[tuple[int, str]]) -> list[str]:
    """Returns the columns by their numbers, which must count up from 0 or 1."""
    numbers, columns = zip(*sorted(numbered), strict=True)
    first = min(numbers[0], 1)
    fix = f"Name the columns that you mean: {_SETTING} = {{{path!r}: ['COLUMN', ...]}}."
    if len(set(numbers)) < len(numbers) or (first < 0 and len(numbers) > 1):
        raise ConfigError(f"{table} has the columns {listing(columns)}, which clash. {fix}")
    for expected, number in enumerate(numbers, first):
        if number != expected:
            raise ConfigError(f"{table} has no column '{path}_{expected}', but {listing(columns)}. Add it. {fix}")
    return list(columns)
