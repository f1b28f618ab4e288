import signal

import pytest

from tests.cluster import SMALL_DQN, as_flags


def flags(name, *bindings):
    return as_flags(*SMALL_DQN, f"Experiment.env = 'tests.faults.tenants:{name}'", *bindings)


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("exits", 1, "tried to end its process"),
        ("exits_at_once", 1, "called os._exit(0)"),
        ("exits_in_c", 1, ""),
        ("crashes", -signal.SIGSEGV, "in crashes"),
    ],
)
def test_an_env_that_ends_its_process_is_a_failure_and_no_verdict_on_the_run(make_cluster, name, code, words):
    with make_cluster(*flags(name)) as cluster:
        collector = cluster.start("collect")
        cluster.wait()
    assert (collector.exit_code, words in collector.output) == (code, True), collector.output


def test_a_constructor_that_hangs_is_shown_and_timed_out(make_cluster):
    with make_cluster(*flags("hangs", "Runtime.env_timeout = 1")) as cluster:
        collector = cluster.start("collect")
        cluster.wait()
    assert collector.exit_code == 1
    assert "in hangs" in collector.output
    assert "its import or its constructor for 5 s" in collector.output


def test_a_role_keeps_its_folder_its_log_and_its_signals(make_cluster):
    with make_cluster(*flags("Squatter")) as cluster:
        role = cluster.start("eval")
        cluster.wait_until(lambda: "made 1 env" in role.output and (role.root / "eval").is_dir(), "the env")
        role.send(signal.SIGTERM)
        cluster.wait()
    assert role.exit_code == 128 + signal.SIGTERM
