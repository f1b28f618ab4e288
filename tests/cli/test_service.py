"""`distrl-service` without Docker. `.ci/check_docker.sh` runs it in containers."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from distrl.launch.compose import service
from distrl.system.stop import Ended
from tests.cluster import CHECKOUT


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTRL_KEY", "")
    monkeypatch.setenv("DISTRL_KEY_FILE", str(tmp_path / "key"))
    return tmp_path / "key"


def test_containers_that_start_together_get_one_key(key_file):
    def start(_):
        service.make_key_file(key_file)
        return key_file.read_text().strip()

    with ThreadPoolExecutor(8) as pool:
        (key,) = set(pool.map(start, range(8)))
    service.load_key()
    assert os.environ["DISTRL_KEY"] == key
    assert (list(key_file.parent.iterdir()), key_file.stat().st_mode & 0o777) == ([key_file], 0o600)


def test_the_users_key_wins_and_is_not_stored(key_file, monkeypatch):
    monkeypatch.setenv("DISTRL_KEY", "k" * 32)
    service.load_key()
    assert (os.environ["DISTRL_KEY"], key_file.exists()) == ("k" * 32, False)


@pytest.mark.parametrize(("name", "value"), [("DISTRL_KEY", "guessable"), ("DISTRL_KEY_FILE", "absent/key")])
def test_a_short_key_or_a_missing_volume_exits_2(key_file, monkeypatch, capsys, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit) as ending:
        service.load_key()
    said = capsys.readouterr().err
    assert (ending.value.code, "distrl key" in said, "guessable" in said) == (2, True, False)


def test_each_service_runs_its_part_of_the_plan(monkeypatch):
    for name in ("SHARDS", "LEARNERS", "WORKERS"):
        monkeypatch.setenv(f"DISTRL_{name}", "2")
    monkeypatch.setenv("DISTRL_NAME", "a")
    monkeypatch.setattr(service, "task", lambda: 7)

    def lines(name):
        """Without the gin flags, which come last."""
        return {key: " ".join(words).partition(" --gin_file")[0] for key, words in service.commands(name).items()}

    server = "--server=replay:8008,replay:8009 --root_dir=/runs/a"
    assert lines("replay") == {
        "replay:8008": "distrl-replay --port=8008 --listen=all --root_dir=/runs/a",
        "replay:8009": "distrl-replay --port=8009 --listen=all --root_dir=/runs/a/shards/1",
    }
    *others, last = lines("train").values()
    assert len(others) == 3
    assert last == f"distrl-train {server} --policies=2/2 --worker=1 --workers=127.0.0.1:8202,127.0.0.1:8203"
    assert lines("collect") == {"collect": f"distrl-collect {server} --client_port=8100 --task=7"}
    assert lines("env") == {"env": "distrl-env --collector=collect:8100 --task=7"}
    assert lines("eval") == {"eval": f"distrl-eval {server}"}


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs Docker Compose")
def test_on_torch_the_learner_and_its_gpus_are_in_the_envs_image(monkeypatch):
    files = [f"--file={name}" for name in ("docker-compose.yml", "docker/torch.yml", "docker/gpu.yml")]
    variables = {"PATH": os.environ["PATH"], "DISTRL_ENV_BASE_IMAGE": "sim"}
    rendered = subprocess.check_output(["docker-compose", *files, "config"], cwd=CHECKOUT, env=variables)
    services = yaml.safe_load(rendered)["services"]
    train = services["train"]
    assert {name for name, one in services.items() if one["image"] != train["image"]} == {"replay", "tensorboard"}
    assert (train["build"]["args"]["BASE_IMAGE"], train["environment"]["DISTRL_GPUS"]) == ("sim", "1")
    for one in services.values():
        assert not one["environment"]["DISTRL_UNUSED_ENV_IMAGE"]
        monkeypatch.setenv("DISTRL_BACKEND", one["environment"]["DISTRL_BACKEND"])
        assert "--gin_bindings=Runtime.backend = 'torch'" in service.gin_flags()


@pytest.mark.parametrize(
    ("script", "code"), [("exit 0", 0), ("exit 2", 2), ("exit 3", 3), ("mkdir once && exit 1; :", 0)]
)
def test_a_container_ends_with_its_roles_last_exit_code(tmp_path, monkeypatch, script, code):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(service, "RUNS", tmp_path)
    monkeypatch.setattr(service, "commands", lambda name: {name: ["sh", "-c", script]})
    monkeypatch.setattr(service.Supervisor, "on_signals", lambda _: None)
    assert service.supervise("eval") == code


def test_a_role_that_missed_the_end_of_training_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "root_dir", lambda: tmp_path)
    stragglers = service.Stragglers([])
    (tmp_path / "summary.json").write_text('{"status": "finished"}')
    monkeypatch.setattr(service, "_STRAGGLER_SECONDS", -1)
    with pytest.raises(Ended):
        stragglers.check()
