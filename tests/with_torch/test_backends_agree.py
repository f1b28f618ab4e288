"""One update from the same weights, batch and noise gives the same weights on both backends."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch._inductor.config

import distrl
from distrl.algorithms.ppo import PPOLearner
from distrl.backends import backend_named
from distrl.backends.protocol import Devices
from distrl.backends.torch import backend as torch_backend
from distrl.backends.torch import steps
from distrl.core import nests
from distrl.core.algorithm import Clock
from distrl.networks.actor import Actor
from distrl.testing import check_masks, check_resumption
from distrl.testing.bench import assert_same_state
from tests.cluster import CHECKOUT
from tests.library.helpers import command
from tests.with_torch.cases import CASES, bench_for, dreamer, off_policy, ppo


@pytest.fixture(scope="module")
def on_tensorflow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    python = Path(os.environ["DISTRL_ENGINE"], "bin", "python")
    command(CHECKOUT, python, "-m", "tests.with_torch.on_tensorflow", folder, timeout=340)
    return folder


@pytest.fixture
def devices():
    backend = backend_named("torch")
    before = backend.devices
    yield backend.use_devices
    backend.use_devices(before)


@pytest.mark.parametrize("name", CASES)
def test_an_update_gives_the_same_state(name, on_tensorflow):
    stored = np.load(on_tensorflow / f"{name}.npz")

    def part(prefix):
        return {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}

    bench, before, after = bench_for(*CASES[name]), part("before/"), part("after/")
    like = bench.collect()
    items = nests.unflatten(like, [stored[f"items/{path}"] for path, _ in nests.named_leaves(like)])
    bench.learner.load(before)
    bench.clock = Clock(**{key: int(value) for key, value in part("clock/").items()})

    losses = bench.update(items).losses

    assert len(losses)
    np.testing.assert_allclose(losses, stored["losses"], rtol=1e-4, atol=1e-5)
    state = bench.learner.state()
    assert state.keys() == after.keys()
    # Against the size of the change, since an update moves a weight so little that any would pass beside its size.
    for kind in {key.partition("/")[0] for key in state}:
        ours, theirs, start = (
            np.concatenate([np.ravel(arrays[key]).astype(float) for key in state if key.partition("/")[0] == kind])
            for arrays in (state, after, before)
        )
        change = np.abs(theirs - start).max(initial=0)
        assert change or kind != "weights"
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=2e-3 * change, err_msg=kind)


@pytest.mark.parametrize("name", CASES)
def test_acting_on_torch_gives_what_numpy_does(name):
    bench = bench_for(*CASES[name])
    bench.train(1)
    observation = nests.take(bench.collect().observation, np.s_[:2, 1])
    state = bench.policy.initial_state(2)
    actors = [Actor(bench.policy, greedy=True, on_backend=on_backend) for on_backend in (False, True)]
    for actor in actors:
        actor.load(bench.weights())

    results = [(actor.act(observation, state, 2), actor.value(observation, state)) for actor in actors]

    for ours, theirs in zip(*map(nests.leaves, results), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_every_tensor_is_on_the_learners_device(name, devices, monkeypatch):
    """Torch's meta device has shapes and no values. As a GPU does, it refuses arrays and tensors of the CPU."""
    bench = bench_for(*CASES[name])
    items, weights = bench.collect(), bench.weights()
    seen = set()

    def ones_like(tensor):
        seen.add(tensor.device.type)
        return torch.ones(tensor.shape, dtype=tensor.dtype).numpy()

    def adam(*lists, lr, **_):  # The meta device lacks it.
        seen.update(tensor.device.type for tensor in nests.leaves((lists, lr)))

    for module in (torch_backend, steps):
        monkeypatch.setattr(module, "as_array", ones_like)
    monkeypatch.setattr(torch, "_fused_adam_", adam)
    devices(Devices(["meta"], has_gpu=True))
    actor = Actor(bench.policy, greedy=False, on_backend=True)
    actor.load(weights)

    actor.act(nests.take(items.observation, np.s_[:2, 0]), bench.policy.initial_state(2), 2)
    bench.algorithm.learner(bench.policy, 0).update(items, bench.clock, bench.hyper)

    assert seen == {"meta"}


@pytest.mark.parametrize("name", ["ppo on frames", "sac", "dreamer"])
def test_mixed_precision_gives_nearly_the_same_gradients(name, devices):
    algorithm, *spaces = CASES[name]
    bench = bench_for(algorithm.with_values({"hidden_sizes": [128, 128]}), *spaces)
    items = bench.collect()
    devices(Devices(["cpu"], mixed=True))
    learners = (bench.learner, bench.algorithm.learner(bench.policy, 0))

    exact, mixed = (
        np.concatenate([x.ravel() for x in learner.gradients(items, bench.clock, bench.hyper).values()])
        for learner in learners
    )

    assert 0 < np.linalg.norm(mixed - exact) < 0.1 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    "algorithm", [ppo(), off_policy(distrl.DQN, lstm_size=4), off_policy(distrl.SAC), dreamer()], ids=type
)
def test_masks_and_resumption_hold(algorithm):
    check_masks(algorithm)
    check_resumption(algorithm)


def updated(name, compiles, monkeypatch):
    """The state after two updates."""
    monkeypatch.setattr(backend_named("torch"), "compiles", compiles)
    bench = bench_for(*CASES[name])
    for items in [bench.collect(), bench.collect()]:
        bench.update(items)
    return bench.learner.state()


def test_a_compiled_update_gives_the_same_state(monkeypatch, caplog):
    caplog.set_level("INFO", "distrl")
    eager, compiled = (updated("sac", compiles, monkeypatch) for compiles in (False, True))
    assert [record.levelname for record in caplog.records if "torch.compile" in record.message] == ["INFO"]
    for name, array in eager.items():
        np.testing.assert_allclose(compiled[name], array, rtol=1e-4, atol=2e-6, err_msg=name)


def test_without_a_compiler_training_goes_on_as_it_was(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "c++"),), "force_disable_caches": True}):
        eager, tried = (updated("bc", compiles, monkeypatch) for compiles in (False, True))
    assert "training goes on more slowly" in caplog.text
    assert_same_state(eager, tried)


@pytest.mark.parametrize("mixed", [False, True])
def test_by_default_bfloat16_is_not_compiled_on_a_cpu(mixed, devices, monkeypatch):
    graphs = []
    monkeypatch.setattr(steps, "_STEPS_THAT_PAY", 1)
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graphs.append(graph) or graph)
    algorithm, *spaces = CASES["ppo"]
    bench = bench_for(algorithm.with_values({"hidden_sizes": [128, 128]}), *spaces)
    devices(Devices(["cpu"], mixed=mixed))
    bench.learner = bench.algorithm.learner(bench.policy, 0)
    bench.train(1)
    assert len(graphs) == (not mixed)


def test_by_default_only_distrls_own_code_is_compiled_and_only_in_a_long_run(monkeypatch):
    class Varied(PPOLearner):
        pass

    traced = []
    monkeypatch.setattr(steps, "_STEPS_THAT_PAY", 6)
    monkeypatch.setattr(steps, "_compiled", lambda step, *_: traced.append(step) or step)
    bench = bench_for(*CASES["ppo"])
    for learner, counts in [(Varied(bench.algorithm, bench.policy, 0), [0, 0, 0]), (bench.learner, [0, 1, 1])]:
        bench.learner = learner
        for count in counts:
            bench.train(1)  # Four steps.
            assert len(traced) == count
