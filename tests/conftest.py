import os
import signal

import pytest

from distrl.cli.environment import XLA_FLAGS
from tests.cluster import Cluster

os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)  # So that learners in this process run the code that roles do.

# Commands inherit an ignored signal, as under nohup, and tests send them some. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def make_cluster(tmp_path_factory):
    """Makes a `Cluster` in a new folder. Use it in a `with` block, so that no process outlasts its test or fixture."""
    return lambda *flags: Cluster(tmp_path_factory.mktemp("cluster"), *flags)
