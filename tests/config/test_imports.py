"""Which of a config's modules the server and the learner import."""

import sys
import textwrap

import pytest

from distrl.config.build import make_run_spec, run_spec_without_env
from distrl.config.env_description import EnvDescription
from distrl.config.gin.registry import import_without_env, marked_for_learner
from distrl.config.gin.resolve import own_gin_state, read_config
from distrl.config.gin.statements import read_statements
from distrl.config.run_settings import bind_part, bind_without_env
from distrl.core.errors import ConfigError
from tests.cluster import CHECKOUT


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, text: (tmp_path / f"{name}.py").write_text("import gin\n" + textwrap.dedent(text))


def without_env(*bindings):
    with own_gin_state():
        return bind_without_env(read_statements(["ppo.gin"], bindings))


def test_nothing_of_the_env_is_imported_and_the_config_keeps_it_all(module):
    module("a_sim", "raise SystemExit('imported')")
    lines = ["import a_sim", "Experiment.env = @a_sim.build", "build.level = %HARD", "Experiment.wrappers = [@Noisy]"]
    setup = without_env(*lines, "Experiment.eval_callback = @judge", "Physics.gravity = 3")
    assert {*lines, "Physics.gravity = 3"} <= set(setup.config.text().splitlines())


def test_a_networks_module_is_found_among_the_envs_with_the_helper_that_it_imports_late(module):
    module("b_sim", "raise SystemExit('imported')")
    module("b_helper", "@gin.configurable\ndef b_width(units=1): return units")
    module("b_net", "@gin.configurable\ndef b_sink(role, row):\n    import b_helper\n    return b_helper.b_width()")
    imports = ["import b_sim", "import b_helper", "import b_net", "Experiment.env = 'b_sim:X-v0'"]
    with own_gin_state():
        bindings = [*imports, "Runtime.metrics_sinks = [@b_sink]", "b_width.units = 7"]
        setup = bind_without_env(read_statements(["ppo.gin"], bindings))
        assert setup.runtime.metrics_sinks[0]("train", {}) == 7


def test_a_name_that_is_registered_out_of_sight_is_looked_for_in_the_envs_module_last(module):
    module("c_sim", "import gymnasium\nraise SystemExit('imported')")
    module("c_names", "gin.external_configurable(print, 'c_' + 'sink')")
    setup = without_env("import c_sim", "import c_names", "Experiment.env = 'X'", "Runtime.metrics_sinks = [@c_sink]")
    assert (setup.config.left_out, "c_names" in sys.modules) == (["c_sim"], True)


def test_a_name_that_no_role_knows_is_a_mistake(module):
    module("d_sim", "")
    setup = without_env("import d_sim", "Experiment.env = 'CartPole-v1'", "PPOO.gamma = 0.5")
    with pytest.raises(ConfigError, match=r"nothing called 'PPOO' is configurable\. Did you mean 'PPO'"):
        run_spec_without_env(setup, EnvDescription("", {}, {}, unknown=("PPOO",)))


def test_the_stored_spaces_of_format_1_give_the_run_that_the_env_gives():
    config = read_config(
        ["ppo.gin"],
        [
            "Experiment.env = 'Pendulum-v1'",
            "Experiment.wrappers = [@FrameStackObservation]",
            "FrameStackObservation.stack_size = 2",
        ],
    )
    folder = CHECKOUT / "tests/formats/v1_spaces"
    stored = EnvDescription.load(folder, config)
    with own_gin_state():
        made = make_run_spec(config)
        told = run_spec_without_env(bind_without_env(config.statements()), stored)
        assert (told.fingerprint(), told.policies["main"].layout.digest) == (
            made.fingerprint(),
            made.policies["main"].layout.digest,
        )
    assert EnvDescription.load(folder, read_config(["ppo.gin"], ["Experiment.env = 'CartPole-v1'"])) is None


def test_defaults_from_the_network_reach_only_the_envs_own_names():
    setup = without_env("Experiment.env = 'CartPole-v1'", "Experiment.wrappers = [@TimeLimit]")
    offered = [("", "distrl.TimeLimit", "max_episode_steps", value) for value in ("5", "@evil()", "1\nimport os")]
    offered += [("", "Experiment", "prefill", "'/etc'"), ("a\nimport os\n", "distrl.TimeLimit", "x", "1")]
    bindings = EnvDescription("", {}, {}, tuple(offered)).default_bindings(setup.config)
    assert [(binding.key, binding.value) for binding in bindings] == [("distrl.TimeLimit.max_episode_steps", 5)]


def test_opening_a_run_binds_the_helpers_that_it_can_import_and_passes_over_the_rest(module):
    module(
        "e_net",
        "@gin.configurable\ndef e_width(units=1): return units\n@gin.configurable\ndef e_make(): return e_width()",
    )
    lines = ["import e_net", "import e_gone", "Experiment.env = @e_make", "e_width.units = 7", "Gone.size = 2"]
    with own_gin_state():
        assert bind_part(read_statements([], lines), "Experiment.env")[0]() == 7


@pytest.mark.parametrize(
    ("name", "reading"),
    [
        ("f", "from f_helper import f_width; return f_width()"),
        ("g", "return __import__('g_' + 'helper').g_width()"),
        ("h", "import h_helper; return gin.query_parameter('h_width.units').scoped_configurable_fn()"),
    ],
)
def test_a_binding_reaches_a_helper_however_late_it_is_imported_with_what_it_refers_to(module, name, reading):
    module(f"{name}_size", f"@gin.configurable\ndef {name}_size(size=1): return size")
    module(f"{name}_helper", f"@gin.configurable\ndef {name}_width(units=1): return units")
    module(f"{name}_net", f"@gin.configurable\ndef {name}_sink(role, row): {reading}")
    lines = [f"import {name}_{part}" for part in ("size", "helper", "net")]
    lines += ["Experiment.env = 'X'", f"Runtime.metrics_sinks = [@{name}_sink]"]
    lines += [f"{name}_width.units = @{name}_size()", f"{name}_size.size = 7"]
    with own_gin_state():
        setup = bind_without_env(read_statements(["ppo.gin"], lines))
        assert f"{name}_helper" not in sys.modules
        assert setup.runtime.metrics_sinks[0]("train", {}) == 7


def test_the_launcher_marks_the_module_that_the_learner_needs(module):
    module("i_net", "@gin.configurable\ndef i_sink(role, row): pass")
    module("i_sim", "@gin.configurable\ndef i_make(): pass")
    lines = ["import i_net", "import i_sim", "Experiment.env = @i_make", "Runtime.metrics_sinks = [@i_sink]"]
    marked = marked_for_learner(read_config(["ppo.gin"], lines).statements())
    del sys.modules["i_sim"]
    assert (import_without_env(marked), "i_sim" in sys.modules) == (["i_sim"], False)
    assert [one.is_for_learner for one in marked[:2]] == [True, False]
