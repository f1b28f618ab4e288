"""Real roles on one host, with a second user and a second run."""

import re
import signal
import socket

import pytest

from distrl.gateway import keys
from tests.cluster import SMALL_DQN, Cluster, as_flags
from tests.gateway.helpers import AS_NOBODY, ask_status, needs_root, stock_call
from tests.gateway.test_hosts import assert_key_is_nowhere, steps_of

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, *as_flags(*SMALL_DQN)) as cluster:
        yield cluster


@needs_root
@pytest.mark.parametrize("key", [None, keys.new()], ids=["no key", "a key"])
def test_a_local_run_holds_its_port_and_refuses_another_user_across_a_restart(cluster, key):
    with cluster.braked():
        run = cluster.run(variables={"DISTRL_KEY": key or ""})
        address = cluster.wait_until(lambda: re.search(r"127\.0\.0\.1:(\d+)", run.output), "the address")
        for _ in range(2):
            with pytest.raises(OSError, match="in use"):  # No server has it yet, or any longer.
                socket.create_server(("127.0.0.1", int(address[1])))
            cluster.wait_until(lambda: stock_call([], address[0]) == "OK", "the server")
            assert stock_call(AS_NOBODY, address[0]).startswith("UNAUTHENTICATED")
            code, words = ask_status(AS_NOBODY, address[0])
            assert (code, "is another user's" in words) == (1, True)
            assert (ask_status([], address[0])[0], ask_status(AS_NOBODY, address[0], key)[0]) == (0, 0 if key else 1)
            run.role("replay").kill()
    cluster.wait(run)
    assert run.summary["status"] == "finished"
    assert "replay: refused user 65534 of this host" in run.output
    if key:
        assert_key_is_nowhere(cluster, key)


def test_no_role_joins_another_run_with_the_same_config_on_its_port(cluster):
    with cluster.braked():
        first, collector = cluster.start("replay", name="first"), cluster.start("collect", name="elsewhere")
        cluster.wait_until(lambda: steps_of(cluster.status()) is not None, "the collector")

        # A second run forgets to change the port.
        for role in ("replay", "collect"):
            cluster.wait(second := cluster.start(role, name="second"))
            assert second.exit_code == 2
        assert "belongs to another run" in second.output

        # Then the first run's server dies, and the second's takes the port.
        first.send(signal.SIGKILL)
        cluster.wait(first)
        cluster.start("replay", name="second")
        cluster.wait(collector)
    assert (collector.exit_code, "belongs to another run" in collector.output) == (2, True)
