"""Who can connect. Each host is a network namespace of the test's own, linked to nothing but the other."""

import contextlib
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.cluster import SMALL_DQN, TIMEOUT, Cluster, as_flags

SERVER, STRANGER = "192.0.2.1", "192.0.2.2"

_CONNECT = """
import errno, socket, sys
code = socket.socket().connect_ex((sys.argv[1], int(sys.argv[2])))
print(errno.errorcode.get(code, "connected"))
"""


class Host:
    """The namespace lasts as long as the process that holds it."""

    def __init__(self, stack):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], **pipes))
        if not holder.stdout.readline():
            pytest.skip(f"Cannot make a network namespace: {holder.stderr.read().decode()}")
        self.pid = holder.pid
        self.prefix = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]

    def call(self, *command):
        return subprocess.run([*self.prefix, *command], capture_output=True, text=True, timeout=TIMEOUT, check=True)

    def ip(self, line):
        self.call("ip", *line.split())

    def connect(self, address, port):
        return self.call(sys.executable, "-S", "-c", _CONNECT, address, str(port)).stdout.strip()


class HostedCluster(Cluster):
    def __init__(self, host, *arguments):
        super().__init__(*arguments)
        self._host = host

    def _launch(self, command, *arguments):
        return super()._launch([*self._host.prefix, *command], *arguments)


@pytest.fixture(scope="module")
def hosts():
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("Network namespaces need root, iproute2 and util-linux.")
    with contextlib.ExitStack() as stack:
        home, away = Host(stack), Host(stack)
        try:
            home.ip(f"link add name wire type veth peer name wire netns {away.pid}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"Cannot link two network namespaces: {error.stderr}")
        for host, address in ((home, SERVER), (away, STRANGER)):
            for line in (f"address add {address}/24 dev wire", "link set dev wire up", "link set dev lo up"):
                host.ip(line)
        yield home, away


@pytest.fixture
def cluster(hosts, tmp_path):
    with HostedCluster(hosts[0], tmp_path, *as_flags(*SMALL_DQN)) as cluster:
        yield cluster


def port_in(cluster, log):
    served = cluster.wait_until(lambda: log.exists() and re.search(r"serving on port (\d+)", log.read_text()), "replay")
    return served[1]


def test_a_server_refuses_other_hosts_by_default(hosts, cluster):
    home, away = hosts
    replay = cluster.start("replay")
    cluster.wait_for_words(replay, "waiting for the env's spaces")
    assert (away.connect(SERVER, cluster.port), home.connect("127.0.0.1", cluster.port)) == (
        "ECONNREFUSED",
        "connected",
    )
    cluster.start("eval")
    port = port_in(cluster, replay.log)
    assert (away.connect(SERVER, port), home.connect("127.0.0.1", port)) == ("ECONNREFUSED", "connected")
    assert "authentication" not in replay.output


def test_a_server_that_listens_to_all_accepts_other_hosts_and_warns(hosts, cluster):
    replay, _ = cluster.start("replay", "--listen=all"), cluster.start("eval")
    port = port_in(cluster, replay.log)
    assert hosts[1].connect(SERVER, port) == "connected"
    assert "no authentication" in replay.output


def test_a_local_run_refuses_other_hosts(hosts, cluster):
    home, away = hosts
    with cluster.braked():
        port = port_in(cluster, cluster.run().root / "logs" / "replay.log")
        assert (away.connect(SERVER, port), home.connect("127.0.0.1", port)) == ("ECONNREFUSED", "connected")


@pytest.mark.slow
def test_a_worker_refuses_other_hosts_unless_asked(hosts, cluster):
    home, away = hosts
    cluster.start("replay"), cluster.start("eval")
    listed = "--workers=127.0.0.1:8200,127.0.0.1:8201,127.0.0.1:8202"
    closed = cluster.start("train", listed, "--worker=0")
    opened = cluster.start("train", listed, "--worker=1", "--listen=all", name="second")
    cluster.wait_until(lambda: all("waiting for worker 2" in one.output for one in (closed, opened)), "both workers")
    assert (away.connect(SERVER, 8200), home.connect("127.0.0.1", 8200)) == ("ECONNREFUSED", "connected")
    assert away.connect(SERVER, 8201) == "connected"
    assert ["can run code" in one.output for one in (closed, opened)] == [False, True]
