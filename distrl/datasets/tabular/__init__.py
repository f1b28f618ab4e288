"""Logs as tables: CSV, Parquet and NPZ files, dicts of arrays, and DataFrames."""

SUFFIXES = (".csv", ".tsv", ".parquet", ".npz")
