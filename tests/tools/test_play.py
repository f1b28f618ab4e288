import contextlib
import dataclasses
import json
import sys
from unittest import mock

import pytest

from distrl.acting.evaluation import eval_seeds
from distrl.cli.results import play_command
from distrl.core.errors import ConfigError
from distrl.envs.make import make_envs
from distrl.monitoring.metrics import read_rows
from distrl.monitoring.reporter import Reporter
from distrl.replay.messages import Publication
from distrl.roles.evaluate.evaluator import Evaluator
from distrl.roles.runner import take_turns
from distrl.saving import checkpoints
from distrl.system.stop import Stop
from distrl.tools.playback import opened
from tests.tools.filmable import LAMP, Lamp, make_run


@pytest.fixture
def played(capfd):
    def run(root, *flags):
        assert play_command("", [f"--root_dir={root}", "--json", *flags]) == 0
        return json.loads(capfd.readouterr().out)

    return run


def test_a_moved_run_gives_the_numbers_of_its_eval(tmp_path, played, monkeypatch, capfd):
    arguments = "Experiment.env_arguments = {'chatty': True}"
    run_spec, states = make_run(tmp_path / "a", LAMP, arguments, "Experiment.eval_episodes = 13", "Experiment.seed = 3")
    final = Publication(states["main"].clock, states["main"].weights(), final=True)
    monkeypatch.setattr("distrl.roles.evaluate.evaluator.Subscriber.poll", lambda _: final)
    envs = make_envs(run_spec.experiment, len(eval_seeds(run_spec.experiment)), for_eval=True)
    with contextlib.closing(envs):
        take_turns([Evaluator(run_spec, {"": envs}, mock.Mock(), tmp_path / "a", Reporter(), Stop())])
    root = (tmp_path / "a").rename(tmp_path / "b")
    with (root / "config.gin").open("a") as config:
        config.write("import long_gone\nExperiment.eval_callback = @gone\nPolicies.start_from = {'main': 'gone'}\n")
    capfd.readouterr()
    (row,), result = read_rows(root / "eval" / "metrics.jsonl"), played(root)
    for key in ("return_mean", "return_std", "length_mean", "episodes"):
        assert result[key] == row[key]
    assert played(root, "--seed=4")["returns"] != result["returns"]
    assert len(played(root, "--episodes=2")["returns"]) == 2


def test_the_whole_lineup_plays_with_checkpoints_to_match(tmp_path, played):
    _, states = make_run(tmp_path, "team_envs:team", "Policies.assignment = 'independent'")
    for name, steps in (("left", 100), ("left", 200), ("right", 104), ("right", 208)):
        states[name].clock.env_steps = steps
        states[name].save()
    checkpoints.write(states["left"].checkpoints.best, checkpoints.read(states["left"].checkpoints.paths()[-1]))
    for which, steps in {"latest": [200, 208], "100": [100, 104], "best": [0, 0]}.items():
        result = played(tmp_path, f"--checkpoint={which}")
        assert [own["env_steps"] for own in result["policies"].values()] == steps
        assert result["team_return_mean"] == sum(own["return_mean"] for own in result["policies"].values())


def test_frozen_policies_play_along_and_self_play_plays_itself(tmp_path, played):
    make_run(tmp_path / "a", "team_envs:team", "Policies.assignment = 'independent'", "Policies.frozen = ['left']")
    result = played(tmp_path / "a")
    assert (result["policy"], result["policies"]["left"]["frozen"]) == ("right", True)
    make_run(tmp_path / "b", "team_envs:duel", "Policies.population = @SelfPlay()")
    assert played(tmp_path / "b")["lineup"] == {"red": "main", "blue": "main"}
    assert played(tmp_path / "b", "--policy=main_past_0")["lineup"] == {"red": "main", "blue": "main_past_0"}


def test_a_population_plays_its_best_member(tmp_path, played):
    pbt = ("Policies.population = @PBT()", "PBT.size = 3", "PBT.ranges = {'learning_rate': (1e-4, 1e-2)}")
    for own, now, ever in zip(make_run(tmp_path, LAMP, *pbt)[1].values(), (1, 3, 2), (4, 3, 5), strict=True):
        own.checkpoints.save(dataclasses.replace(own.checkpoint(), score=now), 3)
        checkpoints.write(own.checkpoints.best, dataclasses.replace(own.checkpoint(), eval_return=ever))
    flags = ("--checkpoint=latest", "--checkpoint=best", "--policy=main_0")
    assert [played(tmp_path, flag)["policy"] for flag in flags] == ["main_1", "main_2", "main_0"]


@pytest.mark.parametrize("suffix", ["mp4", "gif"])
def test_a_video_holds_every_step_of_every_episode_and_changes_no_number(tmp_path, played, suffix):
    pytest.importorskip("imageio_ffmpeg")
    imageio = pytest.importorskip("imageio.v3")
    make_run(tmp_path, LAMP, "Experiment.env_arguments = {'render_mode': 'rgb_array'}")
    config, path = tmp_path / "config.gin", tmp_path / "new folder" / f"out.{suffix}"
    config.write_text(config.read_text().replace("rgb_array", "human"))
    assert played(tmp_path, "--episodes=2", f"--video={path}")["returns"] == played(tmp_path, "--episodes=2")["returns"]
    assert [round(frame[5, 5, 0] / 50) for frame in imageio.imiter(path)] == [0, 1, 2, 3, 4, 5] * 2


def test_a_video_that_fails_leaves_no_file(tmp_path, played):
    pytest.importorskip("imageio_ffmpeg")
    make_run(tmp_path / "run", LAMP, "Experiment.env_arguments = {'breaks_at': 3}")
    with pytest.raises(ConfigError, match=r"cannot render.*the bulb blew"):
        played(tmp_path / "run", f"--video={tmp_path / 'out.mp4'}")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("env", "flag", "words"),
    [
        (None, "--seed=0", "holds no trained policy"),
        (LAMP, "--root_dir=", "--root_dir is missing"),
        (LAMP, "--checkpoint=best", "Choose from: latest, 0"),
        (LAMP, "--policy=mian", "Did you mean 'main'"),
        (LAMP, "--video=out.avi", "ends in .mp4 or .gif"),
        (LAMP, "--video=out.mp4", r"pip install '\.\[video\]'"),
        ("team_envs:team", "--video=out.mp4", "cannot render"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, played, monkeypatch, env, flag, words):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    if env:
        make_run(tmp_path, env)
    with pytest.raises(ConfigError, match=words) as caught:
        played(tmp_path, flag)
    assert "\n" not in str(caught.value)


def test_an_env_that_has_changed_is_refused(tmp_path, played):
    make_run(tmp_path, "team_envs:team")
    with (tmp_path / "config.gin").open("a") as config:
        config.write("Experiment.env_arguments = {'continuous': True}\n")
    with pytest.raises(ConfigError, match="The env has changed since 'main' trained"):
        played(tmp_path)


def wrapped_lamp():
    return Lamp(steps=2)


def test_a_setting_that_only_the_script_had_is_left_out_only_for_an_env_that_can_stand_for_it(tmp_path):
    make_run(tmp_path, LAMP)
    config = (tmp_path / "config.gin").read_text() + "lost/distrl.python_object.path = '__main__:<lambda>'\n"
    for setting, bare in (("wrappers = [{}]", "CartPole-v1"), ("env_arguments = {{'steps': {}}}", f"tests.{LAMP}")):
        (tmp_path / "config.gin").write_text(f"{config}Experiment.{setting.format('@lost/distrl.python_object()')}\n")
        with pytest.raises(ConfigError, match="Pass --env"), opened(tmp_path, None, "latest", {"env": bare}):
            pass
        with opened(tmp_path, None, "latest", {"env": f"{__name__}:wrapped_lamp"}) as playback:
            assert playback.results()["main"]["length_mean"] == 2
