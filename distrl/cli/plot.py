"""`distrl plot`."""

from typing import Any

from absl import flags as absl_flags

from distrl.cli import flags
from distrl.core import files
from distrl.core.errors import ConfigError, missing_module


def _define(values: Any) -> None:
    absl_flags.DEFINE_string("out", "curves.png", "The picture to write: a .png, .svg or .pdf file.", values)


def command(usage: str, arguments: list[str]) -> int:
    values, folders = flags.parse(usage, arguments, _define, positional=True)
    if not folders:
        raise ConfigError("Name the folder of one run or more, as in: distrl plot runs/a runs/b --out=curves.png")
    out = files.local_path(values.out, "--out")
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--out is {values.out!r}. Name a file that ends in .png, .svg or .pdf.")
    from distrl.tools import curves

    groups = curves.grouped(curves.read_runs([files.local_path(x, "The folder to plot") for x in folders], print))
    try:
        from distrl.tools import charts
    except ImportError as error:
        raise missing_module("Plotting", error) from None
    figure = charts.draw(groups)
    try:
        with files.replacing(out) as file:
            figure.savefig(file, format=out.suffix[1:].lower(), dpi=140)
    except OSError as error:
        raise ConfigError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    print(f"Wrote {out}.")
    return 0
