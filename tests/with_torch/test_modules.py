"""Real modules in a `TorchEncoder`."""

import dataclasses
import importlib

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

import distrl
from distrl.algorithms.ppo import PPOLearner
from distrl.backends import backend_named
from distrl.backends.protocol import Devices, TrainingWeights
from distrl.core import nests
from distrl.core.algorithm import acting_weights
from distrl.core.types import FROZEN, are_finite
from distrl.envs.spaces import to_spaces
from distrl.networks import GRU, TorchEncoder, Trunk
from distrl.testing import check_algorithm, check_resumption
from tests.cluster import CHECKOUT
from tests.with_torch.cases import AMOUNT, CHOICE, PICTURE, VECTOR, bench_for, dreamer, masked, off_policy, offline, ppo


class Counter(nn.Module):
    """Keeps statistics by code of its own, with a count in whole numbers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        if self.training:
            self.count += len(x)
            self.mean = self.mean + (x.mean(0).detach() - self.mean) * len(x) / self.count
        return x - self.mean


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6)).requires_grad_(False)
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight = self.first.weight
        self.norm, self.dropout, self.counter = nn.BatchNorm1d(6), nn.Dropout(0.5), Counter()
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
        self.lazy, self.unused = nn.LazyLinear(4), nn.Linear(1, 1)
        self.register_buffer("order", torch.randperm(6))

    def forward(self, x):
        x = self.norm(self.second(self.first(self.backbone(x)).tanh()))
        return self.lazy(self.spectral(self.counter(self.dropout(x)))[:, self.order])


def with_module(make):
    return {"encoders": {"observation": TorchEncoder(make)}}


def trunk_of(make, space=VECTOR):
    return Trunk("trunk", to_spaces(space, CHOICE).observation, **with_module(make))


def tensors_of(trunk):
    return {name: torch.tensor(x) for name, x in trunk.initial_weights(np.random.default_rng(0)).items()}


def short(name):
    return name.partition("observation/")[2].partition(".frozen")[0].removesuffix(".non_trainable")


def test_training_changes_what_it_should_and_nothing_else():
    bench = bench_for(ppo(**with_module(Everything)), VECTOR, CHOICE)
    before = {name: x for name, x in bench.weights().items() if name.startswith("trunk/")}
    bench.train(2)
    after = bench.weights()

    unchanged = {short(name) for name in before if np.array_equal(before[name], after[name])}
    frozen = {short(name) for name in before if name.endswith(FROZEN)}
    layers = ("0.weight", "0.bias", "1.weight", "1.bias", "1.running_mean", "1.running_var")
    assert {name for name in frozen if "num_batches" not in name} == {"order", *(f"backbone.{x}" for x in layers)}
    assert unchanged == frozen | {"unused.weight", "unused.bias"}
    assert {"first.weight", "norm.running_mean", "counter.mean", "lazy.weight"} <= set(map(short, before))
    assert "second.weight" not in set(map(short, before))
    assert after["trunk/observation/counter.count.non_trainable"] == 8 * 16  # Updates, and the rows in each.


def test_it_computes_what_the_module_does_in_eval_mode_and_in_training_the_same():
    trunk, ops = trunk_of(Everything), backend_named("torch").ops
    weights, x = tensors_of(trunk), torch.randn(7, 3)
    weights |= {name: x + 0.1 * torch.rand_like(x) for name, x in weights.items() if x.ndim and "order" not in name}
    module = Everything().eval()
    module(x)
    module.load_state_dict({short(name): tensor for name, tensor in weights.items()}, strict=False)
    copies = {name: tensor.clone() for name, tensor in weights.items()}

    for given in (weights, TrainingWeights(weights)):
        torch.testing.assert_close(trunk(ops, given, x)[0], module(x))
    torch.testing.assert_close(weights, copies, rtol=0, atol=0)


class Awkward(nn.Module):
    """Changes its input, calls one batch norm twice, and has padding, a mask of infinities and dropout in an LSTM."""

    def __init__(self):
        super().__init__()
        self.norm, self.wide = nn.BatchNorm1d(3), nn.Linear(1, 4)
        self.memory = nn.LSTM(4, 2, 2, dropout=0.5, batch_first=True)
        self.transformer = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
        self.still = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(3, affine=False)).requires_grad_(False)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(3))

    def forward(self, x):
        x -= 0.5
        tokens = self.still(self.wide(self.norm(self.norm(x))[..., None]))
        padding = torch.tensor([False, False, True]).expand(x.shape[0], 3)
        tokens = self.transformer(tokens, src_key_padding_mask=padding)
        return self.memory(self.causal.softmax(-1) @ tokens)[0]


def test_an_awkward_module_computes_the_same_in_training_and_leaves_its_input_alone():
    trunk, ops = trunk_of(Awkward), backend_named("torch").ops
    weights, x = tensors_of(trunk), torch.randn(7, 3) + 3
    given = x.clone()
    training = TrainingWeights({name: w.clone().requires_grad_("trainable" not in name) for name, w in weights.items()})

    with torch.no_grad():
        acted = trunk(ops, weights, given)[0]

    torch.testing.assert_close(trunk(ops, training, given)[0], acted)
    torch.testing.assert_close(given, x, rtol=0, atol=0)
    assert set(map(short, training.assigned)) == {"norm.running_mean", "norm.running_var"}
    assert are_finite({name: tensor.numpy() for name, tensor in weights.items()})


def test_the_gradient_of_batch_norm_is_that_of_the_batchs_statistics_when_they_are_the_running_ones():
    trunk, ops = trunk_of(lambda: nn.BatchNorm1d(3)), backend_named("torch").ops
    x, upstream = torch.randn(9, 3, requires_grad=True), torch.randn(9, 3)
    statistics = {"running_mean": x.mean(0).detach(), "running_var": x.var(0, correction=0).detach()}
    weights = {name: statistics.get(short(name), tensor) for name, tensor in tensors_of(trunk).items()}

    ours = torch.autograd.grad(trunk(ops, TrainingWeights(weights), x)[0], x, upstream)

    torch.testing.assert_close(ours, torch.autograd.grad(nn.BatchNorm1d(3)(x), x, upstream))


def test_ppos_ratios_start_at_one():
    bench = bench_for(
        ppo(epochs=1, minibatches=1, normalize_observations="off", **with_module(Everything)), VECTOR, CHOICE
    )
    bench.train(2)
    bench.cut.clear()
    bench.collect()  # Its windows began under earlier weights.
    metrics = bench.update(bench.collect()).metrics
    assert metrics["policy/log_prob_drift"] < 1e-5
    assert abs(metrics["policy/kl"]) < 1e-6


def test_pretrained_weights_are_kept_and_a_shared_module_is_left_as_it_was():
    pretrained = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout()).double()
    expected = pretrained[0].weight.detach().float().numpy().copy()
    bench = bench_for(off_policy(distrl.SAC, **with_module(lambda: pretrained)), VECTOR, AMOUNT)

    for network in ("actor", "critic"):
        np.testing.assert_array_equal(bench.weights()[f"{network}/trunk/observation/0.weight"], expected)
    bench.train(1)

    assert all(layer.training for layer in pretrained)
    np.testing.assert_array_equal(pretrained[0].weight.detach(), expected)
    assert not pretrained[1].running_mean.any()
    assert bench.weights()["critic/trunk/observation/1.running_mean.non_trainable"].any()


def test_a_target_network_gets_the_buffers_too():
    bench = bench_for(off_policy(distrl.DQN, target_update_period=1, **with_module(Everything)), VECTOR, CHOICE)
    bench.train(2)
    state = bench.learner.state()
    targets = {name: state[name] for name in state if name.startswith("target/")}
    assert targets["target/q/trunk/observation/norm.running_mean.non_trainable"].any()
    for name, array in targets.items():
        np.testing.assert_array_equal(array, state[name.replace("target/", "weights/", 1)])


class Fields(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.memory = nn.Embedding(4, 2, sparse=True), nn.GRU(1, 2, batch_first=True)

    def forward(self, fields):
        assert fields["vector"].dtype == fields["counts"].dtype == torch.float32
        remembered = self.memory(fields["vector"][..., None])[1][0]
        return torch.cat([self.places(fields["place"]), remembered, fields["counts"]], -1)


WHOLE = with_module(Fields)


@pytest.mark.parametrize(
    ("algorithm", "action"),
    [
        (ppo(recurrent_core=GRU(4), **WHOLE), CHOICE),
        (off_policy(distrl.DQN, **WHOLE), CHOICE),
        (dreamer(**WHOLE), CHOICE),
        (offline(distrl.IQL, **WHOLE), CHOICE),
    ],
    ids=["ppo", "dqn", "dreamer", "iql"],
)
def test_one_module_takes_a_whole_dict(algorithm, action):
    bench = bench_for(algorithm, masked(3), action)
    before = bench.weights()
    bench.train(2)
    (name,) = (name for name in acting_weights(before) if name.endswith("observation/places.weight"))
    assert (bench.weights()[name] != before[name]).any()


def test_the_actors_module_does_not_get_the_critics_fields():
    seen = set()

    class Noting(nn.Module):
        def forward(self, fields):
            seen.add(tuple(fields))
            return torch.cat([x.float().reshape(len(x), -1) for x in fields.values()], -1)

    space = spaces.Dict(a=VECTOR, b=VECTOR, secret=VECTOR)
    bench_for(ppo(critic_only=["observation/secret"], **with_module(Noting)), space, CHOICE).train(1)
    assert seen == {("a", "b"), ("secret",)}


def test_a_pattern_gives_each_field_a_module_of_its_own():
    encoders = {"observation/*": TorchEncoder(lambda: nn.Linear(3, 2))}
    trunk = Trunk("trunk", to_spaces(spaces.Dict(a=VECTOR, b=VECTOR), CHOICE).observation, encoders)
    assert sorted(tensors_of(trunk)) == [f"trunk/observation/{x}/{y}" for x in "ab" for y in ("bias", "weight")]


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_a_module_is_in_bfloat16_only_if_that_is_asked_for(is_asked_for, monkeypatch):
    backend = backend_named("torch")
    monkeypatch.setattr(backend, "casts_modules", is_asked_for)
    backend.use_devices(Devices(["cpu"], mixed=True))
    try:
        bench = bench_for(ppo(**with_module(Everything)), VECTOR, CHOICE)
        bench.train(2)
        x = torch.linspace(100, 101, 50)[:, None]
        module = distrl.networks.TorchModule("one", lambda: nn.Linear(1, 1), x.numpy())
        weights = {
            name: torch.tensor(array) for name, array in module.initial_weights(np.random.default_rng(0)).items()
        }
        assert (len(module(bench.learner.ops, weights, x).unique()) < 50) == is_asked_for
    finally:
        backend.use_devices(Devices(["cpu"]))
    assert all(x.dtype == np.float32 and np.isfinite(x).all() for x in nests.leaves(bench.weights()))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.Linear(4, 2), r"failed on a batch \(2, 3\) of torch.float32: RuntimeError: mat1 and mat2"),
        (lambda: Calling(lambda x: x.reshape(2, 3)), r"failed on a batch \(5, 3\)"),
        (nn.Linear, "could not be made with no arguments: TypeError"),
        (lambda: torch.tanh, "must be a torch.nn.Module"),
        (lambda: nn.LSTM(3, 2), "returned a tuple, but must return one tensor"),
        (lambda: nn.Flatten(0), "must return a row for each observation"),
        (lambda: Calling(functional.dropout), "acting and training would disagree"),
        (lambda: Calling(lambda x: x - x.mean(0)), "acting and training would disagree"),
        (lambda: nn.BatchNorm1d(3, track_running_stats=False), "acting and training would disagree"),
        (lambda: Calling(nn.Linear(3, 2).forward), "not among its parameters"),
    ],
)
def test_a_module_that_cannot_train_is_refused(make, words):
    with pytest.raises(distrl.ConfigError, match=words):
        trunk_of(make)


@pytest.mark.parametrize("make", [lambda: nn.Conv2d(3, 2, 3), lambda: nn.LazyConv2d(2, 3)])
def test_a_convolution_on_an_image_with_its_channels_last_is_refused(make):
    with pytest.raises(distrl.ConfigError, match=r"permute\(0, 3, 1, 2\)"):
        trunk_of(make, PICTURE)
    assert trunk_of(lambda: nn.Sequential(Calling(lambda x: x.permute(0, 3, 1, 2)), make()), PICTURE).size == 2 * 8 * 10


def test_an_instance_is_refused():
    with pytest.raises(distrl.ConfigError, match="each process builds its own"):
        TorchEncoder(nn.Linear(3, 2))


def test_a_loss_with_torchs_noise_resumes_exactly():
    class NoisyLearner(PPOLearner):
        def loss(self, weights, batch, hyper):
            terms = super().loss(weights, batch, hyper)
            return terms | {"loss": terms["loss"] * torch.rand_like(terms["loss"])}

    @dataclasses.dataclass(frozen=True)
    class Noisy(distrl.PPO):
        def learner(self, policy, seed):
            return NoisyLearner(self, policy, seed)

    check_resumption(Noisy(batch_size=64, epochs=1, minibatches=2))


def test_the_example_in_plain_torch_conforms(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "docs" / "examples")
    algorithm = importlib.import_module("torch_sac").TorchSAC
    check_algorithm(algorithm(temperature=0, learning_rate=0.01, batch_size=16, fused_updates=4, sequence_length=8))
