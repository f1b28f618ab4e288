"""Metrics sinks for a real run."""

import json
import time
from pathlib import Path

import gin


@gin.configurable
def slow_copy(role, row):
    time.sleep(0.2)
    with Path(f"{role}.sink").open("a") as file:
        file.write(json.dumps(row) + "\n")


@gin.configurable
def broken(role, row):
    row.clear()
    raise KeyError("no such project")
