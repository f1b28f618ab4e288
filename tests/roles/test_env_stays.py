"""Only collect and eval touch the env, and they make no more of it than they step."""

import json
import signal
import subprocess

import pytest

from tests.cluster import SCRIPTS, as_flags
from tests.library.helpers import PRELUDE, command
from tests.population.helpers import SMALL_PPO

pytestmark = pytest.mark.slow

SEATS = """
import fcntl, os, sys, gin

def note(**entry):
    with open("journal.jsonl", "a") as journal:
        print(json.dumps({"process": os.path.basename(sys.argv[0]), "argv": sys.argv, **entry}), file=journal)

note(event="import")

@gin.configurable
class Seat(Sign):
    def __init__(self, distrl_role, distrl_index, seats=99, pay=1.0):
        super().__init__(pay)
        self.observation_space = gymnasium.spaces.Box(-1, int(os.environ.get("HIGH", 1)), (1,))
        self.lock = open(f"seat-{distrl_index % seats}", "w")
        fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        note(event="make", role=distrl_role, index=distrl_index)
"""
FLAGS = as_flags(
    *SMALL_PPO, "import seats", "Experiment.env = @Seat", "Seat.pay = 2.0", "Experiment.max_env_steps = 1500"
)


@pytest.fixture
def cluster(make_cluster):
    with make_cluster(*FLAGS) as cluster:
        (cluster.folder / "seats.py").write_text(PRELUDE + SEATS)
        yield cluster


def journal(cluster, event):
    entries = map(json.loads, (cluster.folder / "journal.jsonl").read_text().splitlines())
    return [entry for entry in entries if entry["event"] == event]


def probe(cluster, what):
    words = [SCRIPTS / "distrl", "status", f"--server={cluster.address}", f"--probe={what}"]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    return result.returncode, result.stdout


def test_the_server_and_the_learner_wait_for_the_spaces_and_later_have_them_in_their_folder(cluster):
    server, learner = cluster.start("replay"), cluster.start("train")
    cluster.wait_until(lambda: "waiting for the env's spaces" in server.output, "the server's reason")
    cluster.wait_until(lambda: "no collector or eval has brought them" in learner.output, "the learner's reason")
    assert probe(cluster, "server")[0] == 0
    code, words = probe(cluster, "run")
    assert (code, "Start distrl-collect" in words) == (4, True)
    stranger = cluster.start("collect", "--env=CartPole-v1", name="stranger")
    cluster.wait(stranger)
    assert (stranger.exit_code, "Experiment.env is 'CartPole-v1' here and @Seat there" in stranger.output) == (2, True)

    cluster.start("collect", "--task=0")
    cluster.start("eval")
    cluster.wait()
    assert learner.summary["return_mean"] == 20
    assert {entry["process"] for entry in journal(cluster, "import")} == {"distrl-collect", "distrl-eval"}
    assert {"import seats", "Seat.pay = 2.0", "Seat.seats = 99"} <= set(
        (learner.root / "config.gin").read_text().split("\n")
    )

    # The server's folder is new, so the spaces can only come from the learner's.
    cluster.start("replay", "--steps=100000", name="new"), cluster.start("train", "--steps=100000")
    cluster.wait_until(lambda: (cluster.status() or {}).get("roles"), "the learner to join")
    changed = cluster.start("collect", "--task=0", variables={"HIGH": "2"})
    cluster.wait(changed)
    assert (changed.exit_code, "observation/high is 2.0 here and 1.0 there" in changed.output) == (2, True)


@pytest.mark.parametrize("vectorization", ["plain", pytest.param("subprocess", marks=pytest.mark.slow)])
def test_each_env_of_a_run_has_an_index_of_its_own_and_there_is_no_spare(cluster, vectorization):
    settings = as_flags(
        "Experiment.num_envs = 2", "Experiment.eval_episodes = 10", f"Experiment.vectorization = '{vectorization}'"
    )
    run = cluster.run("--num_collectors=2", *settings)
    cluster.wait()
    assert run.exit_code == 0, run.output
    made = journal(cluster, "make")
    assert sorted((entry["index"], entry["role"]) for entry in made) == list(enumerate(["eval"] * 2 + ["collect"] * 4))
    assert not any("run" in entry["argv"] for entry in made)
    assert run.eval_rows[-1]["episodes"] == 10


def test_a_single_simulator_trains_with_eval_off(cluster):
    crowded = cluster.run(*as_flags("Seat.seats = 1"), name="crowded")
    cluster.wait()
    assert crowded.exit_code == 1
    assert "This run makes 4 in each collector and 4 in eval" in crowded.output
    assert "fcntl.flock(self.lock" in crowded.output

    settings = as_flags("Seat.seats = 1", "Experiment.num_envs = 1", "Experiment.num_eval_envs = 0")
    run = cluster.run(
        *settings, *as_flags("Experiment.eval_period = 200", "Experiment.stop_at_return = 18"), "--steps=20000"
    )
    cluster.wait()
    assert run.exit_code == 0, run.output
    assert (run.summary["return_of"], run.summary["return_mean"] >= 18) == ("collectors", True)
    assert run.summary["env_steps"] < 20_000
    assert "Eval is off; the collectors' return" in run.output
    assert not (run.root / "eval").exists()
    played = command(cluster.folder, SCRIPTS / "distrl", "play", "--root_dir=run", "--checkpoint=best", "--json")
    assert json.loads(played.stdout)["return_mean"] == 20
    command(cluster.folder, SCRIPTS / "distrl", "plot", "run", "--out=curves.png")


def test_ctrl_c_while_an_env_is_being_made_leaves_nothing_running(make_cluster):
    with make_cluster(*as_flags(*SMALL_PPO), "--env=slow:make") as cluster:
        (cluster.folder / "slow.py").write_text("import time\ndef make():\n    open('begun', 'w')\n    time.sleep(999)")
        run = cluster.run()
        cluster.wait_until((cluster.folder / "begun").exists, "the env's constructor")
        run.send(signal.SIGINT)
        cluster.wait()
        assert (run.exit_code, run.survivors) == (130, [])
