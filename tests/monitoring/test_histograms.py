import dataclasses

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from distrl.learning import neural
from distrl.monitoring.metrics import Metrics
from distrl.roles.train.diagnostics import weights_and_gradients
from distrl.testing.bench import Bench, Constant, assert_same_state
from tests.algorithms.test_learners import ALGORITHMS


@pytest.mark.parametrize("name", ALGORITHMS)
def test_gradients_are_those_of_the_next_step_and_change_nothing(name, monkeypatch):
    monkeypatch.setattr(neural, "_XLA_LIMIT", 0)  # Compiling would take most of the test's time.
    algorithm, actions = ALGORITHMS[name]
    bench = Bench(dataclasses.replace(algorithm, normalize_observations="running"), lambda: Constant(actions))
    bench.train(1)
    learner, items = bench.learner, bench.collect()
    before = learner.state()

    def state_after_update():
        learner.update(items, bench.clock, bench.hyper)
        return learner.state()

    arrays = weights_and_gradients(learner, items, bench.clock, bench.hyper, None)
    watched = state_after_update()
    learner.load(before)
    assert_same_state(watched, state_after_update())

    learner.load(before)
    fused = learner._fused
    learner._fused = lambda rows, draws, count, hyper: fused(rows, draws, 1, hyper)
    after = state_after_update()
    gradients = {key.removeprefix("gradients/"): x for key, x in arrays.items() if key.startswith("gradients/")}
    assert any(gradient.any() for gradient in gradients.values())
    for key, gradient in gradients.items():
        expected = 0.9 * before[f"adam_mean/{key}"] + 0.1 * gradient
        np.testing.assert_allclose(after[f"adam_mean/{key}"], expected, rtol=1e-3, atol=1e-5)


def test_histograms_take_constant_and_broken_arrays(tmp_path):
    arrays = {"w/flat": np.full((2, 3), 1e20), "w/some": np.array([0, 1, np.nan]), "w/none": np.array([np.inf])}
    Metrics(tmp_path).write_histograms("main", arrays, 5)
    reader = EventAccumulator(str(tmp_path / "main")).Reload()
    counts = {tag: make_ndarray(reader.Tensors(tag)[0].tensor_proto)[:, 2].sum() for tag in reader.Tags()["tensors"]}
    assert counts == {"w/flat": 6, "w/some": 2}
