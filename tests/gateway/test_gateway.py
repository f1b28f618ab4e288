"""A gateway and its clients, in this process."""

import contextlib
import os
import random
import select
import shutil
import socket
import ssl
import stat
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import reverb

from distrl.core.errors import ConfigError
from distrl.gateway import acceptor, keys, owners, ports, tls, unix_socket
from distrl.gateway.client import Denied, Dialer, SameRun
from distrl.gateway.tunnel import tunnel
from distrl.gateway.unix_socket import moving_to
from distrl.replay.reverb.client import Connection
from distrl.replay.tables import Unreachable
from tests.gateway.helpers import AS_NOBODY, NOBODY, OPENING, answer_to, connect, needs_root, stock_call
from tests.ports import free_port, serving_tables
from tests.replay.helpers import eventually


def test_the_owner_is_relayed_and_its_roles_get_the_private_socket(start, stack):
    server = start()
    assert answer_to(stack.enter_context(connect(server.port))) == OPENING
    assert Dialer(server.address).route().path == server.gateway.path
    assert stat.S_IMODE(Path(server.gateway.path).parent.stat().st_mode) == 0o700


@needs_root
def test_another_user_is_told_why_it_is_refused_and_is_named_once(start, stack, refusals):
    server = start()
    assert stock_call(AS_NOBODY, server.address).startswith("UNAUTHENTICATED This port of a distrl run admits only")
    for _ in range(20):
        assert OPENING not in answer_to(stack.enter_context(connect(server.port, NOBODY)))
    (line,) = refusals
    assert f"refused user {NOBODY} of this host at port {server.port}" in line


@needs_root
def test_many_users_fill_five_lines_a_minute_and_the_rest_are_counted(start, stack, refusals, monkeypatch):
    server = start()
    for uid in range(2000, 2012):
        answer_to(stack.enter_context(connect(server.port, uid)))
    assert len(refusals) == 5
    monkeypatch.setattr(acceptor, "_LOG_SECONDS", 0)
    answer_to(stack.enter_context(connect(server.port, 2000)))
    assert refusals[5].endswith("since the last such line: 7.")


@needs_root
def test_a_caller_that_has_closed_or_shares_a_listeners_port_is_nobodys(stack):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    with connect(ports.number_of(listener), NOBODY):
        accepted = stack.enter_context(listener.accept()[0])
        assert owners.user_of_peer(accepted) == NOBODY
    assert owners.user_of_peer(accepted) is None  # The kernel now calls it root's.
    posing = SimpleNamespace(getsockname=lambda: ("127.0.0.1", 1), getpeername=listener.getsockname)
    assert owners.user_of_peer(posing) is None


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1"])
@pytest.mark.parametrize("has_netlink", [True, False])
def test_both_ways_of_asking_find_the_owner_on_every_local_address(stack, monkeypatch, host, has_netlink):
    if host == "::1" and len([stack.enter_context(one) for one in ports.take(free_port(), False, "--port")]) == 1:
        pytest.skip("This host has no IPv6.")
    listener = stack.enter_context(ports.reserve(everywhere=True))
    listener.listen()
    caller = stack.enter_context(socket.create_connection((host, ports.number_of(listener))))
    accepted = stack.enter_context(listener.accept()[0])
    monkeypatch.setattr(owners, "_has_netlink", lambda: has_netlink)
    assert owners.user_of_peer(accepted) == owners.user_of_peer(caller) == os.getuid()


def test_bytes_pass_whole_through_tls_to_a_reader_that_lags(key, start, stack, monkeypatch):
    monkeypatch.setattr("distrl.gateway.client._usable", lambda _: None)
    server, entrance = start(), ports.reserve()
    connection_port = ports.number_of(entrance)
    stack.enter_context(tunnel([entrance], lambda: server.address))
    rng = random.Random(0)
    parts = [OPENING, *(rng.randbytes(rng.choice([1, 100, 16384, 16385, 65536, 3_000_000])) for _ in range(40))]
    connection = stack.enter_context(connect(connection_port))
    sender = threading.Thread(target=lambda: [connection.sendall(part) for part in parts])
    sender.start()
    sender.join(0.3)  # Every buffer on the way fills up.
    assert connection.makefile("rb").read(sum(map(len, parts))) == b"".join(parts)


def test_a_wrong_key_is_told_at_once_and_logged(key, start, refusals, monkeypatch):
    server = start()
    assert Dialer(server.address).route().key == key
    monkeypatch.setenv(keys.VARIABLE, other := keys.new())
    with pytest.raises(Denied, match="has another key") as raised:
        Dialer(server.address).route()
    assert "does not have this run's key" in eventually(lambda: refusals)[0]
    assert not any(secret in f"{raised.value} {refusals}" for secret in (key, other))


@pytest.mark.parametrize("has_certificate", [False, True])
def test_a_tls_client_that_trusts_anyone_still_needs_the_key(key, start, stack, has_certificate):
    context = tls.client_context(keys.new()) if has_certificate else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = stack.enter_context(context.wrap_socket(connect(start().port)))
    with contextlib.suppress(ssl.SSLError):
        assert answer_to(connection) == b""


def test_the_owner_needs_no_key_and_may_have_one_that_the_run_lacks(start, monkeypatch):
    keyless = start()
    monkeypatch.setenv(keys.VARIABLE, keys.new())
    keyed = start()
    assert Dialer(keyless.address).route().path == keyless.gateway.path
    monkeypatch.delenv(keys.VARIABLE)
    assert Dialer(keyed.address).route().path == keyed.gateway.path


@needs_root
def test_a_client_gives_nothing_to_another_users_server_that_admits_it(stack):
    listener, received = stack.enter_context(socket.create_server(("127.0.0.1", 0))), []

    def pose():
        with listener.accept()[0] as connection:
            os.fchown(connection.fileno(), NOBODY, NOBODY)
            connection.recv(4096)
            connection.sendall(b'{"is_admitted": true}\n')
            received.append(connection.recv(4096))

    threading.Thread(target=pose).start()
    dialer = Dialer(f"127.0.0.1:{ports.number_of(listener)}")
    dialer.registration = b"spaces"
    with pytest.raises(Denied, match="another user's"):
        dialer.route()
    assert eventually(lambda: received) == [b""]


def test_a_role_keeps_to_its_run_across_a_restart(start):
    first = start(run="/runs/a")
    dialer = Dialer(first.address, SameRun(first.address))
    dialer.route()
    first.close()
    with (
        contextlib.closing(start(run="/runs/b", port=first.port)),
        pytest.raises(Denied, match="/runs/b, not of /runs/a"),
    ):
        dialer.route()
    again = start(run="/runs/a", port=first.port)
    assert dialer.route().path == again.gateway.path


@pytest.mark.parametrize("sent", [b"", b"PRI", b"\x16\x03", OPENING], ids=["nothing", "a start", "half TLS", "opening"])
def test_idle_connections_are_bounded_and_keep_nobody_out(key, start, stack, monkeypatch, sent):
    monkeypatch.setattr(acceptor, "_raise_descriptor_limit", lambda: 80)
    server, process = start(), psutil.Process()
    before = process.num_fds()
    for _ in range(200):
        stack.enter_context(connect(server.port)).sendall(sent)
    assert eventually(lambda: Dialer(server.address).route()).key == key
    assert eventually(lambda: process.num_fds() <= before + 200 + 80)


@needs_root
def test_a_flood_displaces_only_its_own_users_connections_and_is_named(start, stack, refusals):
    server = start()
    slow, relayed = (stack.enter_context(connect(server.port)) for _ in range(2))
    answer_to(relayed)
    flood = [stack.enter_context(connect(server.port, NOBODY)) for _ in range(300)]
    assert flood[0].recv(1) == b""
    assert (answer_to(slow), answer_to(relayed, b"more")) == (OPENING, b"more")
    assert refusals == [f"refused user {NOBODY} of this host at port {server.port}: it has too many idle connections."]


def test_silent_connections_get_no_thread_and_are_closed_in_time(start, stack, monkeypatch):
    monkeypatch.setattr(acceptor, "_SILENT_SECONDS", 0.2)
    monkeypatch.setattr(acceptor.Acceptor, "_serve_and_close", lambda *_: served.append(1))
    server, served = start(), []
    silent = [stack.enter_context(connect(server.port)) for _ in range(20)]
    assert ([one.recv(1) for one in silent], served) == ([b""] * 20, [])


def test_reverb_answers_on_no_tcp_port_even_before_its_move(stack, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("r") / "socket")
    with moving_to(path) as port:
        server = reverb.Server([reverb.Table.queue("items", 1)], port)
        stack.callback(server.stop)
        early = [stack.enter_context(connect(port)) for _ in range(30)]
        assert select.select(early, [], [], 0.3)[0] == []  # A gRPC server speaks first.
    with pytest.raises(ConnectionRefusedError):
        connect(port)
    assert list(reverb.Client(f"unix:{path}").server_info(10)) == ["items"]


def test_reverb_is_moved_where_proc_does_not_show_what_epoll_watches(stack, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(unix_socket, "_epoll_watches", list)
    path = str(tmp_path_factory.mktemp("r") / "socket")
    with moving_to(path) as port:
        stack.callback(reverb.Server([reverb.Table.queue("items", 1)], port).stop)
    for _ in range(3):
        with unix_socket.connect(path) as connection:
            assert select.select([connection], [], [], 10)[0]
    with connect(port) as connection:
        assert select.select([connection], [], [], 0.3)[0] == [] or answer_to(connection) == b""


def test_an_idle_connection_does_not_follow_its_socket_to_a_new_folder(stack, tmp_path):
    with serving_tables({}, {}, tmp_path) as first:
        connection = stack.enter_context(contextlib.closing(Connection(first.address)))
        connection.info()
        path = Path(connection.dialer.route().path)
    path.parent.mkdir()
    stack.callback(shutil.rmtree, path.parent)
    impostor = stack.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
    for _ in range(2):
        with pytest.raises(Unreachable):
            connection.info(0.5)
    assert select.select([impostor], [], [], 0)[0] == []


@needs_root
def test_an_observers_connection_refuses_another_users_stock_server(stack):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

    def pose():
        connection = stack.enter_context(listener.accept()[0])
        os.fchown(connection.fileno(), NOBODY, NOBODY)
        connection.sendall(OPENING[-9:])

    threading.Thread(target=pose).start()
    with pytest.raises(Denied, match="another user's"):
        Connection(f"127.0.0.1:{ports.number_of(listener)}").info()


def test_a_stock_server_of_ones_own_is_used_with_or_without_a_key(key, stack):
    server = reverb.Server([reverb.Table.queue("items", 1)])
    stack.callback(server.stop)
    with contextlib.closing(Connection(f"localhost:{server.port}")) as connection:
        assert list(connection.info().tables) == ["items"]


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_port_that_is_held_cannot_be_taken(everywhere):
    with ports.holding() as held:
        with pytest.raises(ConfigError, match="change --port"):
            ports.take(ports.number_of(held), everywhere, "--port")
        with pytest.raises(OSError, match=r"in use|assign|not supported"):
            socket.create_server(("::1", ports.number_of(held)), family=socket.AF_INET6)
