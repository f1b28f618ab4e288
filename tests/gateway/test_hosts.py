"""Who can connect. Each host is a network namespace of the test's own, linked to nothing but the other."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from distrl.gateway import keys
from tests.cluster import SCRIPTS, SMALL_DQN, TIMEOUT, Cluster, as_flags
from tests.gateway.helpers import ask_status, call, stock_call

pytestmark = pytest.mark.slow

HOME, AWAY = "192.0.2.1", "192.0.2.2"

_CONNECT = """
import errno, socket, sys
code = socket.socket().connect_ex((sys.argv[1], int(sys.argv[2])))
print(errno.errorcode.get(code, "connected"))
"""


# Prints, as it ends, how many bytes have crossed the link, and whether a table's name was among them.
_LISTEN = """
import select, socket, sys
link, size, is_readable = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)), 0, False
link.bind(("wire", 0))
while sys.stdin not in select.select([link, sys.stdin], [], [])[0]:
    packet = link.recv(1 << 17)
    size, is_readable = size + len(packet), is_readable or b"/main" in packet or b"/job:worker" in packet
print(size, is_readable)
"""

_STOCK_REVERB = """
import reverb, sys
client = reverb.Client(sys.argv[1])
print("weights:", len(next(client.sample("variables/main", 1, emit_timesteps=False)).data[0]))
"""

_CLIENT = """
import distrl, sys
print("action:", distrl.Client(sys.argv[1], timeout=120).start([1.0]))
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
    """Its roles start on `host`, which a test may change between them."""

    host: Host

    def _launch(self, command, *arguments):
        return super()._launch([*self.host.prefix, *command], *arguments)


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
        for host, address in ((home, HOME), (away, AWAY)):
            for line in (f"address add {address}/24 dev wire", "link set dev wire up", "link set dev lo up"):
                host.ip(line)
        yield home, away


@pytest.fixture
def cluster(hosts, tmp_path):
    with HostedCluster(tmp_path, *as_flags(*SMALL_DQN)) as cluster:
        cluster.host, cluster.address = hosts[0], f"{HOME}:{cluster.port}"
        yield cluster


def steps_of(status):
    """Those of the live collector, or None if there is none."""
    roles = status.get("roles", []) if status else []
    return next((role["env_steps"] for role in roles if (role["role"], role["state"]) == ("collect", "alive")), None)


def assert_key_is_nowhere(cluster, key):
    assert not [path for path in cluster.folder.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


def test_a_server_refuses_other_hosts_by_default(hosts, cluster):
    home, away = hosts
    cluster.wait_for_words(cluster.start("replay"), "waiting for the env's spaces")
    assert away.connect(HOME, cluster.port) == "ECONNREFUSED"
    assert home.connect("127.0.0.1", cluster.port) == "connected"


def test_a_local_run_has_no_port_for_other_hosts(hosts, cluster):
    with cluster.braked():
        run = cluster.run(*as_flags("Runtime.learner_workers = 2", "Runtime.env_hosts = 1"))
        cluster.wait_until(lambda: run.train_rows, "training")
        listening = re.findall(r"^\S+ +\d+ +\d+ +(\S+):\d+", hosts[0].call("ss", "-Hltn").stdout, re.MULTILINE)
    assert listening == ["127.0.0.1"] * 6  # The server, the collector, and each worker and its tunnel.


def test_a_run_on_two_hosts_is_encrypted_admits_its_key_alone_and_outlives_its_server(
    hosts, cluster, stack, tmp_path_factory
):
    (home, away), key = hosts, keys.new()
    keyed, key_file = {"variables": {"DISTRL_KEY": key}}, tmp_path_factory.mktemp("secret") / "run.key"
    key_file.write_text(f"{key}\n")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    wire = stack.enter_context(subprocess.Popen([*away.prefix, sys.executable, "-S", "-c", _LISTEN], **pipes))
    workers = ("--listen=all", f"--workers={HOME}:8200,{AWAY}:8200")

    def collected():
        command = (SCRIPTS / "distrl", "status", f"--server={cluster.address}", "--json")
        return steps_of(json.loads(call(away.prefix, *command, key=key)[1]))

    with cluster.braked():
        server = cluster.start("replay", "--listen=all", **keyed)
        learner = cluster.start("train", *workers, "--worker=0", **keyed)
        cluster.host = away
        cluster.start("train", *workers, "--worker=1", name="worker", **keyed)
        cluster.start("collect", f"--key_file={key_file}")
        cluster.start("eval", **keyed)
        cluster.wait_until(collected, "steps from the other host")

        for given, words in (("", "this process has no key"), (keys.new(), "has another key")):
            cluster.wait(stranger := cluster.start("collect", name="stranger", variables={"DISTRL_KEY": given}))
            assert (stranger.exit_code, words in stranger.output) == (2, True)
        for address in (cluster.address, f"{HOME}:8200"):
            assert stock_call(away.prefix, address).startswith("UNAUTHENTICATED")
        assert all(f"refused a caller from {AWAY}" in one.output for one in (server, learner))
        assert ask_status(home.prefix, cluster.address)[0] == 0  # The owner, with no key.

        command = [*away.prefix, SCRIPTS / "distrl", "tunnel", f"--server={cluster.address}", f"--key_file={key_file}"]
        stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        server.send(signal.SIGKILL)
        cluster.wait(server)
        cluster.host = home
        cluster.start("replay", "--listen=all", **keyed)
        cluster.wait_until(collected, "the collector's return")
        assert "weights: " in call(away.prefix, sys.executable, "-c", _STOCK_REVERB, f"localhost:{cluster.port}")[1]
    cluster.wait(learner)
    assert learner.summary["return_mean"] == 10
    size, is_readable = wire.communicate("", TIMEOUT)[0].split()
    assert (int(size) > 100_000, is_readable) == (True, "False")
    assert_key_is_nowhere(cluster, key)


def test_a_collector_takes_clients_from_another_host_with_the_key_alone(hosts, cluster):
    away, key = hosts[1], keys.new()
    flags = as_flags("Runtime.client_listen = 'all'", "Runtime.env_hosts = 1")
    cluster.wait(keyless := cluster.run(*flags))
    assert (keyless.exit_code, "distrl key > run.key" in keyless.output) == (2, True)
    with cluster.braked():
        run = cluster.run(*flags, variables={"DISTRL_KEY": key})
        cluster.wait_until(lambda: run.train_rows, "training")
        address = HOME + re.search(r"clients at \S+(:\d+)", (run.root / "logs" / "collect-0.log").read_text())[1]
        assert "action: " in call(away.prefix, sys.executable, "-c", _CLIENT, address, key=key)[1]
        assert "this process has no key" in call(away.prefix, sys.executable, "-c", _CLIENT, address)[1]
