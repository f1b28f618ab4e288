"""Which user has the other end of a TCP connection. Only the kernel is asked, never the other end."""

import contextlib
import functools
import ipaddress
import os
import socket
import struct
import sys

import psutil

# From linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _ESTABLISHED = 4, 20, 1, 1
_HEADER = struct.Struct("=IHHII")  # Length, type, flags, sequence number, sender.
_REQUEST = struct.Struct("=BB2xI36sI8s")  # Family, protocol, states, the two ends, interface, cookie.
_REPLY = struct.Struct("=xB2x48x12xII")  # State, uid, inode.
_NO_COOKIE = b"\xff" * 8

End = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]


def as_end(address: tuple) -> End:
    """Returns the host and the port of a socket address. An IPv4 host is the same on either kind of socket."""
    host = ipaddress.ip_address(address[0].partition("%")[0])
    return getattr(host, "ipv4_mapped", None) or host, address[1]


def user_of_peer(connection: socket.socket) -> int | None:
    """Returns the uid that holds the other end, or None if that is on another host, has closed, or is unknown."""
    ours, theirs = as_end(connection.getsockname()), as_end(connection.getpeername())
    if not theirs[0].is_loopback and theirs[0] != ours[0]:
        return None
    if not _has_netlink():
        return os.getuid() if _is_in_own_process(theirs, ours) else None
    state, uid, inode = _ask_netlink(theirs, ours) or (0, 0, 0)
    # The lookup falls back on a listener with that port, and a socket that no process holds shows as root's.
    return uid if state == _ESTABLISHED and inode else None


@functools.cache
def _has_netlink() -> bool:
    """Whether the kernel finds a socket that is known to exist."""
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", 0)) as listener:
        own = as_end(listener.getsockname())
        return sys.platform == "linux" and bool(_ask_netlink(own, (own[0], 1)))
    return False


def _ask_netlink(local: End, remote: End) -> tuple[int, ...] | None:
    """Returns a socket's state, uid and inode. Reading /proc/net/tcp would take milliseconds, and can skip rows."""
    ends = struct.pack("!HH16s16s", local[1], remote[1], local[0].packed, remote[0].packed)
    family = socket.AF_INET if local[0].version == 4 else socket.AF_INET6
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _ESTABLISHED, ends, 0, _NO_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        reply = kernel.recv(4096)
    is_found = _HEADER.unpack_from(reply)[1] == _SOCK_DIAG_BY_FAMILY
    return _REPLY.unpack_from(reply, _HEADER.size) if is_found else None


def _is_in_own_process(local: End, remote: End) -> bool:
    """Searches the sockets of this user's processes. It is slow, and is for macOS, emulators and sandboxes."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found = process.net_connections("tcp") if process.uids().effective == os.getuid() else []
            if any(one.raddr and (as_end(one.laddr), as_end(one.raddr)) == (local, remote) for one in found):
                return True
    return False
