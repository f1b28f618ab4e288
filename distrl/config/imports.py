"""Which of a config's imports a process carries out. Each function returns the modules that it has left out.

The server and the learner leave out the env's. A light install leaves out those that need TensorFlow.
"""

import re
import traceback
from collections.abc import Callable, Sequence

from distrl.config.gin_files import Binding, Import, Statement
from distrl.config.python_objects import MAIN_OF
from distrl.config.references import ROOTS, WITHOUT_ENV, names_in, used_by
from distrl.config.registry import is_known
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
    """Imports only what the algorithm and the runtime refer to.

    Gin cannot say which module has a name until it is imported. So those whose source defines one go first, and the
    rest are tried only for as long as a name is missing.
    """
    bindings = [statement for statement in statements if isinstance(statement, Binding)]
    keys = [b.key for b in bindings if b.owner.rpartition(".")[2] in ROOTS and b.parameter not in WITHOUT_ENV]
    needed = names_in(used_by(keys, statements))
    words = {name.rpartition(".")[2].lstrip("%") for name in needed if not is_known(name, on_demand=False)}
    sources = {statement: scripts.source_of(statement.module) for statement in _imports(statements)}
    defining = [s for s, text in sources.items() if any(_has(rf"(def|class)\s+{word}", text) for word in words)]
    # One of those may import another inside a function, by when the bindings would have been dropped.
    helping = [s for s in sources if any(_has(rf"(import|from)\s+{s.module}", sources[other]) for other in defining)]
    sure = [s for s in sources if s in defining or s in helping or _ENGINE_MODULES.match(s.module)]
    import_all(sure)
    others = [statement for statement in sources if statement not in sure]
    others.sort(
        key=lambda s: (not any(_has(word, sources[s]) for word in words), _has("gymnasium|pettingzoo", sources[s]))
    )
    left_out, failures = [], []
    for statement in others:
        try:
            if all(map(is_known, needed)) or not try_import(statement):
                left_out.append(statement.module)
        except ConfigError as error:
            left_out.append(statement.module)
            failures.append(error)
    if failures and not all(map(is_known, needed)):
        raise failures[0]
    return left_out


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


def _has(pattern: str, source: bytes) -> bool:
    return bool(re.search(rf"\b({pattern})\b".encode(), source))
