"""What a function imports, reads and writes, by its instructions."""

import dis
import enum
import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType

_ENV_METHODS = {"__init__", "reset", "step", "render", "close"}
_MUTATORS = {"append", "extend", "add", "update", "setdefault", "pop", "clear"}
_NOISE = {"EXTENDED_ARG", "COPY", "DUP_TOP", "PUSH_NULL"}
_LOADS, _ATTRIBUTES = ("LOAD_GLOBAL", "LOAD_NAME"), ("LOAD_ATTR", "LOAD_METHOD")


class Access(enum.Enum):
    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    TRUTH = enum.auto()  # As in `if x` and `x is None`.


Step = tuple[Access, str]
Window = tuple[dis.Instruction, dis.Instruction, dis.Instruction]


def _windows(code: CodeType, needs: str = "") -> Iterator[Window]:
    """Yields each instruction with the next two, in nested functions too. It skips code without the one it `needs`."""
    if not needs or dis.opmap[needs] in code.co_code[::2]:
        steps = [step for step in dis.get_instructions(code) if step.opname not in _NOISE]
        yield from zip(steps, [*steps[1:], steps[-1]], [*steps[2:], steps[-1], steps[-1]], strict=False)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _windows(constant, needs)


def imports(function: FunctionType) -> Iterator[str]:
    """Yields the modules that a function imports when it is called, and the names that it takes from them."""
    package = function.__globals__.get("__package__")
    for level, names, step in _windows(function.__code__, "IMPORT_NAME"):
        if step.opname == "IMPORT_NAME" and (package or not level.argval):
            module = importlib.util.resolve_name("." * level.argval + step.argval, package)
            yield from (module, *(f"{module}.{name}" for name in names.argval or ()))


def globals_read(function: FunctionType) -> set[tuple[str, str]]:
    """Returns each global that a function reads, with the attribute that it takes from it at once, or ''."""
    windows = _windows(function.__code__)
    return {(x.argval, y.argval if y.opname in _ATTRIBUTES else "") for x, y, _ in windows if x.opname in _LOADS}


def accesses(code: CodeType) -> Iterator[tuple[str, list[Step]]]:
    """Yields each global that code reads, with what it takes from it at once, as in `config.args["pay"]`."""
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for index, one in enumerate(instructions):
        if one.opname in (*_LOADS, "LOAD_FROM_DICT_OR_GLOBALS"):
            yield one.argval, list(_steps(instructions, index + 1))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from accesses(constant)


def _steps(instructions: Sequence[dis.Instruction], index: int) -> Iterator[Step]:
    while index + 1 < len(instructions):
        one, after = instructions[index : index + 2]
        constant = one.argval if one.opname == "LOAD_CONST" else ...
        if one.opname in _ATTRIBUTES:
            yield Access.ATTRIBUTE, one.argval
            index += 1
        elif isinstance(constant, str) and after.opname == "BINARY_SUBSCR":
            yield Access.ITEM, constant
            index += 2
        else:
            if one.opname.startswith(("POP_JUMP", "TO_BOOL")) or (constant is None and after.opname == "IS_OP"):
                yield Access.TRUTH, ""
            return


def written_by_envs(functions: Iterable[FunctionType]) -> set[str]:
    """Returns the globals and class attributes that an env changes as it runs, such as a counter or a cache."""
    functions, called, written = list(functions), set(_ENV_METHODS), set[str]()
    while reached := [function for function in functions if function.__name__ in called]:
        functions = [function for function in functions if function not in reached]
        for function in reached:
            called.update(function.__code__.co_names)
            written.update(_written(function))
    return written


def _written(function: FunctionType) -> Iterator[str]:
    windows = list(_windows(function.__code__))
    # Those of `self.size = Env.size` and the like, which leave the class as it is.
    own = {second.argval for step, second, _ in windows if second.opname == "STORE_ATTR" and "FAST" in step.opname}
    stored = {step.argval for step, _, _ in windows if step.opname == "STORE_ATTR"} - own
    for step, second, third in windows:
        is_indexed = third.opname == "STORE_SUBSCR" and second.opname.startswith("LOAD_")
        is_mutated = (is_indexed and second.opname not in _ATTRIBUTES) or (
            second.opname in _ATTRIBUTES and second.argval in _MUTATORS
        )
        if step.opname == "STORE_GLOBAL" or (step.opname in _LOADS and is_mutated):
            yield step.argval
        elif step.opname in _LOADS and second.opname.endswith("_ATTR") and second.argval in stored:
            yield second.argval
