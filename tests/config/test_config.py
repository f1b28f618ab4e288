import sys

import pytest

from distrl.config.build import make_run_spec
from distrl.config.gin import statements
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core.errors import ConfigError
from distrl.replay.registration import rate_limits

OPENING = "include 'dqn_cartpole.gin'\n# A comment.\n"
CLEAN = OPENING + "Experiment.max_env_steps = 100000  # Für später.\nDQN.hidden_sizes = [\n  8,\n  4,\n]\n"


def spec_of(*files, bindings=()):
    with own_gin_state():
        return make_run_spec(read_config(files, bindings))


def refusal(*files, bindings=()):
    with pytest.raises(ConfigError) as caught:
        spec_of(*files, bindings=bindings)
    return str(caught.value)


@pytest.fixture
def write(tmp_path):
    def write(content, name="my.gin"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("Experiment.env = 'CartPol-v1'", "Did you mean 'CartPole-v1'?"),
        ("Experiment.env = 'cartpole-v1'", "Did you mean 'CartPole-v1'?"),
        ("Experiment.env = 'CartPole-v9'", "Did you mean 'CartPole-v"),
        ("Experiment.env = 'no_such_module:Env-v0'", "PYTHONPATH"),
        ("Experiment.env = 'Pendulum-v1'", "Use SAC or PPO"),
        ("Experiment.env = @make_nothing", "@gin.configurable"),
        ("Experiment.algorithm = @DNQ()", "Did you mean 'DQN'?"),
        ("Experiment.algorithm = 'a2c'", "in gin, an @reference"),
        ("include 'dqn_cartpol.gin'", "Did you mean 'dqn_cartpole.gin'?"),
        ("include '~no_such_user/base.gin'", "neither a file nor a preset"),
        ("import no_such_module", "cannot import no_such_module"),
        ("DQN.learning_rat = 0.1", "Did you mean 'learning_rate'?"),
        ("DQN.num_envs = 2", "Did you mean Experiment.num_envs?"),
        ("Experimnt.seed = 1", "Did you mean 'Experiment'?"),
        ("gamma = 0.9", "DQN.gamma"),
        ("DQN.gamma = %GAMMA", "not defined"),
        ("trian/DQN.gamma = 0.9", "no reference uses the scope 'trian'"),
        ("PPO.gamma = 0.9", "does not use PPO"),
        ("distrl.PPO.gamma = 0.9", "does not use PPO"),
        ("DQN.gamma = 1.5", "from 0 to 1"),
        ("DQN.gamma = '0.9'", "Leave out the quotes"),
        ("DQN.double = 'False'", "Leave out the quotes"),
        ("DQN.batch_size = 0", "1 or more"),
        ("DQN.batch_size = 2.5", "a whole number"),
        ("DQN.batch_size = True", "a whole number"),
        ("DQN.batch_size = 1e999", "too large"),
        pytest.param(f"DQN.batch_size = {10**400}", "a whole number", id="400 digits"),
        ("DQN.hidden_sizes = 64", "a list"),
        ("DQN.activation = 'rleu'", "'relu'"),
        ("DQN.epsilon = [(100, 1.0), (0, 0.1)]", "rising env steps"),
        ("DQN.updates_per_step = 0", "above 0"),
        ("DQN.capacity = 10", "Raise the first or lower the second"),
        ("DQN.warmup_steps = 2e6", "Raise the first or lower the second"),
        ("DQN.double = true", "Write: DQN.double = True"),
        ("DQN.double = true  # It\u2019s better \u2013 mostly.", "Write: DQN.double = True"),
        ("Experiment.max_seconds = null", "Write: Experiment.max_seconds = None"),
        ("Experiment.env = CartPole-v1", "Write: Experiment.env = 'CartPole-v1'"),
        ("Experiment.env = \u2018CartPole-v1\u2019", "Write: Experiment.env = 'CartPole-v1'"),
        ("Experiment.env = \u201cCartPole-v1\u201d", 'Write: Experiment.env = "CartPole-v1"'),
        ("Runtime.precision=mixed", "in a shell, \"Runtime.precision = 'mixed'\""),
        ("Experiment.algorithm = dqn", "Write: Experiment.algorithm = @DQN()"),
        ("DQN.anneal = [learning_rate]", "'strings'"),
        ("include ppo.gin", "Write: include 'ppo.gin'"),
        ("DQN.gamma: 0.9", "Write: DQN.gamma = 0.9"),
        ("Experiment.max_env_steps = 100,000", "100_000"),
        ("Experiment.max_env_steps = 100k", "100_000"),
        ("DQN.gamma = 0,9", "0.5"),
        ("DQN.hidden_sizes = [64, 64", "never closed"),
        ("Experiment.env = 'CartPole-v1", "cannot read"),
    ],
)
def test_a_mistake_is_named_with_its_file_its_line_and_the_way_out(write, line, words):
    path = write(f"{OPENING}{line}\n")
    message = refusal(path)
    assert message.startswith(f"{path}, line 3: ")
    assert words in message
    assert "\n" not in message


def test_a_misspelt_scope_is_offered_the_one_in_use():
    bindings = ["Experiment.algorithm = @learner/DQN()", "laerner/DQN.gamma = 0.5"]
    assert "Did you mean 'learner'?" in refusal("dqn_cartpole", bindings=bindings)


def test_a_mistake_in_a_flag_is_named_with_that_flag():
    assert refusal("dqn_cartpole", bindings=["DQN.gamma=2"]).startswith("binding 'DQN.gamma=2': ")
    assert refusal("ppo_cartpol.gin").endswith("Did you mean 'ppo_cartpole.gin'?")


def test_an_algorithm_given_by_name_counts_as_the_one_in_use():
    assert "does not use PPO" in refusal("ppo_cartpole", bindings=["Experiment.algorithm = 'dqn'", "PPO.gamma = 0.9"])


def test_a_missing_env_or_algorithm_is_asked_for():
    assert "--env=" in refusal("ppo.gin")
    assert "--gin_file=" in refusal(bindings=["Experiment.env = 'CartPole-v1'"])


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [("ALE/Pong-v5", "ale_py", "atari"), ("LunarLander-v3", "Box2D", "box2d"), ("Hopper-v5", "mujoco", "mujoco")],
)
def test_an_env_whose_extra_is_missing_names_the_extra(monkeypatch, env, module, extra):
    for name in list(sys.modules):
        if name.startswith(f"gymnasium.envs.{extra}"):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in refusal("ppo.gin", bindings=[f"Experiment.env = {env!r}"])


@pytest.mark.parametrize("batch_size", [1, 256])
@pytest.mark.parametrize("ratio", [0.25, 1, 128])
@pytest.mark.parametrize("slack", [0, 100_000])
def test_any_batch_ratio_and_slack_leave_room_for_an_insert_or_a_sample(batch_size, ratio, slack):
    settings = {"batch_size": batch_size, "updates_per_step": ratio / batch_size, "slack_steps": slack}
    run_spec = spec_of("dqn_cartpole", bindings=[f"DQN.{name} = {value}" for name, value in settings.items()])
    limits = rate_limits(replay := run_spec.policies["main"].replay)
    assert limits.samples_per_insert == ratio
    assert limits.max_diff - limits.min_diff >= ratio + 1
    assert limits.min_size_to_sample <= replay.capacity


@pytest.mark.parametrize(
    "content",
    [
        *(pytest.param(CLEAN.encode(name), id=name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        pytest.param(CLEAN.encode("cp1252"), id="cp1252 in a comment"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-16"), id="Notepad"),
        pytest.param(CLEAN.replace("\n", "\r"), id="CR"),
        pytest.param(CLEAN.rstrip(), id="no last newline"),
        pytest.param(CLEAN.replace("\n", " \t\n"), id="trailing blanks"),
        pytest.param(CLEAN.replace("\nExperiment", "\n    Experiment"), id="an indented line"),
        pytest.param(CLEAN.replace("100000", "1e5"), id="1e5"),
        pytest.param(CLEAN.replace("100000", "%STEPS") + "STEPS = 100_000", id="a macro"),
        pytest.param(CLEAN + "Experiment.algorithm = @DQN", id="no brackets"),
        pytest.param(CLEAN + "Experiment.algorithm = 'dqn'", id="an algorithm by name"),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(write, content):
    experiment = spec_of(write(content)).experiment
    assert experiment == spec_of(write(CLEAN, "clean.gin")).experiment
    assert (repr(experiment.max_env_steps), experiment.algorithm.hidden_sizes) == ("100000", (8, 4))


def test_a_value_in_an_unknown_encoding_is_refused(write):
    message = refusal(write(f"{OPENING}Experiment.env = 'Für-v0'".encode("cp1252")))
    assert "line 3" in message
    assert "Save the file as UTF-8" in message


def test_an_include_is_found_beside_its_file_before_the_working_folder(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(OPENING + "Experiment.seed = 1", "base ü.gin")
    write(OPENING + "Experiment.seed = 2", "mes expériences/base ü.gin")
    assert spec_of(write("include 'base ü.gin'", "mes expériences/my.gin")).experiment.seed == 2


def test_a_file_named_like_a_preset_can_include_that_preset(write):
    assert spec_of(write(OPENING + "Experiment.seed = 3", "dqn_cartpole.gin")).experiment.seed == 3


def test_an_include_cycle_is_refused(write):
    write("include 'a.gin'", "b.gin")
    assert "a.gin -> b.gin -> a.gin" in refusal(write("include 'b.gin'", "a.gin"))


def test_includes_go_as_deep_as_stated_and_no_deeper(write):
    paths = [write("Experiment.seed = 5", "0.gin")]
    paths += [write(f"include '{n}.gin'", f"{n + 1}.gin") for n in range(statements.MAX_INCLUDE_DEPTH + 1)]
    assert read_config([paths[-2]], []).bindings["Experiment.seed"].value == 5
    assert "16 deep" in refusal(paths[-1])


def test_too_many_files_and_too_many_bytes_are_refused(write):
    write("", "empty.gin")
    assert "256 files" in refusal(write("include 'empty.gin'\n" * statements.MAX_FILES))
    assert "1 MiB" in refusal(write("#" * (statements.MAX_BYTES + 1)))


def test_a_config_of_a_newer_format_is_refused(write):
    assert "Upgrade distrl" in refusal(write("# distrl config, format 2\n" + CLEAN))


@pytest.mark.parametrize("line", ["DQN.double = true", "DQN.capacity = 10", "Experiment.env = 'CartPol-v1'"])
def test_the_command_exits_with_two_and_one_line_before_any_role_starts(make_cluster, write, line):
    path = write(OPENING + line)
    with make_cluster(f"--gin_file={path}") as cluster:
        run = cluster.run()
        cluster.wait()
    assert run.exit_code == 2
    assert run.output.startswith(f"distrl: {path}, line 3: ")
    assert run.output.count("\n") == 1
    assert not run.root.exists()
