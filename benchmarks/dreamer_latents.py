"""What a stale stored state costs Dreamer, with each burn-in, on CartPole with its velocities hidden.

Old weights play and store their states. The newest weights then filter those windows. Writing latents back could at
best give the state that the newest weights reach from the episode's start.
"""

import argparse
from pathlib import Path

import gymnasium
import numpy as np

import distrl
from distrl.acting.trained import find_checkpoint, rebuilt
from distrl.algorithms.dreamer.maths import sample_latents
from distrl.backends.numpy_ops import NumpyOps
from distrl.core.types import FIRST, LAST
from distrl.envs.wrappers.builtin import SelectObservation
from distrl.saving.checkpoints import Checkpoints
from distrl.testing.bench import Bench

BINDINGS = [
    "Experiment.env='CartPole-v1'",
    "Experiment.wrappers=[@SelectObservation]",
    "SelectObservation.indices=[0, 2]",
]
BINDINGS += ["Experiment.max_env_steps=40_000", "Experiment.eval_episodes=100", "Runtime.keep_checkpoints=20"]
BINDINGS += ["Experiment.eval_period=10_000"]
EPISODES, START, TRAINED, BURN_INS = 512, 24, 16, (0, 2, 4, 8)


def filtered(policy, weights, items, state, rows):
    """The mean KL of the posterior from the prior over the last `TRAINED` rows, from `state` before the first."""
    ops, rssm, surprises = NumpyOps(0), policy.rssm, []
    for row in rows:
        memory = rssm.advance(ops, weights, *rssm.unpack(state))
        projected = rssm.project(ops, weights, policy.embedding(ops, weights, items.observation[:, row]))
        probs = rssm.posterior(ops, weights, memory, projected)
        posterior, prior = ops.concat(probs), ops.concat(rssm.prior(ops, weights, memory))
        surprises.append(ops.sum(posterior * np.log(posterior / prior)))
        latent = sample_latents(ops, probs, ops.uniform_like(probs[0]))
        state = ops.concat([memory, latent, rssm.encode_action(ops, items.action[:, row])])
    return np.mean(surprises[-TRAINED:])


def first_rows(weights, length):
    """Of episodes that last so long."""
    settings = distrl.Dreamer(sequence_length=length, burn_in=0, batch_size=EPISODES * length)
    bench = Bench(settings, lambda: SelectObservation(gymnasium.make("CartPole-v1"), [0, 2]), EPISODES)
    bench.weights = lambda: weights
    items = bench.collect()
    whole = (items.step_type[:, 0] == FIRST) & (items.step_type != LAST).all(1)
    return distrl.networks.nests.take(items, whole)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the run's folder; a finished run is not trained again")
    root = parser.parse_args().root
    if not (root / "summary.json").exists():
        print("return:", distrl.run("dreamer.gin", BINDINGS, root)["return_mean"])
    newest, end = find_checkpoint(root)[1], START + TRAINED
    with rebuilt(root, newest) as policy:
        for path in sorted(Checkpoints(root, "main").paths())[1::2]:
            items = first_rows(find_checkpoint(root, None, path.stem)[1].weights, end)
            stored, results = items.policy_info["state"], {}
            results["from the start"] = filtered(policy, newest.weights, items, stored[:, 0], range(end))
            for burn_in in BURN_INS:
                rows = range(START - 1 - burn_in, end)
                results[f"burn-in {burn_in}"] = filtered(policy, newest.weights, items, stored[:, rows[0]], rows)
            cells = ", ".join(f"{name} {value:.2f}" for name, value in results.items())
            print(f"stored at {int(path.stem):,} steps, {len(stored)} windows: {cells}")


if __name__ == "__main__":
    main()
