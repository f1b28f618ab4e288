"""Writes `docs/reference.md` and `docs/toolkit.md` from the docstrings, defaults and signatures in the source."""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType

import distrl
from distrl.config.gin.registry import SETTINGS
from distrl.core.settings import describe

DOCS = Path(__file__).parent
_LEFT_OUT = ("state", "load", "check")  # Every part of a learner has the first two, and all settings the third.
SETTINGS_INTRODUCTION = """# Settings

These are the classes that [Python](api.md) constructs and a [config](configuration.md) binds, besides
[wrappers](networks.md#wrappers) and [stock agents](tf-agents.md#configuring-an-agent). Lengths and periods count env
steps unless they say seconds. A setting that several algorithms share is described once, under their base class.
`distrl presets NAME` prints every default of one algorithm.
"""
TOOLKIT_INTRODUCTION = """# Toolkit

These are the names that [your own algorithm](adding-an-algorithm.md) or [network](networks.md) is written with. `B`
counts items, and `L` or `T` the steps of an item. `help()` shows more about each.
"""


def first_paragraph(thing: object) -> str:
    return " ".join(inspect.cleandoc(thing.__doc__ or "").split("\n\n")[0].split())


def documented(thing: object, heading: str) -> dict[str, str]:
    """Returns the entries under a heading of a docstring, such as `Attributes`, by name."""
    entries = inspect.cleandoc(thing.__doc__ or "").partition(f"{heading}:")[2].split("\n\n")[0]
    found = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", entries, re.MULTILINE)
    return {name: " ".join(words.split()) for name, words in found}


def bases_with_settings(kind: type) -> list[type]:
    return [base for base in kind.__mro__[1:] if dataclasses.is_dataclass(base) and documented(base, "Attributes")]


def settings_section(kind: type) -> str:
    """Returns a table of the settings that a class adds or describes anew, and the defaults that it changes."""
    bases, own = bases_with_settings(kind), documented(kind, "Attributes")
    inherited = {field.name: field.default for base in reversed(bases) for field in dataclasses.fields(base)}
    hints, rows, changed = typing.get_type_hints(kind, include_extras=True), [], []
    for field in dataclasses.fields(kind):
        default = "required" if field.default is dataclasses.MISSING else f"`{field.default!r}`"
        if field.name in own or field.name not in inherited:
            rows.append(f"| `{field.name}` | {default} | {own[field.name]} | {describe(hints[field.name])} |")
        elif field.default != inherited[field.name]:
            changed.append(f"`{field.name}={field.default!r}`")
    words = first_paragraph(kind)
    if bases:
        links = " and ".join(f"[{base.__name__}](#{base.__name__.lower()})" for base in bases)
        words += f" It has the settings of {links}" + (f", with {', '.join(changed)}." if changed else ".")
    table = ["", "| Name | Default | Meaning | Takes |", "|---|---|---|---|", *rows] if rows else []
    return "\n".join([f"## {kind.__name__}", "", words, *table, ""])


def settings_classes() -> list[type]:
    return list(dict.fromkeys([*SETTINGS, *(base for kind in SETTINGS for base in bases_with_settings(kind))]))


def definition(thing: object) -> ast.AST:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def parameters(function: ast.FunctionDef) -> str:
    """Returns them as the source has them, since evaluated annotations would spell out every alias."""
    return re.sub(r"^(self|cls)(, )?", "", ast.unparse(function.args))


def function_entry(function: object, prefix: str = "") -> str:
    node = definition(function)
    is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
    result = ast.unparse(node.returns)
    call = f": {result}" if is_property else f"({parameters(node)})" + f" -> {result}" * (result != "None")
    arguments = [f"`{name}`: {words}" for name, words in documented(function, "Args").items()]
    return " ".join([f"- `{prefix}{node.name}{call}`", first_paragraph(function), *arguments]).rstrip()


def constructor(kind: type) -> str:
    """Returns a record's fields, or else the parameters of the class's own or inherited `__init__`."""
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        fields = [ast.unparse(node) for node in definition(kind).body if isinstance(node, ast.AnnAssign)]
        return ", ".join(field for field in fields if "ClassVar" not in field)
    is_ours = getattr(kind.__init__, "__module__", "").startswith("distrl")
    return parameters(definition(kind.__init__)) if is_ours else ""


def class_entries(kind: type) -> Iterator[str]:
    if kind in settings_classes():
        yield f"- [`{kind.__name__}`](reference.md#{kind.__name__.lower()})"
    else:
        described = documented(kind, "Args") | documented(kind, "Attributes")
        meanings = [f"`{name}`: {words}" for name, words in described.items()]
        yield " ".join([f"- `{kind.__name__}({constructor(kind)})`", first_paragraph(kind), *meanings])
    for name, member in vars(kind).items():
        function = getattr(member, "fget", None) or getattr(member, "func", None) or getattr(member, "__func__", member)
        is_public = name == "__call__" or not (name.startswith("_") or name in _LEFT_OUT)
        if is_public and inspect.isfunction(function) and function.__doc__:
            yield "  " + function_entry(function)


def value_entry(package: ModuleType, name: str) -> str:
    """Returns the assignment of a type alias or a constant, and the comment at the end of its line."""
    imports = [node for node in ast.parse(inspect.getsource(package)).body if isinstance(node, ast.ImportFrom)]
    home = next(node.module for node in imports if name in [alias.name for alias in node.names])
    comment = re.search(rf"(?m)^{name}\b[^=\n]*= .*?  # (.*)", inspect.getsource(sys.modules[home]))
    assert comment, f"Say what {name} is, in a comment at the end of its line in {home}."
    return f"- `{name}` {comment[1]}"


def toolkit_section(package: ModuleType) -> str:
    lines = [f"## {package.__name__}", ""]
    for name in sorted(package.__all__, key=str.lower):
        thing = getattr(package, name)
        kind = type(thing)  # Not `isinstance`, which would make the lazy `tf` import TensorFlow.
        if kind is ModuleType:
            functions = [one for _, one in inspect.getmembers(thing, inspect.isfunction) if one.__doc__]
            lines += [function_entry(one, f"{name}.") for one in functions if inspect.getmodule(one) is thing]
        elif issubclass(kind, type) and thing.__module__.startswith("distrl"):
            lines += class_entries(thing)
        else:
            lines.append(function_entry(thing) if kind is FunctionType else value_entry(package, name))
    return "\n".join([*lines, ""])


def pages() -> dict[str, str]:
    toolkit = map(toolkit_section, (distrl.learning, distrl.networks, distrl.testing))
    return {
        "reference.md": "\n".join([SETTINGS_INTRODUCTION, *map(settings_section, settings_classes())]),
        "toolkit.md": "\n".join([TOOLKIT_INTRODUCTION, *toolkit]),
    }


if __name__ == "__main__":
    for name, text in pages().items():
        (DOCS / name).write_text(text)
