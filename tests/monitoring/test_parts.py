import logging
import resource
import socket
import subprocess
import sys
import threading
import time

import pytest

from distrl.core.algorithm import Clock
from distrl.core.errors import ConfigError, NotSaved
from distrl.core.experiment import Runtime
from distrl.core.protos import Event, read_record
from distrl.monitoring import metrics, prometheus, resources, sinks
from tests.replay.helpers import eventually


def test_a_role_s_use_includes_its_workers():
    with resources.Meter(0.1).running() as meter:
        eventually(lambda: meter.latest)
        alone = meter.latest["memory_mib"]
        with subprocess.Popen([sys.executable, "-c", "held = b'x' * 2**27\nwhile True: pass"]) as worker:
            try:
                eventually(lambda: meter.latest["memory_mib"] > alone + 100 and meter.latest["cpu_cores"] > 0.1)
            finally:
                worker.kill()


def test_many_collectors_make_few_series():
    usages = [("collect", {"cpu_cores": 0.5})] * 999 + [("collect", {"cpu_cores": 2}), ("eval", None)]
    assert resources.by_role(usages) == {"resources/collect/cpu_cores": 501.5, "resources/collect/cpu_cores_max": 2}


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, {"gpu_busy_share": 0.5, "gpu_memory_mib": 700}),
        ("1", {"gpu_busy_share": 0.8, "gpu_memory_mib": 200}),
        ("GPU-c", {"gpu_memory_mib": 400}),
        ("", {}),
        ("-1", {}),
    ],
)
def test_gpu_use_is_that_of_the_visible_devices(tmp_path, monkeypatch, visible, expected):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert resources.gpu_usage() == {}
    lines = "0, GPU-aa, 20, 100\n1, GPU-bb, 80, 200\n2, GPU-cc, [N/A], 400"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{lines}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert resources.gpu_usage() == expected


def test_a_hung_sink_holds_up_neither_the_role_nor_other_sinks(monkeypatch, caplog):
    monkeypatch.setattr(sinks, "_SLOW_SECONDS", 0.0)
    monkeypatch.setattr(sinks, "_DRAIN_SECONDS", 0.2)
    entered, release, got = threading.Event(), threading.Event(), []

    def hung(role, row):
        entered.set()
        release.wait(30)

    both, started = sinks.Sinks([hung, lambda role, row: got.append((role, row))]), time.monotonic()
    both.offer("train", {"n": 0})
    entered.wait(5)
    both.offer("train", {"n": 1})
    both.drain()
    release.set()
    assert time.monotonic() - started < 10
    eventually(lambda: got == [("train", {"n": 0}), ("train", {"n": 1})])
    assert "sink hung has been in one call" in caplog.text
    assert "Its last rows (2) are only in metrics.jsonl" in caplog.text


def test_a_sink_gets_every_row_in_order_through_an_outage_and_however_far_behind(monkeypatch, caplog):
    monkeypatch.setattr(sinks, "_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(sinks, "_FAILURES_IN_ORDER", 20_000)  # As many seconds as it is by default.
    monkeypatch.setattr(sinks, "_DRAIN_SECONDS", 1.0)
    is_up, got, count = threading.Event(), [], 10_100

    def sink(role, row):
        number = row.pop("n")
        if not is_up.is_set():
            raise ConnectionError
        time.sleep(0.25 * (number >= count - 5))
        got.append(number)

    one = sinks.Sinks([sink])
    for row in ({"n": 0}, {"has no n": 0}, *({"n": n} for n in range(1, count))):
        one.offer("train", row)
    eventually(lambda: "ConnectionError" in caplog.text)
    is_up.set()
    one.drain()
    assert got == list(range(count))
    assert "raised on 1 rows" in caplog.text


def test_what_a_full_disk_refuses_is_written_in_order_once_there_is_room(tmp_path):
    writer, path = metrics.Metrics(tmp_path), tmp_path / "metrics.jsonl"
    for steps in (10, 20):
        writer.write("main", Clock(steps), {"generation": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    logging.disable()  # The test's own output may go to a file.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        writer.rewind("main", 10, generation=2)
        writer.write("main", Clock(15), {"generation": 2})
        writer.write_gif("main", "video", b"GIF89a", 1, 1, 15)
        with pytest.raises(NotSaved):
            metrics.write_backlog()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        logging.disable(logging.NOTSET)
    writer.write("main", Clock(25), {"generation": 2})
    assert [row["env_steps"] for row in metrics.read_rows(path)] == [10, 15, 25]
    assert [row["env_steps"] for row in metrics.read_rows(tmp_path / "abandoned.jsonl")] == [20]
    assert (tmp_path / "main" / "videos" / "15.video.gif").read_bytes() == b"GIF89a"
    with max((tmp_path / "main").glob("events.*")).open("rb") as file:
        assert [Event.FromString(read_record(file)).step for _ in range(6)] == [0, 11, 11, 15, 15, 25]


def test_prometheus_without_its_extra_names_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, "prometheus_client.core", raising=False)
    with prometheus.serving(Runtime(), "train", "train", list) as port:
        assert port is None
    with pytest.raises(ConfigError, match=r"^Runtime.prometheus_port needs prometheus_client.*\.\[prometheus\]'"):
        prometheus.client()


def test_prometheus_passes_over_a_port_in_use():
    pytest.importorskip("prometheus_client")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = taken.getsockname()[1]
        with prometheus.serving(Runtime(prometheus_port=first), "train", "train", list) as port:
            assert port > first


def test_a_row_that_a_sink_never_takes_holds_up_no_other(monkeypatch, caplog):
    monkeypatch.setattr(sinks, "_RETRY_SECONDS", 0.001)
    got = []

    def sink(role, row):
        if row["x"] == 1:
            raise OSError("400 Bad Request")
        got.append(row["x"])

    one = sinks.Sinks([sink])
    for x in range(4):
        one.offer("train", {"x": x})
    one.drain()
    assert got == [0, 2, 3]
    assert "raised on 1 rows" in caplog.text
