"""`distrl fetch` with a stand-in for kubectl. `.ci/check_k8s.sh` has the real one."""

import io
import json
import os
import subprocess
import tarfile

import pytest

from distrl.core.errors import RunError
from distrl.launch.kubernetes import results
from distrl.launch.kubernetes.results import merge
from distrl.launch.kubernetes.volumes import _TAR
from tests.cluster import SCRIPTS, TIMEOUT

# A run whose Jobs are gone. Each pod is named after its part, and its volume is the folder of that name.
KUBECTL = r"""#!/bin/sh
cd "$(dirname "$0")"
case "$1 $2 $3" in
  "get deployments"*instance=run*) cat deployments.json ;;
  "get pods"*files-of=*)
    echo "{\"items\": [{\"metadata\": {\"name\": \"${3##*=}\"}, \"status\": {\"phase\": \"Running\"}}]}" ;;
  get*) echo '{"items": []}' ;;
  scale*) echo "$*" >>scaled ;;
  exec*) script=$(echo "$6" | sed "s|/data/run|$2|g"); . ./exec.sh ;;
esac
"""


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.fixture
def cluster(tmp_path):
    items = [
        {"metadata": {"name": f"run-{part}-files"}, "spec": {"selector": {"matchLabels": {"distrl/files-of": part}}}}
        for part in ("eval", "train")
    ]
    texts = {"kubectl": KUBECTL, "deployments.json": json.dumps({"items": items}), "exec.sh": 'eval "$script"'}
    write(tmp_path / "cluster", texts | {"train/train/1.npz": "old", "eval/eval/metrics.jsonl": "{}\n"})
    (tmp_path / "cluster/kubectl").chmod(0o755)
    return tmp_path / "cluster"


def fetch(cluster, *flags, path=None):
    command = [SCRIPTS / "distrl", "fetch", "--name=run", "--out=out", *flags]
    variables = os.environ | {"PATH": path or f"{cluster}:{os.defpath}"}
    options = {"cwd": cluster.parent, "env": variables, "timeout": TIMEOUT, "text": True}
    return subprocess.run(command, capture_output=True, check=False, **options)


def is_scaled_down(cluster):
    both = "scale deployment/run-train-files deployment/run-eval-files"
    return (cluster / "scaled").read_text().endswith(f"{both} --replicas=1\n{both} --replicas=0\n")


def test_a_second_fetch_replaces_only_what_the_first_brought(cluster, tmp_path):
    assert fetch(cluster).returncode == 0
    write(tmp_path / "out", {"notes.txt": "mine"})
    (cluster / "train/train/1.npz").rename(cluster / "train/train/2.npz")
    result = fetch(cluster)
    assert (result.returncode, result.stdout) == (0, "The results of run are in out.\n")
    assert files_in(tmp_path / "out") == {"notes.txt": "mine", "train/2.npz": "old", "eval/metrics.jsonl": "{}\n"}
    assert is_scaled_down(cluster)
    assert "has the results of the run run, not of other" in fetch(cluster, "--name=other").stderr


def test_a_collectors_recordings_are_fetched(cluster, tmp_path):
    found = (cluster / "deployments.json").read_text().replace("eval", "collect-0")
    write(cluster, {"deployments.json": found, "collect-0/recordings/main/a.tfrecord": "steps"})
    assert fetch(cluster).returncode == 0
    assert files_in(tmp_path / "out") == {"train/1.npz": "old", "recordings/main/a.tfrecord": "steps"}


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        ('eval "$script" | head -c 1024', 1, "cut short"),
        ('eval "$script"; echo "tar: x: Permission denied" >&2; exit 2', 1, "Permission denied"),
        ("echo Forbidden >&2; exit 1", 1, "Forbidden"),
        ("kill -TERM $PPID; exec sleep 60", 143, "signal 15"),
        ("kill -HUP $PPID; exec sleep 60", 129, "signal 1"),
        ('rm -r "$2"; eval "$script"', 1, "has written nothing"),
    ],
)
def test_a_fetch_that_fails_scales_down_and_leaves_no_files(cluster, tmp_path, script, code, words):
    write(cluster, {"exec.sh": script})
    result = fetch(cluster)
    assert result.returncode == code
    assert words in result.stderr
    assert is_scaled_down(cluster)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--name=", "--name is missing"),
        ("--name=a,b", "--name is 'a,b'"),
        ("--name=other", "no run named other"),
        ("--out=cluster", "neither an empty folder"),
        ("--out=cluster/kubectl", "neither an empty folder"),
    ],
)
def test_mistakes_exit_2_and_start_no_pod(cluster, flag, words):
    result = fetch(cluster, flag)
    assert result.returncode == 2
    assert words in result.stderr
    assert not (cluster / "scaled").exists()


def test_a_missing_kubectl_is_named(cluster, tmp_path):
    assert "no `kubectl` on PATH" in fetch(cluster, path=str(tmp_path)).stderr


def packed(*entries):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as file:
        for name, kind, target in entries:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, target, 0o4777
            file.addfile(member)
    stream.seek(0)
    return stream


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "{}/outside"])
def test_a_name_cannot_leave_the_folder(tmp_path, name):
    with pytest.raises(RunError, match="leads out"):
        results.unpack(packed((name.format(tmp_path), tarfile.REGTYPE, "")), tmp_path / "in")
    assert not (tmp_path / "outside").exists()


def test_links_pipes_and_modes_are_left_out(tmp_path):
    odd = [("up", tarfile.SYMTYPE, ".."), ("hard", tarfile.LNKTYPE, "../x"), ("pipe", tarfile.FIFOTYPE, "")]
    assert results.unpack(packed(*odd, ("up/x", tarfile.REGTYPE, "")), tmp_path / "in") == ["up", "hard", "pipe"]
    assert files_in(tmp_path) == {"in/up/x": ""}
    assert not (tmp_path / "in/up/x").stat().st_mode & 0o4111


@pytest.mark.parametrize("all_have_ended", [True, False])
def test_learners_share_one_log_and_one_summary(tmp_path, all_have_ended):
    for number in (1, 2):
        result = {"status": "finished", "env_steps": 9, "train_steps": 3, "seconds": 1, "return_mean": 30 / number}
        texts = {"train/metrics.jsonl": f"{number}\nhalf a ro", f"train/checkpoints/p{number}/9.npz": ""}
        texts["starts.jsonl"] = f"start {number}\n"
        if all_have_ended or number == 1:
            texts[f"train/checkpoints/p{number}/result.json"] = json.dumps(result)
            texts["summary.json"] = json.dumps(result | {"policies": {f"p{number}": result}})
        write(tmp_path / f"train-{number}", texts)
    write(tmp_path / "collect-0", {"recordings/p1/collect-0.tfrecord": "steps"})
    merge([tmp_path / "train-1", tmp_path / "train-2", tmp_path / "collect-0"], tmp_path / "all")
    merged = files_in(tmp_path / "all")
    assert (merged["starts.jsonl"], merged["recordings/p1/collect-0.tfrecord"]) == ("start 1\nstart 2\n", "steps")
    assert merged["train/metrics.jsonl"] == "1\n2\n"
    assert ("summary.json" in merged) == all_have_ended
    if all_have_ended:
        summary = json.loads(merged["summary.json"])
        assert (summary["return_mean"], list(summary["policies"])) == (30, ["p1", "p2"])


def test_a_recordings_count_is_packed_before_its_data(tmp_path):
    (tmp_path / "a policy").mkdir()
    for name in ("x.tfrecord", "x.tfrecord.json"):
        (tmp_path / "a policy" / name).touch()
    stream = io.BytesIO(subprocess.check_output(["sh", "-c", _TAR], cwd=tmp_path))
    with tarfile.open(fileobj=stream) as file:
        assert [one.name for one in file if one.isfile()] == ["./a policy/x.tfrecord.json", "./a policy/x.tfrecord"]
