import contextlib
import logging

import pytest

from distrl.gateway import keys
from tests.gateway.helpers import EchoServer


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def key(monkeypatch):
    monkeypatch.setenv(keys.VARIABLE, made := keys.new())
    return made


@pytest.fixture
def start(stack):
    """Starts a gateway, with this process's key if it has one, before a server that echoes."""
    return lambda **options: stack.enter_context(contextlib.closing(EchoServer(**options)))


@pytest.fixture
def refusals(monkeypatch):
    lines = []
    monkeypatch.setattr(logging.getLogger("distrl.gateway.acceptor"), "warning", lines.append)
    return lines
