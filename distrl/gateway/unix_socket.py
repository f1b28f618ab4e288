"""Moves a native gRPC server, Reverb's or TensorFlow's, to a Unix socket.

Either can only bind a TCP port on every interface. The move relies on how their gRPC builds use epoll. Both packages
are pinned, and tests/gateway notices a change.
"""

import contextlib
import ctypes
import os
import re
import select
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from distrl.core.errors import RunError
from distrl.system.stop import start_thread

_SO_ATTACH_REUSEPORT_CBPF, _BPF_RETURN, _EPOLL_CTL_ADD = 51, 6, 1


@contextlib.contextmanager
def moving_to(path: str) -> Iterator[int]:
    """Yields a port for a server to start on, with SO_REUSEPORT. After the block, it listens at `path` alone."""
    with _decoy() as decoy:
        port = decoy.getsockname()[1]
        yield port
        listeners = [one.fd for one in _sockets_at(port) if not one.raddr and one.fd != decoy.fileno()]
        if not listeners:
            raise RunError("Cannot keep other users out of the server, since /proc does not show its socket. Mount it.")
        watches = [watch for watch in _epoll_watches() if watch[1] in listeners]
        private = socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        private.setblocking(False)
        originals = [] if watches else [socket.socket(fileno=os.dup(descriptor)) for descriptor in listeners]
        for descriptor in listeners:
            os.dup2(private.fileno(), descriptor, inheritable=False)
    if any(one.raddr for one in _sockets_at(port)):  # Only where the decoy does not work.
        raise RunError("Something connected to the server as it started, before its port was closed. Start it again.")
    if originals:
        start_thread("wake the server", _wake_for_each_caller, private, originals, port)
        return
    private.close()
    libc = ctypes.CDLL(None, use_errno=True)
    for epoll, descriptor, event in watches:
        if libc.epoll_ctl(epoll, _EPOLL_CTL_ADD, descriptor, event):
            raise OSError(ctypes.get_errno(), "epoll_ctl failed")


def connect(path: str) -> socket.socket:
    """Connects to a server's Unix socket."""
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(path)
        stack.pop_all()
    return connection


def _decoy() -> socket.socket:
    """Listens on a free port, and takes all of its connections, even once the server shares it. It accepts none."""
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    decoy = socket.create_server(("", 0), family=family, reuse_port=True, dualstack_ipv6=is_dual)
    choose_first_socket = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(choose_first_socket))
    with contextlib.suppress(OSError):  # Emulators and sandboxes lack it.
        decoy.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, program)
    return decoy


def _sockets_at(port: int) -> list[Any]:
    return [one for one in psutil.Process().net_connections("tcp") if one.laddr.port == port]


def _wake_for_each_caller(private: socket.socket, originals: list[socket.socket], port: int) -> None:
    """Makes the server accept from `private`, where /proc does not show what epoll watches, as under gVisor.

    Epoll still watches the `originals`, so a connection to those wakes the server. Nothing ever reads from one.
    """
    poller = select.poll()
    poller.register(private, select.POLLIN)
    while poller.poll()[0][1] == select.POLLIN:  # Until the server shuts it down.
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1.0):
            time.sleep(0.01)
        for original in originals:
            with contextlib.suppress(OSError):
                while True:
                    original.accept()[0].close()


def _epoll_watches() -> Iterator[tuple[int, int, bytes]]:
    """Yields each epoll set of this process, a descriptor in it, and that one's `struct epoll_event`."""
    for file in Path("/proc/self/fdinfo").iterdir():
        with contextlib.suppress(OSError):  # It has been closed since.
            for descriptor, events, data in re.findall(r"tfd: *(\d+) events: *(\w+) data: *(\w+)", file.read_text()):
                yield int(file.name), int(descriptor), struct.pack("=IQ", int(events, 16), int(data, 16))
