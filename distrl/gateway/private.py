"""Moves a native gRPC server, Reverb's or TensorFlow's, to a Unix socket.

Either can only bind a TCP port on every interface. The move relies on how their gRPC builds use epoll. Both packages
are pinned, and tests/gateway notices a change.
"""

import contextlib
import ctypes
import os
import re
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

import psutil

from distrl.core.errors import RunError
from distrl.gateway import ports

_SO_ATTACH_REUSEPORT_CBPF, _BPF_RETURN, _EPOLL_CTL_ADD = 51, 6, 1


@contextlib.contextmanager
def moving_to(path: str) -> Iterator[int]:
    """Yields a port for a server to start on, with SO_REUSEPORT. After the block, it listens at `path` alone."""
    with _decoy() as decoy:
        port = ports.number_of(decoy)
        yield port
        listeners = [
            one.fd
            for one in psutil.Process().net_connections("tcp")
            if one.status == psutil.CONN_LISTEN and one.laddr.port == port and one.fd != decoy.fileno()
        ]
        watches = [watch for watch in _epoll_watches() if watch[1] in listeners]
        if not listeners or {descriptor for _, descriptor, _ in watches} != set(listeners):
            raise RunError(
                "Cannot keep other users out of the server, since /proc/self/fdinfo does not show its socket. "
                "Run it on a Linux kernel, with /proc mounted. A sandbox such as gVisor will not do."
            )
        with socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN) as private:
            private.setblocking(False)
            for descriptor in listeners:
                os.dup2(private.fileno(), descriptor, inheritable=False)
        libc = ctypes.CDLL(None, use_errno=True)
        for epoll, descriptor, event in watches:
            if libc.epoll_ctl(epoll, _EPOLL_CTL_ADD, descriptor, event):
                raise OSError(ctypes.get_errno(), "epoll_ctl failed")


def _decoy() -> socket.socket:
    """Listens on a free port, and takes all of its connections, even once the server shares it. It accepts none."""
    decoy = ports.reserve(everywhere=True)
    # Only now, or the kernel could pick a port that another of this user's servers shares.
    decoy.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    decoy.listen()
    first_socket = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(first_socket))
    decoy.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, program)
    return decoy


def _epoll_watches() -> Iterator[tuple[int, int, bytes]]:
    """Yields each epoll set of this process, a descriptor in it, and that one's `struct epoll_event`."""
    for file in Path("/proc/self/fdinfo").iterdir():
        with contextlib.suppress(OSError):  # It has been closed since.
            for descriptor, events, data in re.findall(r"tfd: *(\d+) events: *(\w+) data: *(\w+)", file.read_text()):
                yield int(file.name), int(descriptor), struct.pack("=IQ", int(events, 16), int(data, 16))
