import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading

import pytest

from distrl.gateway import ports
from distrl.gateway.server import Gateway
from tests.cluster import SCRIPTS, TIMEOUT

NOBODY = 65534
# The capability lets it read this Python, wherever that is installed.
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
AS_NOBODY += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
OPENING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])

needs_root = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="It acts as a second user.")

# Calls Reverb's service as a stock gRPC client does, and prints the status.
_STOCK_CALL = """
import grpc, sys
channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
try:
    channel.unary_unary("/deepmind.reverb.ReverbService/ServerInfo")(b"", timeout=20)
    print("OK")
except grpc.RpcError as error:
    print(error.code().name, error.details())
"""


def call(prefix, *command, key=None):
    """Returns the exit code and the output."""
    environment = os.environ | {"DISTRL_KEY": key or ""}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run([*prefix, *command], env=environment, timeout=TIMEOUT, check=False, **output)
    return done.returncode, done.stdout


def stock_call(prefix, address):
    return call(prefix, sys.executable, "-c", _STOCK_CALL, address)[1].strip()


def ask_status(prefix, address, key=None):
    return call(prefix, SCRIPTS / "distrl", "status", f"--server={address}", "--probe=server", key=key)


def connect(port, uid=None):
    """A socket's owner can be changed, which spares a process."""
    connection = socket.socket()
    connection.settimeout(10)
    if uid is not None:
        os.fchown(connection.fileno(), uid, uid)
    connection.connect(("127.0.0.1", port))
    return connection


def answer_to(connection, data=OPENING):
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)
        return connection.recv(4096)
    return b""


class EchoServer:
    def __init__(self, run="a run", port=0):
        listener = socket.create_server(("127.0.0.1", port))
        self.gateway = Gateway([listener], run)
        self.port, self.address = ports.number_of(listener), f"127.0.0.1:{ports.number_of(listener)}"
        self._private = socket.create_server(self.gateway.path, family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()
        self.gateway.is_ready = True

    def close(self):
        with contextlib.suppress(OSError):
            self._private.shutdown(socket.SHUT_RDWR)
        self._private.close()
        self.gateway.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._echo, args=(self._private.accept()[0],), daemon=True).start()

    def _echo(self, connection):
        with connection, contextlib.suppress(OSError):
            while data := connection.recv(1 << 16):
                connection.sendall(data)
