import importlib.util
import os
import signal
from pathlib import Path

import pytest

from distrl.config.python import script_state
from distrl.config.python.modules import is_installed
from distrl.system.libraries import XLA_FLAGS
from tests.cluster import CHECKOUT, Cluster

os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)  # So that learners in this process run the code that roles do.

# TF-Agents pins a package against torch, so tests/run_torch.sh runs these in a Python of their own.
collect_ignore = [] if importlib.util.find_spec("torch") else ["with_torch"]

# Commands inherit an ignored signal, as under nohup, and tests send them some. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def _modules_of_a_tests_project(loaded, usual=script_state._importable_later):
    """What other tests have imported is no part of a call's script, and would be slow to import afresh."""
    files = {name: Path(loaded[name].__file__) for name in usual(loaded)}
    return [name for name, file in files.items() if not (file.is_relative_to(CHECKOUT) or is_installed(file))]


script_state._importable_later = _modules_of_a_tests_project


@pytest.fixture(scope="session")
def make_cluster(tmp_path_factory):
    """Makes a `Cluster` in a new folder. Use it in a `with` block, so that no process outlasts its test or fixture."""
    return lambda *flags: Cluster(tmp_path_factory.mktemp("cluster"), *flags)
