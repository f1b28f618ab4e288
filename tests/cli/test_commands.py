"""What the commands do short of training."""

import os
import socket
import subprocess

import pytest

from distrl.cli import flags
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core.errors import ConfigError
from distrl.system.process import exit_if_stdout_closes
from tests.cluster import CHECKOUT, SCRIPTS, TIMEOUT

PRESETS = sorted(path.name for path in (CHECKOUT / "gin").glob("*.gin"))
# The presets whose names don't say their algorithm, and those that need an extra.
ALGORITHM_OF = {
    "explore.gin": "dqn",
    "her.gin": "sac",
    "bench_pong.gin": "ppo",
    "pbt_cartpole.gin": "ppo",
    "r2d2_cartpole.gin": "dqn",
    "reinforce_cartpole.gin": "stockagent",
    "selfplay.gin": "ppo",
    "td3_pendulum.gin": "stockagent",
}
MODULE_OF = {
    "pong": "ale_py",
    "spread": "mpe2",
    "foraging": "lbforaging",
    "atari": "ale_py",
    "hopper": "mujoco",
    "lunarlander": "Box2D",
    "minigrid": "minigrid",
    "minatar": "minatar",
}
GENERAL_PRESETS = {
    "random.gin": "CartPole-v1",
    "ppo.gin": "CartPole-v1",
    "impala.gin": "CartPole-v1",
    "dqn.gin": "CartPole-v1",
    "dqn_efficient.gin": "CartPole-v1",
    "explore.gin": "CartPole-v1",
    "sac.gin": "Pendulum-v1",
    "sac_efficient.gin": "Pendulum-v1",
    "selfplay.gin": "tests.turn_envs:Nim",
}
GENERAL_PRESETS |= dict.fromkeys(
    ("dreamer.gin", "dreamer_1m.gin", "dreamer_12m.gin", "bc.gin", "iql.gin"), "CartPole-v1"
)
GENERAL_PRESETS |= {
    "her.gin": "tests.problems.helpers:Reach",
    "her_dqn.gin": "benchmarks.problem_envs:BitFlip",
    "mappo.gin": "benchmarks.problem_envs:LuckyTeam",
    "ppo_sets.gin": "benchmarks.problem_envs:Heaviest",
}
COMMON_FLAGS = ("--gin_file", "--gin_bindings", "--gin_param", "--root_dir", "--env", "--steps", "--seed")


@pytest.fixture
def call(tmp_path):
    def call(line, **variables):
        script, *arguments = line.split()
        options = {"cwd": tmp_path, "env": os.environ | variables, "timeout": TIMEOUT}
        return subprocess.run([SCRIPTS / script, *arguments], capture_output=True, text=True, check=False, **options)

    return call


@pytest.mark.parametrize(
    ("line", "unbuffered"), [("distrl presets", "1"), ("distrl presets", ""), ("distrl-eval -h", "")]
)
def test_a_command_ends_quietly_when_its_reader_has_left(line, unbuffered):
    script, *arguments = line.split()
    reader, writer = os.pipe()
    os.close(reader)
    options = {"env": os.environ | {"PYTHONUNBUFFERED": unbuffered}, "timeout": TIMEOUT, "stderr": subprocess.PIPE}
    with os.fdopen(writer) as pipe:
        result = subprocess.run([SCRIPTS / script, *arguments], stdout=pipe, check=False, **options)
    assert (result.returncode, result.stderr) == (141, b"")


def test_another_broken_pipe_is_still_an_error():
    with pytest.raises(BrokenPipeError, match="simulator"), exit_if_stdout_closes():
        raise BrokenPipeError("the simulator's")


def bindings(*arguments):
    return flags.bindings(flags.parse("", arguments, flags.config_flags)[0])


@pytest.mark.parametrize(
    ("command", "own_flags"),
    [
        ("distrl run", ["--num_collectors"]),
        ("distrl-replay", ["--port", "--listen"]),
        ("distrl-train", ["--server"]),
        ("distrl-collect", ["--server", "--task"]),
        ("distrl-eval", ["--server"]),
    ],
)
def test_help_lists_the_flags_without_importing_tensorflow(call, command, own_flags):
    result = call(f"{command} --help", PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0
    assert result.stdout.startswith(f"Usage: {command} ")
    assert {*COMMON_FLAGS, *own_flags} <= set(result.stdout.split())
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "distrl" in imported
    assert not imported & {"tensorflow", "tf_agents", "reverb"}


def test_presets_are_listed_with_a_description(call):
    result = call("distrl presets")
    described = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    assert (result.returncode, list(described)) == (0, PRESETS)
    assert all(words.endswith(".") for words in described.values())


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_makes_a_plan(name):
    if module := MODULE_OF.get(name.removesuffix(".gin").rpartition("_")[2]):
        pytest.importorskip(module)
    env = [f"Experiment.env = {GENERAL_PRESETS[name]!r}"] if name in GENERAL_PRESETS else []
    env += ["Experiment.dataset = 'data'"] * (name in ("bc.gin", "iql.gin"))
    with own_gin_state():
        run_spec = make_run_spec(read_config([name], env))
        assert all(own.layout.item_bytes > 0 for own in run_spec.policies.values())
    assert type(run_spec.experiment.algorithm).__name__.lower() in ALGORITHM_OF.get(name, name)


def test_gin_param_and_gin_bindings_make_one_list_in_order():
    assert bindings("--gin_param=a", "--gin_bindings=b", "--gin_param", "c") == ["a", "b", "c"]


def test_shortcuts_come_after_bindings_and_so_override_them():
    assert bindings("--steps=1e5", "--seed=0", "--env=my.envs:Id-v0", "--gin_bindings=Experiment.seed=3") == [
        "Experiment.seed=3",
        "Experiment.env = 'my.envs:Id-v0'",
        "Experiment.max_env_steps = 100000",
        "Experiment.seed = 0",
    ]


@pytest.mark.parametrize("value", ["0", "-5", "1.5", "inf", "nan", "10k", ""])
def test_steps_must_be_a_positive_whole_number(value):
    with pytest.raises(ConfigError, match=r"--steps=.*(whole number|positive integer)"):
        bindings(f"--steps={value}")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("distrl rum", "Did you mean 'run'?"),
        ("distrl run --step=5", "Did you mean '--steps'?"),
        ("distrl run ppo.gin", "Unexpected argument 'ppo.gin'"),
        ("distrl run --num_collectors=0", "--num_collectors=0"),
        ("distrl run --gin_file=ppo_cartpol.gin", "Did you mean 'ppo_cartpole.gin'?"),
        ("distrl run --gin_file=ppo.gin", "--env="),
        ("distrl run --gin_file=dqn.gin --env=Pendulum-v1", "Use SAC or PPO"),
        ("distrl-replay --listen=everyone", "loopback|all"),
        ("distrl-replay --port=70000", "--port=70000"),
        ("distrl-train --gin_file=ppo_cartpole.gin", "--server is missing"),
        ("distrl-eval --server=localhost", "HOST:PORT"),
        ("distrl-collect --task=-1", "--task=-1"),
    ],
)
def test_a_mistake_exits_with_two_and_one_line_and_writes_nothing(call, tmp_path, line, words):
    result = call(line)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1), result.stderr
    assert words in result.stderr
    assert not list(tmp_path.iterdir())


def test_replay_refuses_a_port_that_is_taken(call):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = call(f"distrl-replay --gin_file=ppo_cartpole.gin --port={port}")
    assert result.returncode == 2
    assert f"Cannot listen on port {port}" in result.stderr
