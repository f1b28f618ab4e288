import os
import stat
import subprocess

import pytest

from distrl.cli import flags
from distrl.core.errors import ConfigError
from distrl.gateway import keys
from tests.cluster import SCRIPTS
from tests.gateway.helpers import call

KEY = "0123456789abcdef" * 4


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.setenv(keys.VARIABLE, "")


def test_the_command_prints_new_keys_and_makes_their_file_private(tmp_path):
    with (tmp_path / "run.key").open("w") as file:
        os.fchmod(file.fileno(), 0o644)
        subprocess.run([SCRIPTS / "distrl", "key"], stdout=file, check=True)
    assert stat.S_IMODE((tmp_path / "run.key").stat().st_mode) == 0o600
    assert len({keys.read(str(tmp_path / "run.key"), "it"), call([], SCRIPTS / "distrl", "key")[1].strip()}) == 2


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["{}", "{}\r\n", "\n {} \n\n", '"{}"\n', "DISTRL_KEY={}\n"])
def test_a_key_file_as_people_save_it_gives_the_same_key(tmp_path, encoding, form):
    (tmp_path / "key").write_bytes(form.format(KEY).encode(encoding))
    flags.parse("", [f"--key_file={tmp_path / 'key'}"], flags.key_flag)
    assert keys.current() == KEY


@pytest.mark.parametrize("text", ["hunter2", f"{KEY} {KEY}", " "])
def test_what_is_no_key_is_refused_and_not_repeated(monkeypatch, text):
    monkeypatch.setenv(keys.VARIABLE, text)
    with pytest.raises(ConfigError, match="DISTRL_KEY does not hold a key") as raised:
        flags.parse("", [], flags.key_flag)
    assert "hunter2" not in str(raised.value)
    assert KEY not in str(raised.value)


@pytest.mark.parametrize("flag", [f"--key_file={KEY}", f"--key={KEY}", "--key_file=/dev/zero", "--key_file="])
def test_a_key_in_a_flag_is_refused_and_not_repeated(flag):
    with pytest.raises(ConfigError, match="--key") as raised:
        flags.parse("", [flag], flags.key_flag)
    assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    "command", ["distrl-replay --listen=all", "distrl-train --server=a:1 --workers=a:2,b:2 --worker=0 --listen=all"]
)
def test_listening_to_all_without_a_key_is_refused_with_the_two_commands(command):
    program, *arguments = command.split()
    code, output = call([], SCRIPTS / program, *arguments)
    assert code == 2
    assert output.splitlines()[-3::2] == ["  distrl key > run.key", "  export DISTRL_KEY=$(cat run.key)"]
