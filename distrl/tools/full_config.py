"""A config with every default written out. Unlike gin's operative config, it needs no env and builds nothing."""

import inspect
from typing import Any

from distrl.config.bindings import Resolved
from distrl.config.gin_files import HEADER, Reference, is_literal
from distrl.config.references import values_in
from distrl.config.registry import find_configurable

# StockAgent passes this to its agent, so a binding would have no effect.
_PASSED = ("train_step_counter",)


def full_text(config: Resolved) -> str:
    """A block for each configurable in use: what the config sets, and then the defaults."""
    bindings = list(config.bindings.values())
    referred = [reference.name.rpartition("/")[2] for reference in values_in([b.value for b in bindings], Reference)]
    last = ["Policies", "Runtime"]
    owners = [owner for owner in ["Experiment", *referred, *(b.owner for b in bindings)] if owner not in last]
    blocks = [[HEADER + "# Edit this, and pass it as --gin_file. distrl's docs/reference.md explains each setting."]]
    blocks.append([f"import {module}" for module in config.imports])
    for owner in dict.fromkeys([*owners, *last]):
        lines = [f"{binding.key} = {binding.value!r}" for binding in bindings if binding.owner == owner]
        known = {} if owner in config.unknown else _defaults(owner)
        defaults = {f"{owner}.{name}": value for name, value in known.items()}
        unset = [f"{key} = {value!r}" for key, value in defaults.items() if key not in config.bindings]
        blocks.append([*lines, f"# Defaults of {owner}:", *unset] if unset else lines)
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _defaults(owner: str) -> dict[str, Any]:
    configurable = find_configurable(owner, owner)
    parameters = inspect.signature(configurable.wrapped).parameters
    allowed = set(configurable.allowlist or parameters) - {*(configurable.denylist or ()), *_PASSED}
    return {name: p.default for name, p in parameters.items() if name in allowed and is_literal(p.default)}
