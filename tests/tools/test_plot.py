import json
import sys

import pytest

from distrl import tools
from distrl.cli.results import plot_command
from distrl.core.errors import ConfigError
from distrl.tools import curves


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_run(root, *bindings, returns=(0, 1, 2), policies=("main",), **more):
    rows = [
        {"time": 10.0 * i, "policy": name, "env_steps": 100 * i, "generation": 1, "return_mean": value, **more}
        for i, value in enumerate(returns)
        for name in policies
    ]
    write_rows(root / "eval" / "metrics.jsonl", rows)
    (root / "config.gin").write_text("\n".join(["Experiment.env = 'A'", "Experiment.algorithm = @PPO()", *bindings]))
    return root


def drawn(*roots):
    pytest.importorskip("matplotlib")
    from distrl.tools import charts

    figure = charts.draw(curves.grouped([curves.read_run(root) for root in roots]))
    return figure, [[text.get_text() for text in key.get_texts()] for part in figure.subfigs for key in part.legends]


def test_seeds_share_a_band_and_other_runs_are_named_by_what_differs(tmp_path):
    figure, legends = drawn(
        make_run(tmp_path / "a", "Experiment.seed = 0", "PPO.gamma = 0.9", returns=(0, 2, 4, 6)),
        make_run(
            tmp_path / "b", "Experiment.seed = 1", "PPO.gamma = 0.9", "Runtime.linger_seconds = 1", returns=(0, 4, 8)
        ),
        make_run(tmp_path / "c", "PPO.gamma = 0.5"),
        make_run(tmp_path / "d", "Experiment.algorithm = @DQN()", "DQN.gamma = 0.5"),
        make_run(tmp_path / "e", "Experiment.env = 'B'"),
    )
    assert legends == [["PPO, gamma=0.9 (2 seeds)", "PPO, gamma=0.5", "DQN"], ["PPO"]]
    assert figure.axes[0].lines[0].get_ydata().tolist() == [0, 3, 6]
    assert len(figure.axes[0].collections) == 1


def test_time_leaves_out_a_restart_and_not_a_clone(tmp_path):
    root = make_run(tmp_path, "Policies.population = @PBT()", returns=range(5))
    rows = [(1000, 100, 1, 2), (1010, 200, 2, 12), (9000, 300, 3, 3), (9010, 400, 3, 13)]
    keys = ("time", "env_steps", "generation", "time/training")
    write_rows(root / "train" / "metrics.jsonl", [dict(zip(keys, row, strict=True), policy="main") for row in rows])
    write_rows(root / "train" / "lineage" / "main.jsonl", [{"env_steps": 150, "generation": 2, "parent": "other"}])
    assert curves.read_run(root).returns["main"].seconds.tolist() == [0, 2, 12, 15, 25]


def test_a_team_has_a_line_for_each_policy_and_a_row_for_the_sum(tmp_path):
    assert drawn(make_run(tmp_path, policies=("a", "b"), team_return_mean=3))[1] == [["a", "b"], ["team"]]


def test_a_population_shows_members_clones_and_hyperparameters(tmp_path):
    root = make_run(tmp_path, "Policies.population = @PBT()", policies=("main_0", "main_1"))
    start = {"env_steps": 0, "generation": 1, "hyperparameters": {"learning_rate": 1e-5, "gamma": 0.9}}
    clone = {"env_steps": 50, "generation": 2, "hyperparameters": {"learning_rate": 0.1, "gamma": 0.8}}
    write_rows(root / "train" / "lineage" / "main_0.jsonl", [start])
    write_rows(root / "train" / "lineage" / "main_1.jsonl", [start, clone | {"parent": "main_0"}])
    figure, legends = drawn(root)
    assert legends == [["main_0", "main_1", "clone, filled as its parent"]]
    assert [(a.get_ylabel(), a.get_yscale()) for a in figure.axes[2:]] == [
        ("learning_rate", "log"),
        ("gamma", "linear"),
    ]


@pytest.mark.parametrize("pattern", ["sweep", "sweep/*"])
def test_a_sweep_s_folder_gives_each_run_that_has_a_result_once(tmp_path, pattern):
    sweep, said = tmp_path / "sweep", []
    roots = [make_run(sweep / "trial-000" / f"seed-{seed}") for seed in (0, 1)]
    make_run(sweep / "trial-001" / "seed-0", returns=())
    (sweep / "trial-002").mkdir()
    (sweep / "best").symlink_to(roots[0])
    for name in (".owner", "results.csv"):
        (sweep / name).touch()
    runs = curves.read_runs(sorted(tmp_path.glob(pattern)), said.append)
    assert [run.root.resolve() for run in runs] == roots
    assert "trial-001/seed-0 has no eval result" in said[0]


@pytest.mark.parametrize(("suffix", "magic"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_each_format_is_written_even_after_one_eval(tmp_path, suffix, magic):
    pytest.importorskip("matplotlib")
    out = tmp_path / "new" / f"curves.{suffix}"
    assert plot_command("", [str(make_run(tmp_path, returns=[1])), f"--out={out}"]) == 0
    assert out.read_bytes().startswith(magic)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name the folder"),
        (["nowhere"], "holds no run"),
        (["s3://bucket/run"], "URL"),
        (["good", "nowhere"], "holds no run"),
        (["early"], "no eval result yet"),
        (["good", "--out=a.txt"], "ends in .png"),
        (["good"], r"pip install '\.\[plot\]'"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, arguments, words):
    make_run(tmp_path / "good")
    make_run(tmp_path / "early", returns=())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "distrl.tools.charts", raising=False)
    monkeypatch.delattr(tools, "charts", raising=False)
    with pytest.raises(ConfigError, match=words) as caught:
        plot_command("", arguments)
    assert "\n" not in str(caught.value)
