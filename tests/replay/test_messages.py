import numpy as np
import pytest

from distrl.core.algorithm import Clock
from distrl.replay import messages
from distrl.replay.messages import CollectReport, EvalReport, Heartbeat, Publication

WEIGHTS = {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3).T, "count": np.array(7), "none": np.zeros((0, 2))}
ENCODED = Publication(Clock(), WEIGHTS).encode()


@pytest.mark.parametrize(
    "message",
    [
        Heartbeat(
            "collect-0", "collect", "x", 1, "collecting", 0.5, {"a": 1}, 2, 3, {"p": {"version": 1}}, None, False
        ),
        CollectReport(10, 2, {"return": np.float32(-3.5)}, {"seconds": 0.25}),
        EvalReport(1, 2, None),
        EvalReport(1, 2, {"return_mean": 1.0}),
    ],
)
def test_messages_survive_encoding(message):
    assert messages.decode(messages.encode(message)) == message


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff\xfe\xfd",
        b"[]",
        b'{"Other": {}}',
        b'{"EvalReport": {"version": 1}}',
        b'{"EvalReport": {"generation": -1, "version": 1, "result": null}}',
        b'{"EvalReport": {"generation": 1, "version": 1, "result": {"x": NaN}}}',
    ],
)
def test_anything_else_is_not_a_message(data):
    with pytest.raises(ValueError, match="not a message"):
        messages.decode(data)


@pytest.mark.parametrize(("data", "expected"), [(b'{"a": 1}', {"a": 1}), (b"[1]", None), (b"{", None), (None, None)])
def test_only_a_json_object_is_a_document(data, expected):
    assert messages.decode_document(data) == expected


def test_a_publication_survives_encoding():
    original = Publication(Clock(1, 2, 3, 4), WEIGHTS, final=True, resumed_at=5, servers=6)
    copy = Publication.decode(original.encode())
    np.testing.assert_equal(copy, original)
    assert [array.dtype for array in copy.weights.values()] == [array.dtype for array in WEIGHTS.values()]
    assert copy.weights["kernel"].flags.aligned


@pytest.mark.parametrize("data", [b"", b"weights", ENCODED[:-1], ENCODED.replace(b"<i8", b"|O8")], ids=len)
def test_damaged_weights_are_refused(data):
    with pytest.raises(ValueError, match="does not hold weights"):
        Publication.decode(data)
