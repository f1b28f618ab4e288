import dataclasses
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from distrl.core.errors import ConfigError
from distrl.monitoring.clip import CLIP_FRAMES, CLIP_SIDE
from distrl.roles.evaluate import videos as eval_videos
from tests.tools.filmable import LAMP, make_run

imageio = pytest.importorskip("imageio.v3")


def film(root, env, moments, *bindings):
    """Returns the arguments of each `write_gif`."""
    run_spec, states = make_run(root, env, "Runtime.video_period = 100", *bindings)
    metrics = mock.Mock()
    videos = eval_videos.EvalVideos(run_spec, metrics, root, SimpleNamespace(reason=None))
    for steps, final in moments:
        newest = {
            name: SimpleNamespace(
                clock=dataclasses.replace(own.clock, env_steps=steps), weights=own.weights(), final=final
            )
            for name, own in states.items()
        }
        videos.film_due(list(run_spec.trained), newest)
    assert not (root / ".filming").exists()
    return [call.args for call in metrics.write_gif.mock_calls]


def test_there_is_one_video_for_each_period_and_one_of_the_final_weights(tmp_path):
    gifs = film(tmp_path, LAMP, [*((steps, False) for steps in (0, 60, 120, 180, 410)), (420, True)])
    assert [gif[-1] for gif in gifs] == [0, 120, 410, 420]


def test_a_long_and_wide_episode_is_shrunk_and_shown_to_its_end(tmp_path):
    ((*_, gif, width, height, _),) = film(
        tmp_path, LAMP, [(0, False)], "Experiment.env_arguments = {'steps': 1000, 'width': 960}"
    )
    frames = imageio.imread(gif, index=None)
    assert (height, width) == frames.shape[1:3] == (7, CLIP_SIDE)
    assert CLIP_FRAMES // 2 <= len(frames) <= CLIP_FRAMES
    assert (frames[0].max(), frames[-1].max()) == (0, 250)


@pytest.mark.parametrize("trouble", ["cannot render", "the bulb blew", ".[video]", "died while it was filming"])
def test_trouble_stops_the_run_with_its_cause(tmp_path, monkeypatch, trouble):
    if "video" in trouble:
        monkeypatch.setitem(sys.modules, "PIL", None)
    if "died" in trouble:
        (tmp_path / ".filming").write_bytes(b"..")
    env = "team_envs:team" if "render" in trouble else LAMP
    bindings = ["Experiment.env_arguments = {'breaks_at': 3}"] if "bulb" in trouble else []
    with pytest.raises(ConfigError, match="video_period to None") as raised:
        film(tmp_path, env, [(0, False)], *bindings)
    assert trouble in str(raised.value)
    assert not (tmp_path / ".filming").exists()


def test_one_death_while_filming_costs_no_video(tmp_path):
    (tmp_path / ".filming").write_bytes(b".")
    assert len(film(tmp_path, LAMP, [(0, False)])) == 1
