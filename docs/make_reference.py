"""Writes `docs/reference.md` from the docstrings and defaults of the gin-configurable classes."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

from distrl.config.gin.registry import GIN_DEFAULTS, SETTINGS
from distrl.core.settings import describe

PATH = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Settings

The classes that [Python](api.md) constructs and a [config](configuration.md) binds, besides
[wrappers](networks.md#wrappers) and [stock agents](tf-agents.md#configuring-an-agent).
Lengths and periods count env steps unless they say seconds.
`python docs/make_reference.py` writes this page from the code, and a test keeps the two in step.
"""


def meanings(kind: type) -> dict[str, str]:
    found = {}
    for owner in reversed(kind.__mro__):
        attributes = inspect.cleandoc(owner.__doc__ or "").partition("Attributes:")[2]
        for name, words in re.findall(r"^    (\w+): (.*(?:\n        .*)*)", attributes, re.MULTILINE):
            found[name] = " ".join(words.split())
    return found


def section(kind: type) -> str:
    words, hints = meanings(kind), typing.get_type_hints(kind, include_extras=True)
    lines = [f"## {kind.__name__}", "", " ".join(inspect.getdoc(kind).split("\n\n")[0].split()), ""]
    lines += ["| Name | Default | Meaning | Takes |", "|---|---|---|---|"] if hints else ["It has no settings."]
    for field in dataclasses.fields(kind):
        default = "required" if field.default is dataclasses.MISSING else f"`{field.default!r}`"
        if field.name in GIN_DEFAULTS.get(kind, ()):
            default += f"; in gin without a preset, `{GIN_DEFAULTS[kind][field.name]!r}`"
        lines.append(f"| `{field.name}` | {default} | {words[field.name]} | {describe(hints[field.name])} |")
    return "\n".join(lines) + "\n"


def reference() -> str:
    return "\n".join([INTRODUCTION, *map(section, SETTINGS)])


if __name__ == "__main__":
    PATH.write_text(reference())
