"""Checks the manifests against a real control plane. `.ci/check_k8s.sh` runs it; pytest does not collect it."""

import base64
import json
import re
import secrets
import shlex
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

import distrl
from tests.kubernetes.control_plane import call, control_plane, until
from tests.kubernetes.fetch import fetching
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
    apart += ["--replay_memory=3Gi", "--gin_bindings=Runtime.prometheus_port=9400"]
    cluster.apply(manifests("apart", "--gin_file=ppo_cartpole.gin", *apart), "--dry-run=server")
    cluster.apply(manifests("x" * 40, *TINY_POPULATION, "--num_gpus=1"), "--dry-run=server")
    recording = ["--gin_bindings=Experiment.record=['collect']", "--gin_bindings=Runtime.env_hosts=1"]
    cluster.apply(manifests("x" * 40, "--gin_file=ppo_cartpole.gin", *recording), "--dry-run=server")
    for right, wrong in (("runAsNonRoot: true", "runAsNonRoot: false"), ("backoffLimit:", "backofLimit:")):
        try:
            cluster.apply(example.replace(right, wrong), "--dry-run=server")
        except AssertionError:
            continue
        raise AssertionError(f"The cluster took {wrong}, so it checks too little.")
    say("the example is valid, and spoilt copies of it are refused")


def documented(words, run):
    """Returns the arguments of the kubectl command in the row of the manual that starts with `words`."""
    command = re.search(rf"\| {words}.*`kubectl (.*)`", (CHECKOUT / "docs" / "kubernetes.md").read_text())[1]
    return shlex.split(command.replace("$run", f"app.kubernetes.io/instance={run}"))


def check_key(cluster, folder):
    def with_key(key):
        (folder / "own.key").write_text(key)
        return manifests("keyed", "--gin_file=ppo_cartpole.gin", f"--key_file={folder}/own.key")

    def is_refused(text):
        said = ""
        try:
            cluster.apply(text)
        except AssertionError as error:
            said = str(error)
        assert not any(key in said or base64.b64encode(key.encode()).decode() in said for key in own), said
        return "immutable" in said

    own = secrets.token_hex(16), secrets.token_hex(16)
    plain, first, second = manifests("keyed", "--gin_file=ppo_cartpole.gin"), *map(with_key, own)
    cluster.apply(plain)
    made = cluster.secret("keyed-key")
    cluster.apply(plain)
    assert is_refused(first)
    cluster.kubectl(*documented("Stop", "keyed"))
    cluster.apply(plain)
    pods_of(cluster, "keyed", 4)
    assert cluster.secret("keyed-key") == made
    assert not cluster.answers("auth", "can-i", "list", "pods", "--as=system:serviceaccount:test:keyed-key")

    # No controller here frees a claim, so this would wait for ever.
    cluster.kubectl(*documented("Delete everything", "keyed"), "--wait=false")
    assert not cluster.get("secrets,serviceaccounts", "-l=app.kubernetes.io/instance=keyed")
    for claim in cluster.get("pvc", "-l=app.kubernetes.io/instance=keyed"):
        cluster.kubectl("patch", "pvc", claim["metadata"]["name"], "-p", '{"metadata": {"finalizers": null}}')
    cluster.apply(first)
    cluster.apply(first)
    assert is_refused(second)
    assert is_refused(plain)
    assert cluster.secret("keyed-key") == own[0]

    cluster.kubectl(*documented("Stop", "keyed"))
    cluster.kubectl(*documented("Change the key", "keyed"))
    cluster.apply(plain)
    assert cluster.secret("keyed-key") not in (made, *own)
    say("the cluster makes a key or takes the user's, and keeps it through a second apply, a resume and another key")


def check_failure_policy(cluster):
    # Unquoted, this name would be a boolean.
    flags = ["--gin_file=dqn.gin", f"--env={AWKWARD}", "--num_collectors=3", "--num_shards=2", "--num_gpus=1"]
    cluster.apply(text := manifests("y", *flags))
    cluster.apply(text)
    (config,) = cluster.get("configmaps", "-l=app.kubernetes.io/instance=y")
    assert config["data"] == next(yaml.safe_load_all(text))["data"]
    assert repr(AWKWARD) in config["data"]["config.gin"]
    pods = pods_of(cluster, "y", 7)
    assert set(pods) == {"replay-0", "replay-1", "train", "eval", "collect-0", "collect-1", "collect-2"}

    preempted = [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]
    cluster.end(pods["train"], 3)
    cluster.end(pods["eval"], 2)
    cluster.end(pods["replay-0"], 143, preempted)
    cluster.end(pods["replay-1"], 1)
    cluster.end(pods["collect-0"], 137, preempted)
    cluster.end(pods["collect-1"], 1)
    cluster.end(pods["collect-2"], 2)
    for job in ("y-train", "y-eval"):
        assert until(f"{job} to fail", lambda job=job: cluster.verdicts(job).get("Failed")) == "PodFailurePolicy"
    pods = pods_of(cluster, "y", 4)
    assert set(pods) == {"replay-0", "replay-1", "collect-0", "collect-1"}
    until("the crash to be counted", lambda: cluster.get("job", "y-replay-1")["status"].get("failed") == 1)
    assert not cluster.get("job", "y-replay-0")["status"].get("failed")
    assert cluster.get("job", "y-collect")["status"]["failedIndexes"] == "2"
    assert not cluster.verdicts("y-collect")
    counted = "batch.kubernetes.io/job-index-failure-count"
    assert [pods[f"collect-{index}"]["metadata"]["annotations"][counted] for index in (0, 1)] == ["0", "1"]
    say("exits 2 and 3 fail a Job or one collector, a crash is retried, and a preemption is retried for free")


def check_dead_node(cluster, folder):
    """Also what a fetch says and does when it cannot have the results."""
    cluster.apply(manifests("dead", "--gin_file=ppo_cartpole.gin"))
    pods = pods_of(cluster, "dead", 4)
    cluster.apply(json.dumps({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "off"}}))
    cluster.bind(pods["train"], "off")
    # What Kubernetes does to a pod whose node has been silent for five minutes.
    cluster.report(pods["train"], phase="Running", conditions=[{"type": "DisruptionTarget", "status": "True"}])
    cluster.kubectl("delete", "pod", pods["train"]["metadata"]["name"], "--wait=false")
    until("the pod to be terminating", lambda: cluster.get("job", "dead-train")["status"].get("terminating"))

    with fetching(cluster, "dead", folder, "--namespace=test") as fetch:
        remedy = re.search(r"`kubectl (.*taint.*)`", fetch.says("is terminating"))[1]
        assert "train" not in pods_of(cluster, "dead", 3), "Kubernetes now replaces such a pod, so the manual is wrong."
        cluster.kubectl(*shlex.split(remedy))
        pods_of(cluster, "dead", 4)
        assert not cluster.get("job", "dead-train")["status"].get("failed")

        cluster.end(pods["collect-0"], 2)
        fetch.says("The Job dead-collect has failed")
        unschedulable = {"type": "PodScheduled", "status": "False", "message": "0/1 nodes are available."}
        for pod in fetch.pods(2):
            cluster.report(pod, conditions=[unschedulable])
        fetch.says("0/1 nodes are available")
        fetch.process.terminate()
        fetch.ends_with(143)
    assert not (folder / "results").exists()
    say("a dead node's pod is replaced after the remedy that a fetch gives, and a stopped fetch scales back down")


def check_probes(node, pods, *roles):
    for role in roles:
        until(f"{role} to start", lambda role=role: node.probe(pods[role], "startupProbe"))
        # A kubelet too goes by several probes. A server is silent while it makes its tables.
        until(f"{role} to be live", lambda role=role: node.probe(pods[role], "livenessProbe"))


def complete(cluster, node, run, pods):
    for role, pod in sorted(pods.items(), reverse=True):
        seconds = 300 if role.startswith("train") else 60
        until(f"{role} to exit", lambda pod=pod: node.exit_code(pod) is not None, seconds)
        assert node.exit_code(pod) == 0, f"{role} exited {node.exit_code(pod)}."
        cluster.end(pod, 0)
    cluster.kubectl("wait", "--for=condition=complete", "jobs", f"-l=app.kubernetes.io/instance={run}")


def complete_and_fetch(cluster, node, run, pods, volumes, folder):
    with fetching(cluster, run, folder, node=node) as fetch:
        fetch.says("to end")
        complete(cluster, node, run, pods)
        for pod in fetch.pods(volumes):
            node.start(pod)
        fetch.ends_with(0)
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
    keyless = node.execute(pods["eval"], "env", "-u", "DISTRL_KEY", "distrl", "status", "--server=real-replay-0:8008")
    assert (keyless.returncode, b"DISTRL_KEY" in keyless.stdout + keyless.stderr) == (1, True), keyless
    node.kill_and_start(pods["replay-0"])
    check_probes(node, pods, "replay-0", "train")
    with fetching(cluster, "real", folder, "--now", node=node) as fetch:
        fetch.ends_with(0)
        fetch.says(f"from {pods['train']['metadata']['name']}")
    assert not (folder / "results/summary.json").exists()
    with node.paused(pods["train"]):  # Or training could end before the collectors are probed.
        start("collect-0", "collect-1")
        check_probes(node, pods, "collect-0", "collect-1")

    results = complete_and_fetch(cluster, node, "real", pods, 2, folder)
    summary = finished_summary(results)
    key = cluster.secret("real-key")
    assert [role for role, pod in pods.items() if key in json.dumps(pod) + node.logs(pod)] == []
    assert [path for path in results.rglob("*") if path.is_file() and key.encode() in path.read_bytes()] == []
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

    results = complete_and_fetch(cluster, node, "pbt", pods, 3, folder)
    returns = {member: result["return_mean"] for member, result in finished_summary(results)["policies"].items()}
    rows = [json.loads(line) for line in (results / "train/metrics.jsonl").read_text().splitlines()]
    assert set(returns) == {row["policy"] for row in rows} == {"main_0", "main_1"}
    assert any('"clone"' in path.read_text() for path in results.glob("train/lineage/*.jsonl")), "Nobody was cloned."
    observation = [0.01, 0.02, 0.03, 0.04]
    best = [member for member, result in returns.items() if result == max(returns.values())]
    values = [distrl.load_policy(results, member).value(observation) for member in best]
    assert distrl.load_policy(results).value(observation) in values, returns
    say(f"two learners trained a population with a clone, and load_policy found its best member: {returns}")


def check_central_inference(cluster, node, image, env_image, folder):
    flags = ["--gin_file=ppo_cartpole.gin", "--steps=30000", "--num_collectors=2", "--gin_bindings=Runtime.env_hosts=1"]
    flags += [f"--env_image={env_image}", "--env=simulator:make"] if env_image else []
    cluster.apply(manifests("seed", *flags, "--gin_bindings=Runtime.linger_seconds=5", image=image))
    pods = pods_of(cluster, "seed", 7)
    for role in ("replay-0", "env-0", "env-1", "collect-0", "collect-1", "eval"):
        node.start(pods[role])
    check_probes(node, pods, "collect-0", "collect-1")
    node.start(pods["train"])
    finished_summary(complete_and_fetch(cluster, node, "seed", pods, 2, folder))
    say("two collectors without the env acted for an indexed Job of envs")


def check_workers(cluster, node, image, folder):
    flags = ["--gin_file=ppo_cartpole.gin", "--steps=10000", "--gin_bindings=Runtime.learner_workers=2"]
    cluster.apply(manifests("pair", *flags, "--gin_bindings=Runtime.linger_seconds=5", image=image))
    pods = pods_of(cluster, "pair", 5)
    for pod in pods.values():
        node.start(pod)
    finished_summary(complete_and_fetch(cluster, node, "pair", pods, 2, folder))
    say("two workers in pods of their own shared one learner")


def main(image=None, env_image=None):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with tempfile.TemporaryDirectory() as folder, control_plane(Path(folder)) as cluster:
        say(f"Kubernetes {json.loads(cluster.kubectl('get', '--raw=/version'))['gitVersion']}")
        # These mostly wait for the controllers' timers, so they run beside the training.
        with ThreadPoolExecutor() as pool:
            beside = [
                pool.submit(check_validation, cluster),
                pool.submit(check_key, cluster, Path(folder)),
                pool.submit(check_failure_policy, cluster),
                pool.submit(check_dead_node, cluster, Path(folder) / "dead"),
            ]
            if image:
                with Node(cluster, Path(folder)) as node:
                    check_training(cluster, node, image, env_image, Path(folder) / "real")
                    check_population(cluster, node, image, Path(folder) / "population")
                    check_central_inference(cluster, node, image, env_image, Path(folder) / "central")
                    check_workers(cluster, node, image, Path(folder) / "workers")
        for check in beside:
            check.result()
    say("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
