"""Restarts, with shell commands in place of roles."""

import pytest

from distrl.core.errors import ConfigError, Diverged, RunError
from distrl.launch.children import Child
from distrl.launch.supervisor import Supervisor, have_finished
from distrl.system.waits import Backoff


def supervise(script, said):
    supervisor = Supervisor(said.append, max_restarts=1, is_forgiven=lambda _: False)
    supervisor.children.append(Child("train", "train", ["sh", "-c", script]))
    try:
        supervisor.watch(lambda: have_finished(supervisor.children), period=0.01)
    finally:
        supervisor.shut_down()


def test_a_backoff_doubles_up_to_its_limit_and_starts_again_when_forgiven():
    backoff = Backoff(first=1, longest=5)
    assert [backoff.fail() for _ in range(2000)][:5] == [1, 2, 4, 5, 5]
    assert (backoff.fail(is_forgiven=True), backoff.failures) == (1, 1)


def test_a_role_that_crashes_is_restarted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    supervise("mkdir once && kill -9 $$; true", said := [])
    assert said == ["train was ended by SIGKILL; restart 1 of 1 in 0.25 s."]


@pytest.mark.parametrize(("code", "kind", "restarts"), [(1, RunError, 1), (2, ConfigError, 0), (3, Diverged, 0)])
def test_a_failure_that_restarts_do_not_cure_ends_the_run(code, kind, restarts):
    said = []
    with pytest.raises(RunError) as failure:
        supervise(f"exit {code}", said)
    assert (failure.type, len(said)) == (kind, restarts)
