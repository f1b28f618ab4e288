import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pytest

from distrl.core.errors import ConfigError, did_you_mean
from distrl.core.experiment import Experiment, Runtime
from distrl.core.settings import Count, Fraction, Positive, Schedule, SettingError, Settings, scheduled
from tests.envs.toys import experiment


@dataclasses.dataclass(frozen=True)
class Knobs(Settings):
    count: Count = 1
    share: Fraction = 0.5
    limit: Positive | None = None
    flag: bool = False
    mode: Literal["a", "b"] = "a"
    layers: tuple[Count, ...] = ()
    rate: Schedule = 1.0
    extra: dict[str, Any] | None = None
    make: Callable | None = None
    inner: Runtime | None = None


@pytest.mark.parametrize(
    ("field", "given", "expected"),
    [
        ("count", 1e6, 1_000_000),
        ("count", np.int64(3), 3),
        ("share", 1, 1.0),
        ("limit", np.float32(2), 2.0),
        ("layers", [64, 32.0], (64, 32)),
        ("rate", [[0, 1], (1e3, 0)], ((0, 1.0), (1000, 0.0))),
    ],
)
def test_values_are_converted_to_their_declared_types(field, given, expected):
    assert repr(getattr(Knobs(**{field: given}), field)) == repr(expected)


@pytest.mark.parametrize(
    ("field", "given", "message"),
    [
        ("count", 0, "is 0, but must be a whole number, 1 or more"),
        ("count", 1.5, "a whole number"),
        ("count", True, "a whole number"),
        ("count", None, "a whole number"),
        ("share", 1.01, "from 0 to 1"),
        ("limit", float("nan"), "above 0, or None"),
        ("limit", float("inf"), "above 0, or None"),
        ("flag", 1, "True or False"),
        ("mode", "c", "'a' or 'b'"),
        ("layers", 64, "a list"),
        ("layers", [64, 0], "each a whole number, 1 or more"),
        ("rate", -1, r"\(env_steps, value\) points"),
        ("rate", [(0, 1, 2)], r"\(env_steps, value\) points"),
        ("rate", [], "rising env steps"),
        ("rate", [(5, 1), (5, 0)], "rising env steps"),
        ("extra", {1: 2}, "a dict"),
        ("make", "make_env", "an @reference"),
        ("inner", Runtime, r"an instance of distrl's Runtime \(in gin, an @reference with \(\)"),
        *[("limit", text, "Leave out the quotes") for text in ("3", "0.5", "3e-4", "-1", "None", "true")],
    ],
)
def test_a_wrong_value_names_its_parameter_and_what_would_do(field, given, message):
    with pytest.raises(SettingError, match=message) as caught:
        Knobs(**{field: given})
    assert caught.value.parameters[0] == f"Knobs.{field}"
    assert str(caught.value).startswith(f"Knobs.{field} is ")
    assert caught.value.exit_code == 2


def test_an_experiment_needs_an_algorithm_and_an_env():
    with pytest.raises(ConfigError, match="--gin_file"):
        Experiment(env="CartPole-v1")
    with pytest.raises(ConfigError, match="--env"):
        experiment(None)


def test_equal_settings_have_equal_json_in_any_process():
    text = Knobs(make=experiment, extra={"b": 1, "a": 2}, layers=[1, 2]).to_json()
    assert (text["Knobs.make"], text["Knobs.extra"]) == ("@experiment", "{'a': 2, 'b': 1}")
    assert text["Knobs.layers"] == "(1, 2)"


@pytest.mark.parametrize(
    ("one", "other"),
    [({"inner": Runtime()}, {"inner": Runtime(env_workers=2)}), ({"extra": {"a": [1]}}, {"extra": {"a": [2]}})],
)
def test_a_difference_at_any_depth_shows_in_the_json(one, other):
    assert Knobs(**one).to_json() != Knobs(**other).to_json()


@pytest.mark.parametrize(
    ("steps", "total", "rate", "share"),
    [(0, 100, 1, 0.5), (20, 100, 0.5, 0.4), (200, 100, 0, 0), (20, None, 0.5, 0.5)],
)
def test_schedules_interpolate_and_anneal(steps, total, rate, share):
    values = scheduled(Knobs(rate=[(10, 1), (30, 0)]), ["rate", "share"], ["share"], steps, total)
    assert values == pytest.approx({"rate": rate, "share": share})


def test_only_a_close_name_is_suggested():
    assert did_you_mean("GAMA", ["gamma", "seed"]) == " Did you mean 'gamma'?"
    assert did_you_mean("zzz", ["gamma", "seed"]) == ""
