"""The live view of `distrl run`, and its closing words."""

import dataclasses
import io
import json
import shlex
import subprocess

import pytest
from rich.console import Console

from distrl.launch.local import display, screen
from distrl.launch.local.display import closing_words, leading_returns
from distrl.launch.local.screen import Progress, RoleState


def role(name, **changes):
    plain = {"state": "alive", "activity": "collecting", "stalled": 0.0, "heartbeat_age": 0.1, "time_shares": {}}
    return plain | {"name": name, "role": name.partition("-")[0], "policies": {"main": {"lag": 1.25}}} | changes


def moment(*roles):
    table = {"policy": "main", "queue": False, "size": 250, "max_size": 1000, "min_size": 1, "steps_per_item": 32}
    status = {"outcome": None, "roles": list(roles), "tables": {"episodes/main": table}}
    children = [("replay", None), *((own["name"], None) for own in roles)]
    return Progress(
        status, children, 123_456_789, 999_999_999, 1_234_567, 98_765, 3 * 86400, [-12345.6, 0, 98765.4] * 50
    )


def drawn(of, width=200, **options):
    console = Console(file=io.StringIO(), width=width, **options)
    console.print(screen.screen(of, width))
    return console.file.getvalue()


def test_the_screen_has_every_part_within_80_columns():
    text = drawn(moment(role("train", time_shares={"training": 0.9}), role("collect-0"), role("eval")))
    parts = (
        "12%",
        "123M of 1000M steps",
        "3 d 0 h left",
        "98,765.4",
        "1,234,567 steps/s",
        "98,765 updates/s",
        "25% full",
    )
    for words in (*parts, "policy lag 1.2", "replay ok", "collect-0 ok", "The learner is the bottleneck"):
        assert words in text
    assert max(map(len, text.splitlines())) <= 80


def test_among_many_roles_those_in_trouble_are_named_and_the_rest_counted():
    roles = [role("train"), *(role(f"collect-{task}") for task in range(40))]
    roles += [role("collect-40", state="silent", heartbeat_age=9), role("collect-41", stalled=30)]
    busy = moment(*roles)
    text = " ".join(drawn(dataclasses.replace(busy, children=[*busy.children, ("eval", RoleState.RESTARTING)])).split())
    for words in ("collect x40 ok", "collect-40 silent", "collect-41 stuck", "eval restarting", "Not healthy"):
        assert words in text


@pytest.mark.parametrize("width", [40, 80])
def test_a_run_that_is_starting_fits_a_narrow_terminal(width):
    text = drawn(Progress(children=[("replay", None), ("train", None)], max_env_steps=10), width)
    assert "train starting" in text
    assert max(map(len, text.splitlines())) <= width


def test_no_color_is_respected():
    def coloured(**variables):
        return "[36m" in drawn(moment(role("train")), force_terminal=True, _environ={"TERM": "xterm", **variables})

    assert (coloured(), coloured(NO_COLOR="1")) == (True, False)


@pytest.mark.parametrize(
    ("values", "bars"), [([], ""), ([3], "▁"), ([0, 7, 14], "▁▅█"), ([0, 0, 4, 4, 7, 7, 0, 0], "▁▅█▁")]
)
def test_a_sparkline_spans_the_whole_history(values, bars):
    assert screen.sparkline(values, 4) == bars


def test_the_returns_shown_are_the_leaders_or_its_teams():
    rows = [{"policy": name, "return_mean": value} for name, value in [("a", 9), ("b", 1), ("a", 2), ("b", 3)]]
    assert leading_returns(rows, ["a", "b"]) == ([1, 3], "b")
    assert leading_returns([row | {"team_return_mean": 5} for row in rows], ["a"]) == ([5, 5], "team")
    assert leading_returns([row | {"team_return_mean": 0} for row in rows], ["a"]) == ([9, 2], "")


@pytest.mark.parametrize(("status", "steps"), [("finished", "--steps=200000"), ("interrupted", "--steps=1e5")])
def test_the_closing_commands_can_be_pasted(tmp_path, status, steps):
    (root := tmp_path / "my run").mkdir()
    summary = {"status": status, "env_steps": 100_352, "seconds": 75, "return_mean": 0.95, "policies": {"main": {}}}
    (root / "summary.json").write_text(json.dumps(summary))
    assert "distrl play" not in closing_words(root, [])
    (root / "train/checkpoints/main").mkdir(parents=True)
    (root / "train/checkpoints/main/1.npz").touch()
    result, play, plot, resume = closing_words(root, ["--gin_bindings=PPO.gamma = 0.9", "--steps=1e5"]).splitlines()
    assert "100,352 steps in 1 min 15 s" in result
    assert ("Final return: 0.950" in result) == (status == "finished")
    assert shlex.split(play)[1:] == ["distrl", "play", f"--root_dir={root}"]
    assert shlex.split(plot)[1:4] == ["distrl", "plot", str(root)]
    assert shlex.split(resume)[1:] == ["distrl", "run", "--gin_bindings=PPO.gamma = 0.9", steps]


def test_a_thousand_collectors_in_trouble_are_counted_too():
    text = drawn(moment(role("train"), *(role(f"collect-{task}", state="silent") for task in range(1000))))
    assert "collect x1000 silent" in text
    assert len(text.splitlines()) < 15


@pytest.mark.parametrize("binding", ["a = 'b'", "a = '$HOME'", "a = '`id`'", "a = '\\\\'", 'a = "it\'s"', "a = 'b!!'"])
def test_a_shell_reads_a_suggested_command_as_it_was_given(binding):
    line = display._quoted(["printf", "%s", binding])
    assert subprocess.check_output(["bash", "-c", line], text=True) == binding
    assert ('"a = ' in line) == (binding == "a = 'b'")
