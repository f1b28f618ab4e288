"""What the statements of a config refer to."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from distrl.config.gin_files import Binding, Import, Macro, Reference, Statement

ROOTS = ("Experiment", "Runtime", "Policies")  # Everything that a run uses hangs from these.
# The fields of `Experiment` that only the roles with the env need, and what the others have in their place.
WITHOUT_ENV: dict[str, Any] = {"env": "elsewhere", "env_arguments": None, "wrappers": (), "eval_callback": None}
WITHOUT_ENV |= dict.fromkeys(("eval_env", "eval_env_arguments", "best_eval_env"))
ENV_KEYS = tuple(f"Experiment.{field}" for field in WITHOUT_ENV)


def used_by(keys: Sequence[str], statements: Sequence[Statement], helpers: Iterable[str] = ()) -> list[Statement]:
    """The imports, the bindings of `keys` and of `helpers`, and the bindings of everything that they refer to."""
    owners = {name.rpartition(".")[2] for name in helpers}
    scopes, wanted = {""}, set(keys)

    def is_used(binding: Binding) -> bool:
        is_referred_to = binding.owner.rpartition(".")[2] in owners and set(binding.scope.split("/")) <= scopes
        return binding.key in wanted or is_referred_to

    kept: list[Statement] = []
    while True:
        more = [statement for statement in statements if isinstance(statement, Import) or is_used(statement)]
        if len(more) == len(kept):
            return kept
        kept = more
        values = [statement.value for statement in kept if isinstance(statement, Binding)]
        wanted.update(macro.name for macro in values_in(values, Macro))
        for reference in values_in(values, Reference):
            owners.add(reference.owner)
            scopes.update(reference.name.split("/")[:-1])


def helpers_in(statements: Sequence[Statement]) -> set[str]:
    """The configurables that are bound and never referred to. An env or a network may call them."""
    bindings = [statement for statement in statements if isinstance(statement, Binding)]
    referred = {reference.owner for reference in values_in([binding.value for binding in bindings], Reference)}
    return {b.owner for b in bindings if b.parameter and b.owner.rpartition(".")[2] not in (*referred, *ROOTS)}


def values_in(value: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    map_values(lambda part: found.append(part) if isinstance(part, kind) else None, value)
    return found


def map_values(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {map_values(function, key): map_values(function, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_values(function, part) for part in value)
    return function(value)


def names_in(statements: Sequence[Statement]) -> set[str]:
    """The configurables that are bound or referred to, as written but for scopes, and the constants, with their %."""
    bindings = [statement for statement in statements if isinstance(statement, Binding)]
    values = [binding.value for binding in bindings]
    macros = {binding.key for binding in bindings if not binding.parameter}
    return (
        {binding.owner for binding in bindings if binding.parameter}
        | {reference.name.rpartition("/")[2] for reference in values_in(values, Reference)}
        | {repr(macro) for macro in values_in(values, Macro) if macro.name not in macros}
    )
