"""Which of a config's imports a process carries out. Each function returns the modules that it has left out.

The server and the learner leave out the env's. A light install leaves out those that need TensorFlow.
"""

import dataclasses
import re
import traceback
from collections.abc import Callable, Sequence

from distrl.config.gin_files import Binding, Import, Statement
from distrl.config.python_objects import MAIN_OF
from distrl.config.references import ENV_KEYS, ROOTS, WITHOUT_ENV, names_in, used_by, values_in
from distrl.config.registry import find_configurable, is_known
from distrl.core import pulse, scripts
from distrl.core.errors import ConfigError, Hung, NeedsTensorFlow
from distrl.core.lazy import import_tf_agents, is_whole_install
from distrl.engine.python import advice_on_imports

Importer = Callable[[Sequence[Statement]], list[str]]

_ENGINE_MODULES = re.compile(r"(tensorflow|tensorflow_probability|keras|tf_agents|reverb|gin\.tf)\b")


class NotInstalled(ConfigError):
    """A module that a config imports is missing, or one that it imports is."""


def import_all(statements: Sequence[Statement]) -> list[str]:
    return [statement.module for statement in _imports(statements) if not try_import(statement)]


def import_installed(statements: Sequence[Statement]) -> list[str]:
    """For a config whose roles will run in another image."""
    left_out = []
    for statement in _imports(statements):
        try:
            left_out += import_all([statement])
        except NotInstalled:
            left_out.append(statement.module)
    return left_out


def import_without_env(statements: Sequence[Statement]) -> list[str]:
    """Imports only what the algorithm and the runtime refer to."""
    return import_until_known(_names_without_env(statements), statements)


def import_until_known(names: set[str], statements: Sequence[Statement]) -> list[str]:
    """Imports one module after another, the likeliest first, until gin knows `names`.

    Gin cannot say which module has a name until it is imported.
    """
    bindings = [statement for statement in used_by(ENV_KEYS, statements) if isinstance(statement, Binding)]
    env_ids = {text.partition(":")[0] for text in values_in([binding.value for binding in bindings], str)}

    def rank(statement: Import) -> tuple[bool, bool]:
        is_of_env = statement.module in env_ids or _qualifies(statement.module, names_in(bindings))
        return not (statement.is_for_learner or _qualifies(statement.module, names)), is_of_env

    imports = _imports(statements)
    sure = [statement for statement in imports if _ENGINE_MODULES.match(statement.module)]
    left_out, failures = import_all(sure), []
    # Among equals the last goes first, since a config tends to begin with its env.
    for statement in sorted((one for one in reversed(imports) if one not in sure), key=rank):
        is_wanted = statement.is_for_learner or not all(map(is_known, names))
        try:
            if not (is_wanted and try_import(statement)):
                left_out.append(statement.module)
        except ConfigError as error:
            left_out.append(statement.module)
            failures.append(str(error))
    if failures and not all(map(is_known, names)):
        raise ConfigError("\n".join(failures))
    return left_out


def marked_for_learner(statements: Sequence[Statement]) -> list[Statement]:
    """Marks the imports that define what the learner needs. This process must have carried them out."""
    names = [name for name in _names_without_env(statements) if not name.startswith("%") and is_known(name)]
    homes = {getattr(find_configurable(name, "").wrapped, "__module__", None) for name in names}
    return [
        dataclasses.replace(one, is_for_learner=True) if isinstance(one, Import) and one.module in homes else one
        for one in statements
    ]


def _names_without_env(statements: Sequence[Statement]) -> set[str]:
    bindings = [statement for statement in statements if isinstance(statement, Binding)]
    keys = [b.key for b in bindings if b.owner.rpartition(".")[2] in ROOTS and b.parameter not in WITHOUT_ENV]
    return names_in(used_by(keys, statements))


def _qualifies(module: str, names: set[str]) -> bool:
    """Whether one of `names` is written with this module, as in `@nets.small`."""
    return any(f".{module}".endswith(f".{name.lstrip('%').rpartition('.')[0]}") for name in names)


def try_import(statement: Import) -> bool:
    """False if the module needs TensorFlow, and only the engine has that."""
    if _ENGINE_MODULES.match(statement.module) and not is_whole_install():
        return False
    try:
        if statement.module.partition(".")[0] == "tf_agents":
            import_tf_agents("agents")  # Quietly.
        with pulse.during(f"the import of {statement.module}"):
            scripts.import_module(statement.module)
    except NeedsTensorFlow:
        return False
    except ImportError as error:
        if _ENGINE_MODULES.match(error.name or "") and not is_whole_install():
            return False
        raise NotInstalled(
            f"{statement.origin}: cannot import {statement.module}: {error}. {advice_on_imports()}"
        ) from None
    except Hung:
        raise
    except (Exception, SystemExit):
        raise ConfigError(
            f"{statement.origin}: importing {statement.module} failed:\n{traceback.format_exc(-1)}"
        ) from None
    return True


def modules_named(statements: Sequence[Statement]) -> list[str]:
    """Those that a config imports, and those of the objects that were given from Python."""
    paths = [s.value for s in statements if isinstance(s, Binding) and s.key.endswith("python_object.path")]
    given = [str(path).removeprefix(MAIN_OF).partition(":")[0] for path in paths]
    return [*(statement.module for statement in _imports(statements)), *given]


def _imports(statements: Sequence[Statement]) -> list[Import]:
    return list({statement.module: statement for statement in statements if isinstance(statement, Import)}.values())
