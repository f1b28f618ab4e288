"""Checks the manifests against a real control plane. `.ci/check_k8s.sh` runs it; pytest does not collect it."""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

import distrl
from tests.kubernetes.control_plane import call, control_plane, until
from tests.kubernetes.node import Node

CHECKOUT = Path(__file__).resolve().parents[2]
AWKWARD = "absent_module:$(HOME) \"a\" 'b'\n---\n# é"

TINY_POPULATION = ["--gin_file=pbt_cartpole.gin", "--steps=8000", "--num_learners=2"] + [
    f"--gin_bindings={binding}"
    for binding in (
        "PBT.size=2",
        "PBT.initial=None",
        "PBT.period=1000",
        "PBT.min_episodes=2",
        "Experiment.eval_episodes=2",
    )
]


def say(words):
    print(f"check_k8s: {words}", flush=True)


def manifests(name, *flags, image="distrl:1"):
    return call("distrl", "k8s", f"--name={name}", f"--image={image}", *flags)


def pods_of(cluster, run, count):
    pods = until(f"{count} pods of {run}", lambda: len(found := cluster.pending(run)) == count and found)
    return {role_of(pod): pod for pod in pods}


def role_of(pod):
    index = pod["metadata"].get("annotations", {}).get("batch.kubernetes.io/job-completion-index")
    return "-".join(filter(None, (pod["metadata"]["labels"]["app.kubernetes.io/component"], index)))


def check_validation(cluster):
    example = (CHECKOUT / "launch" / "kubernetes.yaml").read_text()
    cluster.apply(example, "--dry-run=server")
    longest = manifests("x" * 40, "--gin_file=dqn_cartpole.gin", "--num_collectors=100000", "--num_shards=11")
    cluster.apply(longest, "--dry-run=server")
    apart = ["--env_image=1e3", "--env_arch=any", "--gin_bindings=Experiment.num_eval_envs=0"]
    cluster.apply(manifests("apart", "--gin_file=ppo_cartpole.gin", *apart), "--dry-run=server")
    cluster.apply(manifests("x" * 40, *TINY_POPULATION, "--num_gpus=1"), "--dry-run=server")
    for right, wrong in (("runAsNonRoot: true", "runAsNonRoot: false"), ("backoffLimit:", "backofLimit:")):
        try:
            cluster.apply(example.replace(right, wrong), "--dry-run=server")
        except AssertionError:
            continue
        raise AssertionError(f"The cluster took {wrong}, so it checks too little.")
    say("the example is valid, and spoilt copies of it are refused")


def check_failure_policy(cluster):
    # Unquoted, this name would be a boolean.
    flags = ["--gin_file=dqn.gin", f"--env={AWKWARD}", "--num_collectors=2", "--num_shards=2", "--num_gpus=1"]
    cluster.apply(text := manifests("y", *flags))
    cluster.apply(text)
    (config,) = cluster.get("configmaps", "-l=app.kubernetes.io/instance=y")
    assert config["data"] == next(yaml.safe_load_all(text))["data"]
    assert repr(AWKWARD) in config["data"]["config.gin"]
    pods = pods_of(cluster, "y", 6)
    assert set(pods) == {"replay-0", "replay-1", "train", "eval", "collect-0", "collect-1"}

    preempted = [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]
    cluster.end(pods["train"], 3)
    cluster.end(pods["eval"], 2)
    cluster.end(pods["replay-0"], 143, preempted)
    cluster.end(pods["replay-1"], 1)
    cluster.end(pods["collect-0"], 137, preempted)
    cluster.end(pods["collect-1"], 1)
    for job in ("y-train", "y-eval"):
        assert until(f"{job} to fail", lambda job=job: cluster.verdicts(job).get("Failed")) == "PodFailurePolicy"
    pods = pods_of(cluster, "y", 4)
    assert set(pods) == {"replay-0", "replay-1", "collect-0", "collect-1"}
    failures = [cluster.get("job", f"y-{job}")["status"].get("failed", 0) for job in ("replay-0", "replay-1")]
    assert failures == [0, 1], failures
    counted = "batch.kubernetes.io/job-index-failure-count"
    assert [pods[f"collect-{index}"]["metadata"]["annotations"][counted] for index in (0, 1)] == ["0", "1"]
    say("Jobs make their pods; exits 2 and 3 fail a Job, a crash is retried, and a preemption is retried for free")


def check_probes(node, pods, *roles):
    for role in roles:
        until(f"{role} to start", lambda role=role: node.probe(pods[role], "startupProbe"))
        # A kubelet too goes by several probes. A server is silent between its lobby and its tables.
        until(f"{role} to be live", lambda role=role: node.probe(pods[role], "livenessProbe"))


def complete(cluster, node, run, pods):
    for role, pod in sorted(pods.items(), reverse=True):
        seconds = 300 if role.startswith("train") else 60
        until(f"{role} to exit", lambda pod=pod: node.exit_code(pod) is not None, seconds)
        assert node.exit_code(pod) == 0, f"{role} exited {node.exit_code(pod)}."
        cluster.end(pod, 0)
    cluster.kubectl("wait", "--for=condition=complete", "jobs", f"-l=app.kubernetes.io/instance={run}")


def fetch(cluster, node, run, count, folder):
    """Copies each volume to `folder/parts/PART`, and all of them to `folder/results`, as the manual does."""
    cluster.kubectl("scale", "deployments", f"-l=app.kubernetes.io/instance={run}", "--replicas=1")
    for pod in until("the pods for files", lambda: len(found := cluster.pending(run)) == count and found):
        node.start(pod)
        archive = node.execute(pod, "tar", "c", "-C", "/data/run", ".")
        assert archive.returncode == 0, archive.stderr
        part = folder / "parts" / pod["metadata"]["labels"]["distrl/files-of"]
        part.mkdir(parents=True)
        subprocess.run(["tar", "x", "-C", part], input=archive.stdout, check=True)
        shutil.copytree(part, folder / "results", dirs_exist_ok=True)
    return folder / "results"


def finished_summary(root):
    summary = json.loads((root / "summary.json").read_text())
    assert summary["status"] == "finished", summary
    assert summary["return_mean"] is not None, summary
    return summary


def check_training(cluster, node, image, env_image, folder):
    flags = ["--gin_file=dqn_cartpole.gin", "--steps=6000", "--num_collectors=2", "--num_shards=2"]
    flags += [f"--env_image={env_image}", "--env=simulator:make"] if env_image else []
    cluster.apply(manifests("real", *flags, "--gin_bindings=Runtime.linger_seconds=5", image=image))
    pods = pods_of(cluster, "real", 6)

    def start(*roles):
        for role in roles:
            node.start(pods[role])

    start("eval")
    assert node.probe(pods["eval"], "livenessProbe"), "A role would be killed while the server is away."
    assert not node.probe(pods["eval"], "startupProbe")
    start("replay-0", "replay-1", "train")
    check_probes(node, pods, "replay-0", "replay-1", "eval", "train")
    with node.paused(pods["train"]):  # Or training could end before the collectors are probed.
        start("collect-0", "collect-1")
        check_probes(node, pods, "collect-0", "collect-1")
    complete(cluster, node, "real", pods)

    results = fetch(cluster, node, "real", 2, folder)
    summary = finished_summary(results)
    assert (results / "eval/metrics.jsonl").is_file()
    assert (results / "policies/main/greedy/saved_model.pb").is_file()
    if env_image:
        assert "'simulator:make'" in (results / "config.gin").read_text()
        say("collectors and eval ran in the env image, on an env that the other pods lack")
    say(f"the containers trained, every Job completed, and the results were fetched: {summary}")


def check_population(cluster, node, image, folder):
    cluster.apply(manifests("pbt", *TINY_POPULATION, "--gin_bindings=Runtime.linger_seconds=5", image=image))
    pods = pods_of(cluster, "pbt", 5)
    for role in ("replay-0", "train-1", "train-2", "eval"):
        node.start(pods[role])
    check_probes(node, pods, "train-1", "train-2", "eval")
    node.start(pods["collect-0"])
    complete(cluster, node, "pbt", pods)

    results, returns = fetch(cluster, node, "pbt", 3, folder), {}
    for learner, member in {"train-1": "main_0", "train-2": "main_1"}.items():
        assert [path.name for path in (folder / "parts" / learner / "train/checkpoints").iterdir()] == [member]
        returns[member] = finished_summary(folder / "parts" / learner)["return_mean"]
    assert any('"clone"' in path.read_text() for path in results.glob("train/lineage/*.jsonl")), "Nobody was cloned."
    observation = [0.01, 0.02, 0.03, 0.04]
    best = [member for member, result in returns.items() if result == max(returns.values())]
    values = [distrl.load_policy(results, member).value(observation) for member in best]
    assert distrl.load_policy(results).value(observation) in values, returns
    say(f"two learners trained a population with a clone, and load_policy found its best member: {returns}")


def main(image=None, env_image=None):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with tempfile.TemporaryDirectory() as folder, control_plane(Path(folder)) as cluster:
        say(f"Kubernetes {json.loads(cluster.kubectl('get', '--raw=/version'))['gitVersion']}")
        check_validation(cluster)
        check_failure_policy(cluster)
        if image:
            with Node(cluster, Path(folder)) as node:
                check_training(cluster, node, image, env_image, Path(folder) / "real")
                check_population(cluster, node, image, Path(folder) / "population")
    say("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
