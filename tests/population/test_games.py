"""Self-play in a turn-based game, and what eval and `distrl play` make of it."""

import json
import subprocess

import pytest

from distrl.acting.episodes import Episode
from distrl.acting.matches import is_competitive, likeliest_rating
from distrl.launch.local.display import closing_words
from tests.cluster import CHECKOUT, SCRIPTS, TIMEOUT
from tests.in_process import run_in_process

pytestmark = pytest.mark.slow

NIM = ["Experiment.env = 'tests.turn_envs:Nim'", "Experiment.num_envs = 8", "Experiment.eval_episodes = 40"]
SMALL = ["PPO.batch_size = 256", "PPO.hidden_sizes = [32]", "PPO.learning_rate = 0.01", "Experiment.eval_period = 4000"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("nim") / "run"
    length = ("SelfPlay.period = 4000", "Experiment.max_env_steps = 30_000")
    return run_in_process(root, *NIM, *SMALL, *length, gin_file="selfplay.gin")


def play(run, *flags):
    command = [SCRIPTS / "distrl", "play", f"--root_dir={run.root}", *flags]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=TIMEOUT, check=False)


def test_eval_reports_each_seat_against_a_random_player_and_a_rating(run):
    first, *_, last = (row for row in run.eval_rows if row["policy"] == "main")
    assert last["against/random/first/wins"] == 1
    assert last["against/random/second/wins"] + last["against/random/second/losses"] == pytest.approx(1)
    assert last["against/random/second/draws"] == 0
    assert run.summary["return_mean"] == last["against/random/return_mean"] > 0.6
    assert abs(first["rating"]) < 150 < last["rating"]


def test_play_pits_two_policies(run):
    seats = json.loads(play(run, f"--against={run.root}@best", "--json").stdout)["seats"]
    assert seats["first"]["wins"] == 1
    assert seats["second"]["losses"] > 0.6
    assert "main as first, against random: 100.0% wins, 0.0% draws, 0.0% losses" in play(run, "--against=random").stdout
    assert "is no folder" in play(run, "--against=randm").stderr


def test_a_past_version_plays_from_every_seat(run):
    seats = json.loads(play(run, "--policy=main_past_0", "--against=random", "--json").stdout)["seats"]
    assert list(seats) == ["first", "second"]


def test_the_closing_words_lead_to_games_against_an_opponent(run):
    result, command, *_ = closing_words(run.root, []).splitlines()
    assert "against its opponents" in result
    assert command.endswith("--against=random")


def test_a_population_is_ranked_against_a_stored_opponent(run, tmp_path):
    pbt = ["Policies.population = @PBT()", "PBT.size = 2", "PBT.period = 2000", "PBT.ranges = {'gamma': (0.9, 1)}"]
    more = [
        f"Policies.opponents = ['{run.root}']",
        "Experiment.max_env_steps = 5000",
        "Experiment.eval_period = 1000",
    ]
    rows = run_in_process(tmp_path, *NIM, *SMALL, *pbt, *more, gin_file="ppo.gin")
    assert rows.summary["status"] == "finished"
    scores = {row["population/score"] for row in rows.train_rows if "population/score" in row}
    assert scores
    assert scores <= {row["against/run/return_mean"] for row in rows.eval_rows}


def test_a_rating_gives_the_odds():
    assert likeliest_rating([(100, [1] * 9 + [0.5])]) == pytest.approx(500, abs=0.1)  # 10 points of 11.
    assert likeliest_rating([(0, [1, 1]), (200, [0, 0])]) == pytest.approx(100, abs=0.1)


@pytest.mark.parametrize(
    ("returns", "expected"),
    [([(1, -1), (0, 0)], True), ([(1, 0), (0, 1)], True), ([(3, 3)], False), ([(1, 2), (4, 1)], False)],
)
def test_only_games_with_winners_get_an_opponent_by_default(returns, expected):
    assert is_competitive([Episode(1, dict(zip("ab", pair, strict=True))) for pair in returns]) == expected
