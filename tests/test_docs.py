import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import distrl
from tests.library.helpers import command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_gin_reference_is_in_step_with_the_code():
    expected = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["reference"]()
    assert (ROOT / "docs" / "reference.md").read_text() == expected, "Run python docs/make_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (target or page.name)).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", words.lower()).replace(" ", "-") for words in headings], target


@pytest.mark.parametrize("module", [distrl, distrl.learning, distrl.networks, distrl.testing], ids=lambda x: x.__name__)
def test_the_api_page_has_every_public_name(module):
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    assert [name for name in module.__all__ if name not in words or not hasattr(module, name)] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", ["api.md", "experiments.md", "networks.md", "your-own-env.md"])
def test_the_script_that_opens_a_page_runs(page, tmp_path):
    script = re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
    shutil.copy(ROOT / "docs" / "examples" / "corridor.py", tmp_path)
    assert "Finished" in command(tmp_path, sys.executable, "-c", script).stderr
