import dataclasses

import pytest

import distrl
from distrl.config import limits
from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core.errors import ConfigError
from distrl.system import machine

GIB = 2**30
COUNTS = [
    (f"{kind.__name__.lower()}.gin", f"{kind.__name__}.{field.name}")
    for kind in (distrl.PPO, distrl.DQN, distrl.SAC)
    for field in dataclasses.fields(kind)
    if type(field.default) is int
]


def check_every_role(preset, *bindings):
    env = "Pendulum-v1" if preset == "sac.gin" else "CartPole-v1"
    with own_gin_state():
        run_spec = make_run_spec(read_config([preset], [f"Experiment.env = {env!r}", *bindings]))
        limits.check_counts(run_spec.experiment)
        limits.check_collector(run_spec)
        for need in limits.server_needs(run_spec):
            limits.require_memory(*need)
        limits.check_learner(run_spec, ["main"])


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Writes files of a group above this process's."""
    (tmp_path / "membership").write_text("0::/pod/container\n")
    (tmp_path / "pod").mkdir()
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    return lambda files: [(tmp_path / "pod" / name).write_text(str(text)) for name, text in files.items()]


@pytest.mark.parametrize(("preset", "name"), COUNTS)
def test_a_count_past_64_bits_is_refused_by_name(preset, name):
    with pytest.raises(ConfigError, match=name.partition(".")[2]):
        check_every_role(preset, f"{name} = {10**30}")


@pytest.mark.parametrize(
    ("preset", "binding"),
    [
        ("dqn.gin", "DQN.capacity = 10_000_000_000_000"),
        ("dqn.gin", "DQN.batch_size = 10_000_000_000"),
        ("sac.gin", "SAC.hidden_sizes = [1_000_000, 1_000_000]"),
        ("ppo.gin", "PPO.lstm_size = 10_000_000"),
        ("ppo.gin", "PPO.batch_size = 1_000_000_000_000"),
        ("ppo.gin", "PPO.epochs = 1_000_000_000"),
        ("ppo.gin", "Experiment.num_envs = 10_000_000_000"),
    ],
)
def test_a_size_beyond_memory_is_refused_with_the_estimate_and_what_is_at_hand(preset, binding):
    with pytest.raises(ConfigError, match=r"(?s)[\d.]+ [GT]B.* is at hand") as raised:
        check_every_role(preset, binding, "Experiment.max_env_steps = None", "Experiment.max_seconds = None")
    assert binding.partition(" ")[0] in str(raised.value)


def test_a_containers_limit_counts_and_its_file_cache_does_not(cgroup):
    cgroup({"memory.max": GIB // 4, "memory.current": GIB // 4, "memory.stat": f"inactive_file {GIB // 8}"})
    assert machine.memory()[:2] == (GIB // 8, GIB // 4)
    with pytest.raises(ConfigError, match="under a cgroup limit of 268 MB"):
        check_every_role("dqn.gin", "DQN.hidden_sizes = [3000, 3000]")


def test_a_cpu_quota_counts(cgroup):
    cgroup({"cpu.max": "50000 100000"})
    assert machine.usable_cores() == 1
