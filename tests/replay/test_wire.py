"""Items that are compressed, and items that are not worth it."""

import numpy as np
import pytest
import reverb

from distrl.replay.reverb.client import Connection
from distrl.replay.reverb.wire import MESSAGES, decode_bytes, encode_items
from tests.replay.helpers import PATIENCE, queue


def noise(items, size):
    return np.random.default_rng(size).integers(256, size=(items, size), dtype=np.uint8)


def requests_of(*columns):
    return [b"".join(parts) for parts in encode_items("items", 1, columns)]


@pytest.mark.parametrize("size", [0, 1, 60, 127, 128, 252, 16_383, 16_384, 70_000, 2**21])
@pytest.mark.parametrize("limit", [1, 256])
def test_every_size_comes_back_whole(size, limit):
    column = (noise(2, size) % np.int16(limit)).astype(np.uint8)
    found = [bytes(decode_bytes(MESSAGES["InsertRequest"].FromString(one))) for one in requests_of(column)]
    assert found == [row.tobytes() for row in column]


def test_frames_are_compressed_and_noise_is_not_copied():
    frames = np.repeat(noise(40, 100), 100, 1)
    assert sum(map(len, requests_of(frames))) < frames.size / 10
    column = noise(40, 10_000)
    assert all(np.shares_memory(parts[-1], column) for parts in encode_items("items", 1, [column]))


def test_reverbs_own_client_reads_both_kinds_in_one_item(start_server, closing):
    address = start_server(queue()).address
    columns = [noise(3, 400_000).view(np.float32), np.zeros((3, 5000), np.int64), noise(3, 7)]
    writer = closing(closing(Connection(address)).writer("items"))
    writer.write(columns)
    assert writer.flush(PATIENCE)
    found = [sample.data for sample in reverb.Client(address).sample("items", 3, emit_timesteps=False)]
    assert [[x.tobytes() for x in item] for item in found] == [[x[i].tobytes() for x in columns] for i in range(3)]
