import importlib
from pathlib import Path

import gymnasium

from distrl.runtime.bindings import own_gin_state
from distrl.runtime.config import make_plan, read_config
from distrl.runtime.trained import TrainedPolicy
from tests.algorithms.bench import Bench

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


def test_the_corridor_is_learned_from_its_config(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    with own_gin_state():
        experiment = make_plan(read_config([EXAMPLES / "corridor.gin"], [])).experiment
    bench = Bench(experiment.algorithm, lambda: gymnasium.make(experiment.env, **experiment.env_arguments), 16)
    bench.train(4)
    policy, env = TrainedPolicy(bench.policy, bench.weights()), gymnasium.make(experiment.env, length=5)
    assert {importlib.import_module("corridor").play(policy, env) for _ in range(10)} == {1}
