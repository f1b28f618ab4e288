"""`distrl.train` in a real Jupyter kernel."""

import json

import pytest
from jupyter_client import KernelManager

from distrl.saving.checkpoints import Checkpoints
from tests.cluster import TIMEOUT
from tests.library.helpers import PRELUDE, environment

pytestmark = pytest.mark.slow


class Notebook:
    def __init__(self, folder):
        self.folder = folder
        self.manager = KernelManager(transport="ipc", ip=str(folder / "kernel"), connection_file=str(folder / "k.json"))
        self.manager.start_kernel(cwd=folder, env=environment() | {"IPYTHONDIR": str(folder / "ipython")})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT)

    def run(self, cell, watch=lambda message: None):
        """Returns the cell's messages."""
        messages = []
        self.client.execute_interactive(cell, timeout=TIMEOUT, output_hook=lambda m: (messages.append(m), watch(m)))
        return messages

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("nb"))
    notebook.run(PRELUDE)
    yield notebook
    notebook.close()


def printed(messages):
    return "".join(m["content"]["text"] for m in messages if m["content"].get("name") == "stdout")


def test_progress_shows_in_place_an_interrupt_saves_and_the_cell_resumes(notebook):
    cell = "print(json.dumps(distrl.train(lambda: Sign(pause=1e-4), distrl.PPO(**SMALL), steps={}, root_dir='run')))"
    interrupts = []

    def interrupt_once_it_trains(message):
        screen = message["content"].get("data", {}).get("text/plain", "")
        if "updates/s" in screen and " 0 updates/s" not in screen and not interrupts:
            interrupts.append(notebook.manager.interrupt_kernel())

    messages = notebook.run(cell.format(10**9), interrupt_once_it_trains)
    kinds, summary = [message["msg_type"] for message in messages], json.loads(printed(messages))
    assert (kinds.count("display_data"), "update_display_data" in kinds, "error" in kinds) == (1, True, False)
    assert (summary["status"], summary["train_steps"] > 0) == ("interrupted", True)
    assert Checkpoints(notebook.folder / "run", "main").latest().clock.env_steps == summary["env_steps"]
    resumed = json.loads(printed(notebook.run(cell.format(summary["env_steps"] + 3000))))
    assert (resumed["status"], resumed["return_mean"]) == ("finished", 10)
    assert resumed["env_steps"] < summary["env_steps"] + 5000


def test_a_failed_role_shows_the_cells_own_line(notebook):
    cell = "distrl.train(lambda: Sign(breaks=True), distrl.PPO(), runtime=distrl.Runtime(max_restarts=0))"
    (error,) = (message["content"] for message in notebook.run(cell) if message["msg_type"] == "error")
    assert error["ename"] == "RunError"
    assert "return self.pay / (action - action)" in error["evalue"]
