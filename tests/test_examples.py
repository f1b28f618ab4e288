import importlib
from pathlib import Path

import gymnasium

from distrl.acting.trained import TrainedPolicy
from distrl.config.bindings import own_gin_state
from distrl.config.gin_config import make_run_spec, read_config
from tests.algorithms.bench import Bench

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


def test_the_corridor_is_learned_from_its_config(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    with own_gin_state():
        experiment = make_run_spec(read_config([EXAMPLES / "corridor.gin"], [])).experiment
    bench = Bench(experiment.algorithm, lambda: gymnasium.make(experiment.env, **experiment.env_arguments), 16)
    bench.train(4)
    policy, env = TrainedPolicy(bench.policy, bench.weights()), gymnasium.make(experiment.env, length=5)
    assert {importlib.import_module("corridor").play(policy, env) for _ in range(10)} == {1}
