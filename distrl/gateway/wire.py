"""The first bytes of a connection to a gateway.

Every caller opens as HTTP/2 does, in plain text or inside TLS. distrl's own clients first send a hello, which is such
an opening with a private setting, so that a stock gRPC server ignores it. A gateway answers a hello with a `Greeting`,
as a line of JSON. A caller that it has admitted may then send a registration, and closes. Another value of
that setting opens a stream, whose further bytes are not HTTP/2.
"""

import json
import socket
import struct
import urllib.parse
from typing import Any, NamedTuple

TLS_START = b"\x16"
MOST_BYTES = 64 << 20  # Of a registration.

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct("!BHBBI")  # Length in two parts, type, flags, stream.
_HEADERS, _SETTINGS, _END_STREAM_AND_HEADERS = 1, 4, 5
_HELLO_SETTING = 0xD157
_STREAM = 2  # A value of that setting.
_UNAUTHENTICATED = "16"


class Greeting(NamedTuple):
    """A gateway's answer to a hello. A caller that is not admitted learns only the first three fields."""

    is_admitted: bool = False
    offers_tls: bool = False
    refusal: str = ""
    run: str = ""  # The same for each start of one run's server.
    path: str | None = None  # Of the private socket, once the server behind the gateway has started.
    about: dict[str, Any] | None = None  # What that server tells callers until then.

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _FRAME.pack(0, len(payload), kind, flags, stream) + payload


def hello(has_key: bool) -> bytes:
    """Returns the opening with which a client asks for a `Greeting`."""
    return _PREFACE + _frame(_SETTINGS, 0, 0, struct.pack("!HI", _HELLO_SETTING, has_key))


def stream_opening() -> bytes:
    """Returns the opening of a stream of plain bytes. The gateway passes it on to its server."""
    return _PREFACE + _frame(_SETTINGS, 0, 0, struct.pack("!HI", _HELLO_SETTING, _STREAM))


def is_hello(opening: bytes) -> bool:
    """Whether an opening asks for a `Greeting`, and not for the server behind the gateway."""
    return opening in (hello(True), hello(False))


def read_opening(connection: socket.socket) -> bytes:
    """Reads HTTP/2's preface and first frame. Raises `OSError` if the caller speaks anything else."""
    if _read(connection, len(_PREFACE)) != _PREFACE:
        raise ConnectionError("the caller does not speak HTTP/2")
    return _PREFACE + _read_frame(connection)


def refuse_call(connection: socket.socket, message: str) -> None:
    """Fails a gRPC client's calls with UNAUTHENTICATED, until it leaves. Closing would only make it try again."""
    fields = {":status": "200", "content-type": "application/grpc", "grpc-status": _UNAUTHENTICATED}
    fields["grpc-message"] = urllib.parse.quote(message, safe=" ',:;/=`")
    block = b"".join(b"\0" + _literal(name) + _literal(value) for name, value in fields.items())
    connection.sendall(_frame(_SETTINGS, 0, 0, b"") + _frame(_SETTINGS, 1, 0, b""))
    for _ in range(64):
        *_, kind, _, stream = _FRAME.unpack_from(_read_frame(connection))
        if kind == _HEADERS:
            connection.sendall(_frame(_HEADERS, _END_STREAM_AND_HEADERS, stream, block))


def _literal(text: str) -> bytes:
    """Encodes a string of ASCII as HPACK does (RFC 7541, section 5.2)."""
    if len(text) < 127:
        return bytes([len(text)]) + text.encode()
    high, low = divmod(len(text) - 127, 128)
    return bytes([127, 128 + low, high]) + text.encode()


def _read_frame(connection: socket.socket) -> bytes:
    header = _read(connection, _FRAME.size)
    high, low, *_ = _FRAME.unpack(header)
    if high:
        raise ConnectionError("a frame is too long")
    return header + _read(connection, low)


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise ConnectionError("the caller has left")
        data += part
    return data
