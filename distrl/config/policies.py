"""Builds an algorithm's policy in this process, or in the engine if only that has what it needs."""

import contextlib
from collections.abc import Sequence

from distrl.config import pickling
from distrl.config.bindings import clear_gin, resolve
from distrl.config.gin_files import Statement
from distrl.config.imports import import_without_env, modules_named
from distrl.config.python_objects import held_objects, hold
from distrl.config.references import helpers_in, used_by
from distrl.config.script import changes
from distrl.config.weights_room import refusing_sizes
from distrl.core.algorithm import Algorithm, Policy
from distrl.core.errors import NeedsTensorFlow
from distrl.core.lazy import is_forked_from_tensorflow, is_whole_install
from distrl.core.specs import Spaces
from distrl.engine.policy import EnginePolicy
from distrl.population.policies import best_match

ALGORITHM_KEYS = ("Experiment.algorithm", "Policies.algorithms")


def build_policy(algorithm: Algorithm, spaces: Spaces, base: str, statements: Sequence[Statement] | None) -> Policy:
    """`statements` are those that gave the policy `base` its algorithm, or None if that came from Python."""
    with contextlib.suppress(NeedsTensorFlow):
        with refusing_sizes(algorithm):
            policy = algorithm.policy(spaces)
        if (is_whole_install() and not is_forked_from_tensorflow()) or not policy.needs_tensorflow:
            return policy
    if statements is None:
        source, modules = pickling.for_engine(algorithm, [algorithm])
    else:
        held = held_objects(used_by(ALGORITHM_KEYS, statements))
        source, modules = pickling.for_engine((statements, base, held), [])[0], set(modules_named(statements))
    return EnginePolicy(pickling.dump((changes.current().for_engine(), source))[0], modules, spaces)


def algorithm_from(recipe: bytes) -> Algorithm:
    """In the engine. It may bind gin."""
    clear_gin()
    changed, source = pickling.load(recipe)
    with changes.install(changed).after():
        given = pickling.load(source)
    if isinstance(given, Algorithm):
        return given
    statements, base, held = given
    hold(held)
    if not changed.values:
        changes.install(changes.recorded(statements, with_digests=False))
    config = resolve(used_by(ALGORITHM_KEYS, statements, helpers_in(statements)), import_without_env)
    default, by_policy = config.bound(*ALGORITHM_KEYS)
    return best_match(by_policy, base) or default
