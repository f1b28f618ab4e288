"""Damages files, fills the disk, and serves tables in this process."""

import contextlib
import resource
from pathlib import Path

from distrl.core.algorithm import Limiter, ReplaySpec
from distrl.replay import tables
from distrl.replay.reverb.checkpoints import RestorePoint
from tests.ports import serving_tables
from tests.replay.helpers import PATIENCE

EPISODES = tables.episodes("main")
REPLAY = ReplaySpec("pack", length=1, batch=1, capacity=2000, limiter=Limiter("ratio", 50.0, slack=2000))


def flip(data, bit):
    flipped = bytearray(data)
    flipped[bit // 8] ^= 1 << bit % 8
    return bytes(flipped)


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: flip(data, 8 * 100 if len(data) > 200 else 4 * len(data)),
}


def damage(path, how="truncated"):
    path.write_bytes(DAMAGE[how](path.read_bytes()))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def serving(folder, spec=REPLAY, snapshot=None, companions=()):
    start = RestorePoint([snapshot]) if isinstance(snapshot, Path) else snapshot
    with serving_tables({"main": spec}, {}, folder / "scratch", start, companions=companions) as connection:
        yield connection


def put(connection, table, *items):
    with contextlib.closing(connection.writer(table)) as writer:
        for item in items:
            writer.write_bytes(item)
        assert writer.flush(PATIENCE)


def draw(connection, count):
    return [bytes(sample.data) for part in connection.sample(EPISODES, count, PATIENCE) for sample in part]
