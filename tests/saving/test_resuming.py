"""What a folder that has been used before does with other settings."""

import pytest

from distrl.config.build import make_run_spec
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.core.errors import ConfigError
from distrl.roles.train import run_folder
from distrl.roles.train.policy_state import PolicyState
from tests.cluster import SMALL_DQN
from tests.saving.storage import files_in


def start(root, *bindings, steps=None):
    """As far as a learner gets before it trains."""
    with own_gin_state():
        run_spec = make_run_spec(read_config([], [*SMALL_DQN, *bindings]))
        state = PolicyState(run_spec, run_spec.policies["main"], root)
        (root / "train").mkdir(parents=True, exist_ok=True)
        run_folder.prepare(run_spec, root, [state])
    if steps:
        state.clock.env_steps = steps
        state.save()
    return state


@pytest.mark.parametrize("binding", ["DQN.learning_rate = 0.5", "Experiment.seed = 8"])
def test_a_finished_run_refuses_settings_that_would_train_nothing(tmp_path, binding):
    start(tmp_path, steps=10_000)
    before = files_in(tmp_path)
    with pytest.raises(ConfigError, match=f"finished run.*{binding.partition(' ')[0]}"):
        start(tmp_path, binding)
    assert files_in(tmp_path) == before
    assert start(tmp_path, "Experiment.eval_episodes = 5").has_reached_its_end
    assert not start(tmp_path, binding, "Experiment.max_env_steps = 20_000").has_reached_its_end


@pytest.mark.parametrize("binding", ["DQN.activation = 'tanh'", "DQN.normalize_observations = 'running'"])
def test_weights_are_not_given_another_meaning(tmp_path, binding):
    start(tmp_path / "first", steps=100)
    with pytest.raises(ConfigError, match=binding.partition(" ")[0]):
        start(tmp_path / "first", binding)
    with pytest.raises(ConfigError, match=binding.partition(" ")[0]):
        start(tmp_path / "second", binding, f"Policies.start_from = {{'main': '{tmp_path}/first'}}")


def test_other_changes_are_printed_and_every_earlier_config_stays(tmp_path, caplog):
    for gamma in (0.1, 0.2, 0.2, 0.3):
        start(tmp_path, f"DQN.gamma = {gamma}", steps=100)
    assert "DQN.gamma is 0.3 here and 0.2 in the run so far" in caplog.text
    kept = [path.read_text() for path in sorted((tmp_path / "configs").iterdir())]
    assert [text.partition("DQN.gamma = ")[2][:3] for text in kept] == ["0.1", "0.2"]


def test_roles_compare_their_wrappers_arguments():
    def arguments(repeats):
        bindings = [*SMALL_DQN, "Experiment.wrappers = [@RepeatAction]", f"RepeatAction.num_repeats = {repeats}"]
        with own_gin_state():
            return make_run_spec(read_config([], bindings)).arguments()

    assert [arguments(n)["RepeatAction.num_repeats"] for n in (1, 8)] == ["1", "8"]
