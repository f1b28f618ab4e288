"""The docs name only what exists, and their examples run."""

import ast
import contextlib
import dataclasses
import functools
import json
import os
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

import distrl
from distrl.config.gin.registry import SETTINGS
from tests.cluster import SCRIPTS
from tests.library.helpers import command
from tests.ports import free_port
from tests.replay.helpers import eventually

ROOT = Path(__file__).parents[1]
GENERATED = ("reference.md", "toolkit.md")
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FIELDS = {kind.__name__: {field.name for field in dataclasses.fields(kind)} for kind in SETTINGS}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / "docs" / page).read_text())


def broken_links(text, page):
    broken = []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / (target or page.name)
        prose = re.sub(r"(?ms)^```.*?^```$", "", path.read_text()) if anchor and path.is_file() else ""
        anchors = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in re.findall(r"(?m)^#+ (.*)", prose)]
        if not path.exists() or (anchor and anchor not in anchors):
            broken.append(f"{target}#{anchor}")
    return broken


def unknown_settings(text, _):
    named = re.findall(rf"(?<!\w)({'|'.join(FIELDS)})\.([a-z]\w*)", text)
    return [f"{kind}.{name}" for kind, name in named if name not in FIELDS[kind]]


def resolves(name):
    try:
        pkgutil.resolve_name(name)  # It imports the submodules on the way.
    except (AttributeError, ImportError):
        return False
    return True


def unknown_names(text, _):
    not_python = {"script_state", "Adam"}  # These are gin's names.
    names = re.findall(r"(?<![\w/.])distrl(?:\.[A-Za-z]\w*)+", text)
    return [name for name in names if name.split(".")[1] not in not_python and not resolves(name)]


def unknown_presets(text, _):
    own = {"config.gin", "best.gin", "launch.gin", "mine.gin", "my_dqn.gin"}
    homes = (ROOT / "gin", ROOT / "docs" / "examples")
    names = set(re.findall(r"(?<![\w>*])(\w+\.gin)\b", text)) - own
    return sorted(name for name in names if not any((home / name).exists() for home in homes))


@functools.cache
def help_of(*program):
    return subprocess.run([SCRIPTS / program[0], *program[1:], "--help"], capture_output=True, text=True, check=False)


def unknown_flags(text, _):
    commands = re.findall(r"(?m)(?:^|`|\$ )(distrl[ -][a-z0-9]+)((?: +--[^`|#\n]*))", text.replace("\\\n", ""))
    return [
        f"{program} {flag}"
        for program, rest in commands
        for flag in re.findall(r" (--\w+)", rest)
        if not re.search(rf"(?m)^  {flag}\b", help_of(*program.split()).stdout)
    ]


FAULTS = {
    broken_links: ["[a](nowhere.md)", "[a](api.md#nowhere)", "[a](#nowhere)", "[a](../distrl/nowhere.py)"],
    unknown_settings: ["`PPO.gama`", "Runtime.nothing = 3"],
    unknown_names: ["distrl.trian(", "`distrl.learning.Nothing`", "`distrl.algorithms.ppo.Nothing`"],
    unknown_presets: ["--gin_file=nothing.gin"],
    unknown_flags: ["distrl run --steps=3 --nothing", "`distrl-replay --server=a:1`"],
}


@pytest.mark.parametrize("find", FAULTS, ids=lambda find: find.__name__)
def test_the_docs_name_only_what_exists(find):
    assert [text for text in FAULTS[find] if not find(text, ROOT / "docs" / "api.md")] == []
    assert {page.name: found for page in PAGES if (found := find(page.read_text(), page))} == {}


def test_the_generated_pages_are_in_step_with_the_code():
    expected = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["pages"]()
    assert {name: (ROOT / "docs" / name).read_text() for name in GENERATED} == expected, "Run docs/make_reference.py"


def test_the_api_page_has_every_public_name():
    code = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / "api.md").read_text()))
    assert [name for name in distrl.__all__ if not re.search(rf"(distrl\.|^| ){name}\b", code)] == []


def test_every_entry_of_the_toolkit_says_what_it_is():
    assert re.findall(r"(?m)^ *- `[^`]*`$", (ROOT / "docs" / "toolkit.md").read_text()) == []


def methods_in(path):
    classes = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]
    return {f"{kind.name}.{node.name}" for kind in classes for node in kind.body if isinstance(node, ast.FunctionDef)}


def test_each_function_of_a_step_is_in_the_file_that_its_row_links_to():
    section = (ROOT / "docs" / "architecture.md").read_text().split("## One step, by file")[1].split("\n## ")[0]
    rows = re.findall(r"(?m)^\| \[`(.+?)`\]\((.+?)\) \|(.*)", section)
    assert f"these {len(rows)} files" in section
    for label, link, words in rows:
        named = set(re.findall(r"`(.+?)`", words))
        assert link == f"../distrl/{label}"
        assert named, label
        assert named - methods_in(ROOT / "docs" / link) == set(), label


def test_the_variation_of_ppo_is_quoted_from_its_example():
    assert blocks("adding-an-algorithm.md", "python")[0] in (ROOT / "docs" / "examples" / "curiosity.py").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", ["api.md", "debugging.md", "experiments.md", "networks.md", "your-own-env.md"])
def test_the_script_that_opens_a_page_trains(page, tmp_path):
    shutil.copy(ROOT / "docs" / "examples" / "corridor.py", tmp_path)
    command(tmp_path, sys.executable, "-c", blocks(page, "python")[0])
    (summary,) = (json.loads(path.read_text()) for path in tmp_path.glob("runs/*/summary.json"))
    assert (summary["status"], summary["train_steps"] > 0) == ("finished", True)


@pytest.mark.slow
def test_the_tutorial_ends_with_a_served_policy_that_follows_the_sign(tmp_path, monkeypatch):
    pytest.importorskip("tf2onnx")
    folder, port = shutil.copytree(ROOT / "docs" / "examples", tmp_path / "examples"), free_port()
    monkeypatch.setenv("PATH", f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}")
    command(folder, "sh", "-ec", "".join(blocks("tutorial.md", "sh")))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def action(sign):
        request = json.dumps({"position": [0.0], "sign": sign}).encode()
        with contextlib.suppress(OSError):
            return json.load(opener.open(f"http://127.0.0.1:{port}", request))

    with subprocess.Popen([sys.executable, "serve.py", "corridor.onnx", str(port)], cwd=folder) as server:
        try:
            assert [eventually(functools.partial(action, sign)) for sign in (0, 1)] == [{"action": 0}, {"action": 1}]
        finally:
            server.kill()
