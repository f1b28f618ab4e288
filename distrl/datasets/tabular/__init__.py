"""Logs as tables: CSV, Parquet and NPZ files, dicts of arrays, and DataFrames."""

import importlib
from types import ModuleType

from distrl.core.errors import missing_module

SUFFIXES = (".csv", ".tsv", ".parquet", ".npz")


def import_dataset() -> ModuleType:
    """Imports the module `dataset`. It needs pyarrow, which is slow to import, and which a light install may lack."""
    try:
        return importlib.import_module(f"{__name__}.dataset")
    except ModuleNotFoundError as error:
        raise missing_module("A table", error) from None
