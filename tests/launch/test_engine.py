"""What can be checked of the engine from a whole install. `tests/light/check.py` has the rest."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from distrl.core.errors import ConfigError
from distrl.engine import python as engine

SHOW = """
import importlib.util, json, sys
def main():
    print(json.dumps([sys.argv, [name for name in ("named", "other", "beside") if importlib.util.find_spec(name)]]))
"""


def test_the_engine_is_lent_the_named_module_and_the_users_folders_but_no_other_package(tmp_path, monkeypatch):
    packages, project = tmp_path / "packages", tmp_path / "project"
    (packages / "other-1.0.dist-info").mkdir(parents=True)
    project.mkdir()
    for path in (packages / "named.py", packages / "other.py", project / "beside.py"):
        path.write_text(SHOW)
        monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setenv("PYTHONPATH", str(packages))
    command = engine.command(sys.executable, "named:main", ["word", "--flag"], ["named", "absent"])
    output = subprocess.run(command.arguments, env=command.environment, capture_output=True, check=True).stdout
    assert json.loads(output) == [["word", "--flag"], ["named", "beside"]]


@pytest.mark.parametrize("value", [sys.executable, sys.prefix])
def test_the_variable_takes_a_python_or_its_venv(value, monkeypatch):
    monkeypatch.setenv("DISTRL_ENGINE", value)
    assert (engine.is_needed(), engine.find().parent) == (True, Path(sys.prefix) / "bin")


def test_a_variable_that_names_no_engine_is_refused(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    for value, words in ((tmp_path / "bare", "lacks reverb, tensorflow"), (tmp_path, "is not a Python that runs")):
        monkeypatch.setenv("DISTRL_ENGINE", str(value))
        with pytest.raises(ConfigError, match=words):
            engine.find()


def test_remove_leaves_an_engine_that_is_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    home, said = tmp_path / "distrl/engines/older", []
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    (tmp_path / "waits.py").write_text("def main(): input('started')")
    monkeypatch.syspath_prepend(tmp_path)
    command = engine.command(home / "bin/python", "waits:main", ["name"], [])
    with subprocess.Popen(
        command.arguments, env=command.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as user:
        assert user.stdout.read(7) == b"started"
        with pytest.raises(ConfigError, match="A run is using the engine"):
            engine.remove(said.append)
        user.communicate(b"\n")
    engine.remove(said.append)
    assert (said, home.exists()) == ([f"Removed {home}."], False)


def test_a_machine_that_reverb_has_no_build_for_is_sent_to_docker(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(ConfigError, match=r"no build for Linux on aarch64\. Run the server and the learner in Docker"):
        engine.install(print)
