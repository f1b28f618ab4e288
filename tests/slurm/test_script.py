"""`distrl slurm` without a Slurm. Its scripts run in bash, with stand-ins for Slurm's commands."""

import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest

from distrl.cli.slurm import slurm_command
from distrl.config.gin.resolve import own_gin_state
from distrl.core.errors import ConfigError, Diverged, Interrupted, RunError
from distrl.gateway import keys
from distrl.launch.slurm.job import Job
from distrl.launch.slurm.node import SharedFolder
from distrl.launch.start import read_setup
from distrl.system.stop import Ended, Stop
from tests.cluster import CHECKOUT, TIMEOUT, as_flags

HOSTILE = """it's "$(touch pwned)" `touch pwned` $HOME {x} #1 \\ 100%j é"""
WITH_LINES = f"{HOSTILE}\nEND-OF-CONFIG\n#SBATCH --nodes=9\ntouch pwned"

# It notes what it was given, and exits with $CODE.
SRUN = f"""#!{sys.executable}
import json, os, pathlib, sys
shared = next(word for word in sys.argv if word.startswith("--shared_dir=")).partition("=")[2]
config = pathlib.Path(shared, "config.gin").read_text()
print(json.dumps({{"arguments": sys.argv, "config": config, "folder": os.getcwd(), "variables": dict(os.environ)}}))
sys.exit(int(os.environ["CODE"]))
"""


@pytest.fixture
def script(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def script(*arguments):
        with own_gin_state(), mock.patch.dict(os.environ):
            assert slurm_command("", ["--gin_file=ppo_cartpole.gin", *arguments]) == 0
        sys.stdout.flush()
        return capfd.readouterr().out

    return script


@pytest.fixture
def bash(tmp_path):
    """Runs a script whose srun exits with `code`, in a job whose state is then `state`."""
    programs = tmp_path / "bin"
    programs.mkdir()
    for name, text in {
        "srun": SRUN,
        "squeue": "#!/bin/sh\necho $STATE",
        "scontrol": '#!/bin/sh\necho "$@" >&2',
    }.items():
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)

    def bash(text, code=0, state="RUNNING", **variables):
        variables |= {"PATH": f"{programs}:{os.defpath}", "PYTHONPATH": str(CHECKOUT), "SLURM_JOB_ID": "7"}
        variables |= {"CODE": str(code), "STATE": state}
        options = {"cwd": programs, "env": variables, "timeout": TIMEOUT, "text": True, "capture_output": True}
        result = subprocess.run(["bash", "-c", text], check=False, **options)
        return result, json.loads(result.stdout.splitlines()[0])

    return bash


def requests(text):
    return re.findall(r"(?m)^#SBATCH (.*)", text.partition("\n\n")[0])


def placement(text):
    return re.findall(r"(?m)^#   \d+: (.*)", text)


def test_one_node_has_every_role_and_a_core_for_each(script):
    text = script("--num_collectors=2")
    assert placement(text) == ["replay train eval collect-0 collect-1"]
    assert requests(text) == [
        '--job-name="ppo_cartpole"',
        *("--signal=TERM@120", "--requeue", "--open-mode=append"),
        *("--nodes=1", "--ntasks-per-node=1", "--cpus-per-task=6"),
    ]


def test_shards_and_collectors_go_to_the_emptiest_node(script):
    text = script("--num_nodes=2", "--num_shards=2", "--num_collectors=5")
    assert placement(text) == ["replay-0 train eval collect-3", "replay-1 collect-0 collect-1 collect-2 collect-4"]
    assert requests(text)[-3:] == ["--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=5"]


def test_the_nodes_of_collectors_ask_for_no_gpu(script):
    text = script("--num_nodes=3", "--num_collectors=12", "--num_gpus=2", *as_flags("Runtime.learner_workers=2"))
    assert placement(text)[0] == "replay train train-worker-1 eval"
    assert requests(text)[4:] == [
        *("--nodes=1", "--ntasks-per-node=1", "--cpus-per-task=6", "--gres=gpu:4"),
        *("hetjob", "--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=6"),
    ]
    assert "\nRuntime.learner_gpus = 2\n" in text


@pytest.mark.parametrize(
    ("bindings", "roles"),
    [
        (["Experiment.num_eval_envs = 0"], "replay train collect-0"),
        (["Runtime.env_hosts = 2"], "replay train eval env-0 env-1 collect-0"),
    ],
)
def test_the_config_decides_which_roles_there_are(script, bindings, roles):
    assert placement(script(*as_flags(*bindings))) == [roles]


def test_each_learner_and_each_collector_that_needs_one_has_gpus_of_its_own():
    bindings = ["Runtime.learner_gpus = 1", "Runtime.learner_workers = 2", "Runtime.inference_device = 'gpu'"]
    job = Job(read_setup(["ppo_cartpole.gin"], bindings), num_collectors=1, num_learners=2, num_shards=1, num_nodes=1)
    (roles,) = job.nodes
    assert job.gpus(roles) == 5
    assert {name: "".join(share) for name, share in job.share_gpus(roles, "234567").items()} == {
        "train-1": "23",
        "train-1-worker-1": "23",
        "train-2": "45",
        "train-2-worker-1": "45",
        "collect-0": "6",
        "replay": "7",
        "eval": "7",
    }


@pytest.mark.parametrize(("time", "warning"), [("1", 15), ("2:00", 30), ("0:04:00", 60), ("0-0:6", 90), ("2-0", 120)])
def test_a_short_job_is_warned_later(script, time, warning):
    assert requests(script(f"--time={time}"))[1:3] == [f"--time={time}", f"--signal=TERM@{warning}"]


@pytest.mark.parametrize(
    "flag",
    [
        *("--time=soon", "--time=0", "--time=0:30", "--time=5\n", "--time="),
        *("--name=", "--name=..", "--name=a/b", "--name=a\nb"),
        *("--num_nodes=0", "--num_nodes=3", "--num_collectors=0", "--num_gpus=-1", "--num_learners=2"),
        *("--root_dir=s3://bucket/run", "--key_file=missing", "--image=distrl:1"),
    ],
)
def test_a_bad_flag_is_refused_by_name(script, flag):
    with pytest.raises(ConfigError, match=flag.partition("=")[0].removeprefix("--")):
        script(flag)


def test_what_would_fail_after_the_wait_in_the_queue_is_refused_at_once(script):
    with pytest.raises(ConfigError, match="Nothing-v0"):
        script("--env=Nothing-v0")
    with pytest.raises(ConfigError, match="learner_workers to 2"):
        script("--num_gpus=2", *as_flags("Runtime.backend = 'torch'"))


def test_values_stay_text(script, bash, tmp_path, monkeypatch):
    folder = tmp_path / WITH_LINES
    folder.mkdir()
    monkeypatch.chdir(folder)
    text = script(f"--name={HOSTILE}", f"--root_dir={WITH_LINES}", *as_flags(f"Runtime.wandb_project = {WITH_LINES!r}"))
    result, given = bash(text)
    assert (result.returncode, result.stderr, given["folder"]) == (0, "", str(folder))
    assert f"--root_dir={folder / WITH_LINES}" in given["arguments"]
    (tmp_path / "given.gin").write_text(given["config"])
    assert read_setup([str(tmp_path / "given.gin")], []).runtime.wandb_project == WITH_LINES
    assert len(requests(text)) == 7
    assert [*tmp_path.rglob("pwned"), *(folder / WITH_LINES).iterdir()] == []


def test_each_start_makes_a_key_unless_it_is_given_one(script, bash, tmp_path):
    key = keys.new()
    text = script()
    made = [bash(text)[1]["variables"][keys.VARIABLE] for _ in range(2)]
    assert made[0] != made[1]
    assert bash(text, DISTRL_KEY=key)[1]["variables"][keys.VARIABLE] == key

    (tmp_path / HOSTILE).write_text(key)
    text = script(f"--key_file={HOSTILE}")
    assert key not in text
    with mock.patch.dict(os.environ, bash(text, DISTRL_KEY=made[0])[1]["variables"], clear=True):
        assert keys.current() == key


@pytest.mark.parametrize(
    ("code", "state", "is_requeued"),
    [(143, "RUNNING", True), (143, "COMPLETING", False), *((code, "RUNNING", False) for code in (0, 1, 2, 3))],
)
def test_only_a_warned_job_requeues_itself_and_each_has_the_runs_exit_code(script, bash, code, state, is_requeued):
    result, _ = bash(script(), code, state, DISTRL_KEY=keys.new())
    assert (result.returncode, result.stderr) == (code, "requeue 7\n" if is_requeued else "")


@pytest.mark.parametrize("error", [ConfigError(), Diverged(), Interrupted(15), RunError()], ids=repr)
def test_the_end_of_one_node_stops_the_others_and_the_first_takes_its_exit_code(tmp_path, error):
    first, failing, third = (SharedFolder(tmp_path, index, Stop()) for index in range(3))
    with pytest.raises(RunError), failing.announcing_the_end():
        raise error
    with pytest.raises(type(error)) as raised:
        first.check()
    assert raised.value.exit_code == error.exit_code
    with pytest.raises(Ended):
        third.check()
