"""Measures the time and the memory that reading a table takes, and then one pass over it as a learner's items."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import distrl
from distrl.datasets.opening import open_dataset

NAMES = [*(f"observation_{i}" for i in range(8)), "action_0", "action_1", "reward", "episode"]
PART = 100_000


def column(name: str, start: int) -> np.ndarray:
    if name == "episode":
        return np.arange(start, start + PART) // 200
    return np.random.default_rng([start, NAMES.index(name)]).uniform(-1, 1, PART).round(4)


def write(path: Path, rows: int) -> None:
    starts = range(0, rows, PART)
    if path.suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:
            for name in NAMES:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, np.concatenate([column(name, start) for start in starts]))
        return
    kind = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    with kind(path, pa.table({name: column(name, 0) for name in NAMES}).schema) as writer:
        for start in starts:
            writer.write_table(pa.table({name: column(name, start) for name in NAMES}))


def read(path: str) -> None:
    started = time.perf_counter()
    dataset = open_dataset(path, "main")
    opened = time.perf_counter()
    for _ in dataset.items(range(dataset.size), dataset.spaces, distrl.IQL().replay(1)):
        pass
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([opened - started, time.perf_counter() - opened, peak]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1_000_000, 10_000_000])
    parser.add_argument("--read", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.read:
        return read(arguments.read)
    for suffix in (".csv", ".parquet", ".npz"):
        for rows in arguments.rows:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"log{suffix}")
                write(path, rows)
                output = subprocess.check_output([sys.executable, "-m", __spec__.name, f"--read={path}"])
            reading, one_pass, peak = json.loads(output)
            print(f"{suffix}, {rows:,} rows: read in {reading:.1f} s, one pass in {one_pass:.1f} s, {peak:.0f} MB")
    return None


if __name__ == "__main__":
    main()
