"""`distrl-service` without Docker. `.ci/check_docker.sh` runs it in containers."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from distrl.launch.compose import service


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
