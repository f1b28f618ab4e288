"""One off-policy run, in a folder with an awkward name and behind a dead proxy, with junk put into all of its tables.

It is then restarted twice: with settings that do not fit what it saved, and with ones that do.
"""

import contextlib
import json
import re
import socket
import types

import numpy as np
import pytest

from distrl.core.algorithm import Clock
from distrl.replay import tables
from distrl.replay.messages import Publication
from distrl.replay.reverb.client import Connection
from tests.cluster import SMALL_DQN, Cluster, as_flags
from tests.replay.helpers import PATIENCE
from tests.saving.storage import files_in

pytestmark = pytest.mark.slow

NAME = "résultats 日本"
DOCUMENTS = [
    b"\xff\x00junk",
    b"[" * 100_000,
    b'{"Heartbeat": {"name": 5}}',
    b'{"outcome": "lost", "roles": null}',
    b'{"outcome": [], "roles": 1, "tables": 1}',
    b'{"EvalReport": {"generation": 1, "version": 1, "result": {"score": 1}}}',
    json.dumps({"CollectReport": {"env_steps": 10**400, "episodes": 0, "episode_sums": {}, "totals": {}}}).encode(),
]
READERS = {
    tables.episodes("main"): "train",
    tables.reports("main"): "train",
    tables.variables("main"): "collect-0",
    tables.candidates("main"): "eval",
    tables.HEARTBEATS: "replay",
}


def put_junk(connection, table, *more):
    with contextlib.closing(connection.writer(table)) as writer:
        writer.write([np.ones((1, 3, 2), np.float32)])
        writer.write([np.ones((1, 3), np.int64), np.ones((1, 2), np.uint8)])
        for data in (*DOCUMENTS, *more):
            writer.write_bytes(data)
        assert writer.flush(PATIENCE)


def log_of(run, role):
    return (run.root / "logs" / f"{role}.log").read_text()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untidy") / "mes expériences"
    folder.mkdir()
    (folder / "base ü.gin").write_text("\n".join(SMALL_DQN), "utf-8-sig")
    (folder / "my run.gin").write_text("include 'base ü.gin'\r\nExperiment.max_env_steps = 2e3\r\n", "utf-16")
    with Cluster(folder, f"--gin_file={folder / 'my run.gin'}") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def first(cluster):
    with socket.socket() as closed, cluster.braked():
        closed.bind(("127.0.0.1", 0))
        names = [f"{kind}_proxy" for kind in ("http", "https", "grpc", "all")]
        proxies = dict.fromkeys([*names, *map(str.upper, names)], f"http://127.0.0.1:{closed.getsockname()[1]}")
        run = cluster.run(name=NAME, variables=proxies | {"no_proxy": "", "NO_PROXY": "", "no_grpc_proxy": ""})
        cluster.wait_until(lambda: run.eval_rows and any(row["train_steps"] for row in run.train_rows), "training")
        with contextlib.closing(Connection(re.search(r"127\.0\.0\.1:\d+", run.output)[0])) as connection:
            good = Publication.decode(connection.newest(tables.variables("main"), PATIENCE))
            weights = good._replace(clock=Clock(version="two")).encode()
            for table in connection.info(PATIENCE).tables:
                put_junk(connection, table, weights)

            def all_noticed():
                unread = [name for name, role in READERS.items() if f"item in {name}" not in log_of(run, role)]
                # New weights can replace the junk before anybody has seen it.
                for table in {tables.variables("main"), tables.candidates("main")}.intersection(unread):
                    put_junk(connection, table, weights)
                return not unread

            cluster.wait_until(all_noticed, "a warning about each table")
    cluster.wait(run)
    return types.SimpleNamespace(exit_code=run.exit_code, output=run.output, summary=run.summary, root=run.root)


@pytest.fixture(scope="module")
def refused(cluster, first):
    def results():
        return {path: data for path, data in files_in(first.root).items() if path.parent.name != "logs"}

    before = results()
    run = cluster.run("--steps=3000", *as_flags("DQN.sequence_length = 8"), name=NAME)
    cluster.wait(run)
    return types.SimpleNamespace(exit_code=run.exit_code, output=run.output, before=before, after=results())


@pytest.fixture(scope="module")
def resumed(cluster, refused):
    run = cluster.run("--steps=3000", *as_flags("DQN.capacity = 1600", "DQN.updates_per_step = 0.5"), name=NAME)
    cluster.wait(run)
    return run


def test_awkward_paths_and_a_dead_proxy_do_not_keep_a_run_from_finishing(first):
    assert (first.exit_code, first.summary["status"]) == (0, "finished"), first.output
    assert f"distrl play '--root_dir={first.root}'" in first.output


def test_junk_in_any_table_crashes_nothing_and_is_not_learned_from(first):
    assert "restart" not in first.output
    assert not [path for path in first.root.glob("logs/*.log") if "Traceback" in path.read_text()]
    assert 2000 <= first.summary["env_steps"] < 3000
    assert first.summary["return_mean"] == 10


@pytest.mark.parametrize("table", READERS)
def test_the_user_is_told_that_junk_was_skipped(first, table):
    assert f"skipped a malformed item in {table}" in first.output


def test_a_restart_with_another_window_length_is_refused_and_harms_nothing(refused):
    assert refused.exit_code == 2
    assert "sequence_length is 8 here and 16 in the snapshot" in refused.output
    assert "Traceback" not in refused.output
    assert refused.after == refused.before


def test_a_resumed_run_has_its_experience_under_the_new_capacity_and_ratio(first, resumed):
    assert resumed.exit_code == 0, resumed.output
    assert "restoring 100 items" in log_of(resumed, "replay")
    steps, updates = (resumed.summary[key] - first.summary[key] for key in ("env_steps", "train_steps"))
    assert updates / steps == pytest.approx(0.5, abs=0.15)
