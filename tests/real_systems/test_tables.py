"""Logs as tables: what is read from them, and what is refused."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from gymnasium import spaces

import distrl
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.types import LAST
from distrl.datasets.opening import open_dataset
from distrl.datasets.tabular import readers
from distrl.datasets.tabular.dataset import save_table
from distrl.envs.spaces import to_spaces
from tests.problems.helpers import SMALL, steps_in

SPACES = to_spaces(spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,)))
CLEAN = """episode,observation_0,observation_1,action,reward,terminated
7,0.5,1,0.25,1.5,0
7,1.5,1,-0.5,2,1
8,2.5,2,1,3,0
8,3.5,2,0,4,0
8,4.5,2,-1,5,0
"""
# The observation, the action, the reward, the discount, and the next observation. Episode 8 is cut short.
STEPS = [
    [0.5, 1, 0.25, 1.5, 1, 1.5, 1],
    [1.5, 1, -0.5, 2, 0, 1.5, 1],
    [2.5, 2, 1, 3, 1, 3.5, 2],
    [3.5, 2, 0, 4, 1, 4.5, 2],
]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
D4RL = {
    "observations": np.array([[0.5, 1], [1.5, 1], [2.5, 2], [3.5, 2], [4.5, 2]]),
    "actions": np.array([[0.25], [-0.5], [1], [0], [-1]]),
    "rewards": np.array([1.5, 2, 3, 4, 5]),
    "terminals": np.array([0, 1, 0, 0, 0], bool),
    "timeouts": np.array([0, 0, 0, 0, 1], bool),
}


def read(path, its_spaces=SPACES, **options):
    dataset = open_dataset(str(path), "main", its_spaces, **options)
    return nests.concatenate(list(dataset.items(range(dataset.size), its_spaces, distrl.IQL().replay(1))))


@pytest.fixture
def log(tmp_path):
    def write(text, name="log.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        SEMICOLONS,
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper().replace("_", " "),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\n\n,,,,,\n  \n"),
        '"Boiler 3; action log' + "\n\nExported today\n" + SEMICOLONS,
        CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n").rstrip(),
        re.sub(r"[^,\n]+", lambda cell: f'"{cell[0].replace(".", ",")}"', CLEAN),
        CLEAN.replace("\n", ",\n").replace("-", "\N{MINUS SIGN}"),
        CLEAN.replace("terminated", "terminated,note").replace("0\n", '0,"two\nlines"\n').replace("1\n", "1,\n"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_steps(log, text):
    np.testing.assert_array_equal(steps_in(read(log(text))), STEPS)


def test_every_kind_of_table_gives_the_same_steps(log, tmp_path):
    frame = pd.read_csv(log(CLEAN))
    frame.to_parquet(tmp_path / "flat.parquet")
    pyarrow.parquet.write_table(pa.table({name: list(x) for name, x in D4RL.items()}), tmp_path / "lists.parquet")
    np.savez_compressed(tmp_path / "d4rl.npz", **D4RL, notes=np.array({"never": "unpickled"}))
    np.savez(tmp_path / "by_column.npz", **D4RL | {"observations": np.asfortranarray(D4RL["observations"])})
    of_arrays = pd.DataFrame({name: list(x) for name, x in D4RL.items()})
    in_memory = (D4RL, frame, frame.set_index("episode"), frame.astype(str), frame.convert_dtypes(), of_arrays)
    paths = [save_table(data, tmp_path / "saved", None, True) for data in in_memory]
    for path in (*tmp_path.glob("*.parquet"), *tmp_path.glob("*.npz"), *paths):
        np.testing.assert_array_equal(steps_in(read(path)), STEPS, str(path))


def test_no_episode_of_a_folder_goes_on_into_the_next_file(log, tmp_path):
    header, *rows = CLEAN.replace("8,", "7,").splitlines(keepends=True)
    log("".join([header, *rows[2:]]), "a.csv")
    log("".join([header, *rows[:2]]), "b.CSV")
    log("{}", "metadata.json")
    log("a lock", "~$a.csv")
    np.testing.assert_array_equal(steps_in(read(tmp_path)), STEPS)


def test_bc_needs_no_rewards_or_episodes_and_keeps_every_row(log):
    items = read(log("obs0,obs1,action\n1,2,0.5\n3,4,-0.5\n"), needs_rewards=False)
    np.testing.assert_array_equal(steps_in(items)[:, :3], [[1, 2, 0.5], [3, 4, -0.5]])


def test_with_next_observations_every_row_is_a_step_in_any_order(tmp_path):
    order = [3, 0, 1, 4, 2]
    following = D4RL["observations"] + [1, 0]
    data = {name: x[order] for name, x in (D4RL | {"next_observations": following}).items() if name != "timeouts"}
    expected = np.column_stack([*(D4RL[x] for x in ("observations", "actions", "rewards")), ~D4RL["terminals"]])
    np.testing.assert_array_equal(steps_in(read(save_table(data, tmp_path, None, True))), np.c_[expected, following])


def test_columns_are_mapped_in_the_order_given_and_to_the_fields_of_a_dict(log):
    path = log(CLEAN.replace("observation_0,observation_1,action", "Temp (°C),Valve,Power"), encoding="utf-8")
    mapped = read(path, columns={"observation": ["valve", "Temp (°C)"], "action": "power"})
    np.testing.assert_array_equal(steps_in(mapped)[:, :2], np.array(STEPS)[:, 1::-1])
    nested = to_spaces(spaces.Dict(Heat=spaces.Box(-9, 9, (1,)), valve=spaces.Discrete(3)), spaces.Box(-1, 1, (1,)))
    columns = {"observation/Heat": "Temp (°C)", "observation/valve": "Valve", "action": "Power"}
    items = read(path, nested, columns=columns)
    assert items.observation["valve"][items.step_type != LAST].tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("seed", range(4))
def test_the_steps_do_not_depend_on_where_chunks_and_pieces_end(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(readers, "_CHUNK_BYTES", 600)
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"observation_0": np.arange(300) / 64, "observation_1": 0.0, "action": 0.5, "reward": 1.0})
    frame = frame.assign(terminated=rng.random(300) < 0.1, episode=np.cumsum(rng.random(300) < 0.2))
    goes_on = (frame.episode == frame.episode.shift(-1)) & ~frame.terminated
    steps = frame[goes_on | frame.terminated]
    frame.to_csv(tmp_path / "log.csv")
    frame.to_parquet(tmp_path / "log.parquet", row_group_size=70)
    for path in (tmp_path / "log.csv", tmp_path / "log.parquet", save_table(frame, tmp_path, None, True)):
        found = steps_in(read(path))
        np.testing.assert_array_equal(found[:, 0], steps.observation_0)
        np.testing.assert_array_equal(found[:, 5], steps.observation_0 + ~steps.terminated / 64)
    lines = (tmp_path / "log.csv").read_text().replace("\n", "\n \n").splitlines()
    lines[400] = lines[400].replace("0.5,1.0", "0.5,")
    (tmp_path / "log.csv").write_text("\n".join(lines))
    with pytest.raises(ConfigError, match="row 401, column 'reward' is empty"):
        read(tmp_path / "log.csv")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("reward", "gain"), "has no column 'reward'"),
        (CLEAN.replace("observation_1", "observation_2"), "has no column 'observation_1'"),
        (CLEAN.replace("observation_1", "other"), r"of shape \(1,\), but the env's has \(2,\)"),
        ("Title\n\n" + CLEAN.replace("3.5", ""), "row 7, column 'observation_0' is empty"),
        (CLEAN.replace("3.5", "NaN"), "row 5, column 'observation_0' is empty or NaN"),
        (CLEAN.replace("3.5", "1e99"), "row 5, .* too large"),
        (CLEAN.replace("3.5", "3.5 kW"), "row 5, column 'observation_0' is '3.5 kW', which is no number"),
        (CLEAN.replace("8,3.5", "7,3.5"), "row 5, column 'episode' goes back to the episode that began in row 2"),
        (CLEAN.replace("8,3.5", ",3.5"), "row 5, column 'episode' is empty"),
        (CLEAN.replace("4,0\n", "4,2\n"), "row 5, column 'terminated' is 2, but must be 0, 1, TRUE or FALSE"),
        (CLEAN + "Total,15.5\n", "row 7 has 2 cells, and the header has 6"),
        (CLEAN.replace("terminated", "done"), "may mean that the task has ended"),
        (CLEAN.replace("terminated", "flag").replace("episode", "run"), "no column 'episode'"),
        (CLEAN.replace("terminated", "Reward"), "clash"),
        (SEMICOLONS.replace(";4;", ";1.004;"), "one decimal mark"),
        ("episode;obs_0;obs_1;action;reward\n1;1;1;1;1.004\n1;1;1;1;1\n", "may separate decimals or thousands"),
        (CLEAN + "Total,12.5,8,-0.25,15.5,1\n", "ends with a row of totals"),
        ("episode,obs_0,obs_1,action,reward\n1,1,1,1,0\n1,1,1,1,9\n", "most of its reward in the last rows"),
        (CLEAN.splitlines()[0], "holds no step"),
        ("", "is empty"),
    ],
)
def test_a_fault_is_named_with_its_file_and_row(log, text, words):
    with pytest.raises(ConfigError, match=rf"log\.csv.*{words}"):
        read(log(text))


def test_other_files_that_cannot_be_read_are_refused(log, tmp_path):
    np.savez(tmp_path / "pickled.npz", **D4RL | {"actions": D4RL["actions"].astype(object)})
    np.savez(tmp_path / "longer.npz", **D4RL | {"rewards": np.ones(4)})
    cases = {
        tmp_path / "pickled.npz": "only unpickling",
        tmp_path / "longer.npz": "'rewards' has 4",
        log(CLEAN, encoding="utf-16"): "UTF-8",
        log(CLEAN, "log.parquet"): "cannot be read as PARQUET",
        log(CLEAN, "log.xlsx"): "Save it as one of .csv",
        tmp_path / "absent.csv": "There is no file",
    }
    for path, words in cases.items():
        with pytest.raises(ConfigError, match=words):
            read(path)


def test_an_action_that_the_env_lacks_is_named(log):
    choices = to_spaces(spaces.Box(-9, 9, (2,)), spaces.Discrete(2))
    with pytest.raises(ConfigError, match=r"row 3, column 'action' is 2, but .* from 0 to 1"):
        read(log("episode,obs_0,obs_1,action,reward\n1,1,1,1,1\n1,1,1,2,1\n"), choices)


def test_without_an_env_the_spaces_follow_from_the_data(log):
    amounts = open_dataset(str(log(CLEAN)), "main").spaces
    assert (amounts.observation.shape, amounts.action.categorical, amounts.action.low) == ((2,), False, -1)
    action = open_dataset(str(log("obs,action\n0.5,1\n0.1,3.0\n")), "main", needs_rewards=False).spaces.action
    assert (action.categorical, action.shape, action.low, action.high) == (True, (), 1, 3)


def test_data_in_other_units_is_refused_unless_that_check_is_off(tmp_path):
    rng = np.random.default_rng(0)
    data = {"observation": rng.uniform(-1, 1, (200, 2)), "action": rng.uniform(-57, 57, 200)}
    path = save_table(data, tmp_path, None, False)
    with pytest.raises(ConfigError, match="other units"):
        read(path, needs_rewards=False)
    assert len(steps_in(read(path, needs_rewards=False, check_units=False))) == 200


def test_a_fault_stops_a_run_before_any_role_starts(log, tmp_path):
    frame = pd.read_csv(log(CLEAN.replace("3.5", "")))
    for dataset, place in ((tmp_path / "log.csv", "log.csv, row 5"), (frame, "DataFrame, row 3")):
        with pytest.raises(ConfigError, match=place):
            distrl.train(None, distrl.IQL(), dataset=dataset, root_dir=tmp_path / "run")
        assert not (tmp_path / "run").exists()


def test_bc_learns_from_a_dataframe_and_sac_goes_on_from_it_with_a_prefill(tmp_path):
    position = np.random.default_rng(0).uniform(-1, 1, 400)
    frame = pd.DataFrame({"x": position, "u": position / 2, "reward": 0.0, "episode": np.arange(400) // 5})
    its_spaces = (spaces.Box(-1, 1, (1,)), spaces.Box(-2, 2, (1,)))
    given = {"dataset_columns": {"observation": "x", "action": "u"}, "runtime": distrl.Runtime(one_process=True)}
    bc = distrl.BC(hidden_sizes=[16], learning_rate=0.01)
    distrl.train(distrl.External(*its_spaces), bc, dataset=frame, steps=600, root_dir=tmp_path / "bc", **given)
    policy = distrl.load_policy(tmp_path / "bc")
    assert (policy.observation_space, policy.action_space) == its_spaces
    assert policy.act([0.8]) == pytest.approx(0.4, abs=0.08)

    sac = distrl.SAC(**SMALL, normalize_observations="running", warmup_steps=300, actor_delay=1000)
    given |= {"prefill": frame, "policies": distrl.Policies(start_from={"main": str(tmp_path / "bc")})}
    summary = distrl.train("tests.problems.helpers:Steer", sac, steps=100, root_dir=tmp_path / "sac", **given)
    assert summary["train_steps"] > 0
