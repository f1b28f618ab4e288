"""`distrl k8s` without a cluster. `.ci/check_k8s.sh` has one."""

import base64
import os
import subprocess
import sys
from unittest import mock

import pytest
import yaml

from distrl.cli.kubernetes import k8s_command
from distrl.config.gin.resolve import own_gin_state
from distrl.core.errors import ConfigError
from distrl.launch.kubernetes import manifests
from distrl.launch.kubernetes.config import CLUSTER_DEFAULTS
from tests.cluster import CHECKOUT, SCRIPTS, TIMEOUT, as_flags

CARTPOLE = ("--gin_file=ppo_cartpole.gin", "--image=distrl:1")
POPULATION = ("--gin_file=pbt_cartpole.gin", *as_flags("PBT.size=3", "PBT.initial=None"), "--image=distrl:1")
WIDE = ("--gin_file=dqn.gin", "--env=wide:make", "--image=distrl:1", "--name=a")
WIDE_ENV = """
import gin
import gymnasium


def make():
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda x: x.repeat(256), gymnasium.spaces.Box(-9, 9, (1024,)))


@gin.configurable
def layers():
    from distrl.networks import tf

    return tf.keras.layers.Dense(4)
"""


@pytest.fixture
def spawn(tmp_path):
    """Runs the command as a process. A config that imports modules needs one, since gin never forgets their names."""

    def spawn(*arguments, **variables):
        options = {"cwd": tmp_path, "env": os.environ | variables, "timeout": TIMEOUT, "text": True}
        return subprocess.run([SCRIPTS / "distrl", "k8s", *arguments], capture_output=True, check=False, **options)

    return spawn


@pytest.fixture
def call(spawn, tmp_path, monkeypatch, capfd):
    """Runs the command in this process if it can, and returns what `spawn` would."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, **variables):
        if any(argument.startswith("--gin_bindings=import ") for argument in arguments):
            return spawn(*arguments, **variables)
        with own_gin_state(), mock.patch.dict(os.environ, variables):
            try:
                code = k8s_command("", list(arguments))
            except ConfigError as error:
                print(error, file=sys.stderr)
                code = error.exit_code
        return subprocess.CompletedProcess(arguments, code, *capfd.readouterr())

    return call


def of_kind(result, kind):
    assert result.returncode == 0, result.stderr
    return {item["metadata"]["name"]: item for item in yaml.safe_load_all(result.stdout) if item["kind"] == kind}


def config_of(result):
    (config,) = of_kind(result, "ConfigMap").values()
    return config["data"]["config.gin"].splitlines()


def container_of(job):
    return job["spec"]["template"]["spec"]["containers"][0]


def imports_of(result):
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}


def test_the_example_is_in_step_and_needs_no_tensorflow(spawn):
    comment, _, example = (CHECKOUT / "launch" / "kubernetes.yaml").read_text().partition("\n")
    result = spawn(*comment.removeprefix("# distrl k8s").split(), PYTHONPROFILEIMPORTTIME="1")
    assert result.stdout == example, "Keep the file's first line, and replace the rest with that command's output."
    imported = imports_of(result)
    assert "gymnasium" in imported
    assert not imported & {"tensorflow", "reverb", "tf_agents"}


def test_shards_gpus_and_bindings_shape_the_jobs(call):
    bindings = as_flags(
        "Runtime.linger_seconds=7", "Runtime.learner_threads=8", "Experiment.vectorization='subprocess'"
    )
    result = call(*CARTPOLE, "--name=a", "--num_shards=2", "--num_gpus=2", "--num_collectors=5", *bindings)
    jobs = of_kind(result, "Job")
    assert not result.stderr
    assert list(of_kind(result, "Service")) == ["a-replay-0", "a-replay-1"]
    assert list(of_kind(result, "PersistentVolumeClaim")) == ["a-replay-0", "a-replay-1", "a-train", "a-eval"]
    for role in ("train", "collect", "eval"):
        assert "--server=a-replay-0:8008,a-replay-1:8008" in container_of(jobs[f"a-{role}"])["command"]
    assert jobs["a-collect"]["spec"]["completions"] == jobs["a-collect"]["spec"]["parallelism"] == 5
    learner = {"requests": {"cpu": "8", "memory": "2Gi"}, "limits": {"nvidia.com/gpu": 2}}
    assert container_of(jobs["a-train"])["resources"] == learner
    assert container_of(jobs["a-collect"])["resources"] == {"requests": {"cpu": "4", "memory": "1Gi"}}
    assert {"Runtime.linger_seconds = 7", "Runtime.connect_timeout = 1800"} <= set(config_of(result))


def test_every_role_gets_the_key_from_one_secret_whoever_makes_it(call, tmp_path):
    key = "k" * 32
    (tmp_path / "key").write_text(f"{key}\n")
    flags = [*CARTPOLE, "--name=a", *as_flags("Runtime.env_hosts=1", "Runtime.learner_workers=2")]
    default, own = call(*flags), call(*flags, "--key_file=key")
    assert "data" not in of_kind(default, "Secret")["a-key"]
    secret = of_kind(own, "Secret")["a-key"]
    assert (secret["immutable"], base64.b64decode(secret["data"]["token"]).decode()) == (True, key)
    assert (bool(default.stderr), "hold your key" in own.stderr, key in own.stdout + own.stderr) == (False, True, False)
    assert call(*flags, DISTRL_KEY=key).stdout == own.stdout
    assert of_kind(own, "Job") == of_kind(default, "Job")
    variable = {"name": "DISTRL_KEY", "valueFrom": {"secretKeyRef": {"name": "a-key", "key": "token"}}}
    assert all(variable in container_of(job)["env"] for job in of_kind(own, "Job").values())
    assert "DISTRL_KEY" not in str(of_kind(own, "Deployment"))


def test_each_learner_has_its_own_share_probes_volume_and_gpus(call):
    result = call(*POPULATION, "--name=a", "--num_learners=3", "--num_gpus=2")
    jobs, deployments = of_kind(result, "Job"), of_kind(result, "Deployment")
    learners = ["a-train-1", "a-train-2", "a-train-3"]
    assert not result.stderr
    assert list(jobs) == ["a-replay-0", *learners, "a-collect", "a-eval"]
    assert list(of_kind(result, "PersistentVolumeClaim")) == ["a-replay-0", *learners, "a-eval"]
    assert len({str(deployment["spec"]["selector"]) for deployment in deployments.values()}) == 4
    for number, name in enumerate(learners, start=1):
        container = container_of(jobs[name])
        assert f"--policies={number}/3" in container["command"]
        assert container["resources"]["limits"] == {"nvidia.com/gpu": 2}
        for probe in ("startupProbe", "livenessProbe"):
            assert f"--probe=train-{number} " in container[probe]["exec"]["command"][-1]
        for owner in (jobs[name], deployments[f"{name}-files"]):
            assert owner["spec"]["template"]["spec"]["volumes"][-1]["persistentVolumeClaim"] == {"claimName": name}


def test_each_worker_has_a_job_and_a_name_that_only_workers_may_reach(call):
    result = call(*CARTPOLE, "--name=a", "--gin_bindings=Runtime.learner_workers=2")
    jobs, names = of_kind(result, "Job"), ["a-train", "a-train-worker-1"]
    for index, name in enumerate(names):
        flags = {f"--worker={index}", "--workers=a-train:8200,a-train-worker-1:8200", "--listen=all"}
        assert flags <= set(container_of(jobs[name])["command"])
        labels = jobs[name]["spec"]["template"]["metadata"]["labels"]
        assert of_kind(result, "Service")[name]["spec"]["selector"].items() <= labels.items()
    assert list(of_kind(result, "PersistentVolumeClaim")) == ["a-replay-0", "a-train", "a-eval"]
    _, between_workers = of_kind(result, "NetworkPolicy")["a-private"]["spec"]["ingress"]
    allowed = between_workers["from"][0]["podSelector"]["matchLabels"].items()
    assert [
        name for name, job in jobs.items() if allowed <= job["spec"]["template"]["metadata"]["labels"].items()
    ] == names


def test_a_learner_with_gpus_insists_on_them_and_keeps_what_the_driver_compiles(call):
    container = container_of(of_kind(call(*CARTPOLE, "--name=a", "--num_gpus=2"), "Job")["a-train"])
    assert "--gin_bindings=Runtime.learner_gpus=2" in container["command"]
    assert {"name": "CUDA_CACHE_PATH", "value": "/data/cuda-cache"} in container["env"]
    assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]


def test_each_collector_that_records_has_a_volume_that_can_be_fetched_and_keeps_its_address(call):
    bindings = as_flags("Experiment.record=['collect']", "Runtime.env_hosts=1")
    result = call(*CARTPOLE, "--name=a", "--num_collectors=2", *bindings)
    pods, jobs = pods_of(result), of_kind(result, "Job")
    for task, name in enumerate(["a-collect-0", "a-collect-1"]):
        assert name in of_kind(result, "PersistentVolumeClaim")
        assert {f"--task={task}", "--root_dir=/data/run"} <= set(container_of(jobs[name])["command"])
        for pod in (pods[name], pods[f"{name}-files"]):
            assert pod["volumes"][-1]["persistentVolumeClaim"] == {"claimName": name}
        assert f"{pods[name]['hostname']}.{pods[name]['subdomain']}:" in container_of(jobs["a-env"])["command"][-1]
        labels = jobs[name]["spec"]["template"]["metadata"]["labels"]
        assert of_kind(result, "Service")["a-collect"]["spec"]["selector"].items() <= labels.items()


def pods_of(result):
    owners = of_kind(result, "Job") | of_kind(result, "Deployment")
    return {name: owner["spec"]["template"]["spec"] for name, owner in owners.items()}


@pytest.mark.parametrize(
    ("flags", "arch"), [([], "amd64"), (["--env_arch=arm64"], "arm64"), (["--env_arch=any"], None)]
)
def test_only_collect_and_eval_use_the_env_image_and_its_nodes(call, flags, arch):
    pods = pods_of(call(*CARTPOLE, "--name=a", "--env_image=1e3", *flags))
    found = {
        name: (pod["containers"][0]["image"], pod["nodeSelector"].get("kubernetes.io/arch"))
        for name, pod in pods.items()
    }
    whole = dict.fromkeys(["a-replay-0", "a-train", "a-train-files", "a-eval-files"], ("distrl:1", "amd64"))
    assert found == whole | dict.fromkeys(["a-collect", "a-eval"], ("1e3", arch))


@pytest.mark.parametrize(
    "bindings",
    [
        ["Runtime.backend='torch'", "Runtime.env_hosts=2"],
        ["PPO.encoders={'observation': @TorchEncoder()}", "TorchEncoder.module=@TimeLimit"],
        ["import theirs", "PPO.encoders={'observation': @TorchEncoder()}", "TorchEncoder.module=@theirs.Net"],
    ],
)
def test_on_torch_every_role_but_the_server_uses_the_env_image(call, bindings):
    pods = pods_of(call(*CARTPOLE, "--name=a", "--env_image=sim:1", "--num_gpus=1", *as_flags(*bindings)))
    whole = {name for name, pod in pods.items() if pod["containers"][0]["image"] == "distrl:1"}
    assert whole == {"a-replay-0", "a-train-files", "a-eval-files"}
    assert pods["a-train"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1}


@pytest.mark.parametrize("env", [[], as_flags("import theirs", "Experiment.env=@make")])
def test_eval_that_is_off_has_no_objects(call, env):
    result = call(*CARTPOLE, "--name=a", *env, *as_flags("Experiment.num_eval_envs=0"))
    assert list(pods_of(result)) == ["a-replay-0", "a-train", "a-collect", "a-train-files"]
    assert list(of_kind(result, "PersistentVolumeClaim")) == ["a-replay-0", "a-train"]


def test_one_learner_takes_a_whole_population(call):
    jobs = of_kind(call(*POPULATION, "--name=a", "--num_learners=1"), "Job")
    assert "--policies" not in str(jobs["a-train"])


def test_two_counts_of_gpus_are_refused(call):
    result = call(*CARTPOLE, "--num_gpus=1", *as_flags("Runtime.learner_gpus = 2"))
    assert (result.returncode, "Runtime.learner_gpus is 2" in result.stderr) == (2, True)


def test_more_learners_than_members_are_refused(call):
    result = call(*POPULATION, "--num_learners=4")
    assert (result.returncode, result.stdout) == (2, "")
    assert "num_learners is 4, but this config trains 3 policies" in result.stderr


@pytest.mark.parametrize("arguments", [["--env=absent_module:Id"], as_flags("import theirs", "Experiment.env=@make")])
def test_learners_are_taken_on_trust_when_only_the_image_has_the_env(call, arguments):
    result = call(*CARTPOLE, "--name=a", "--num_learners=2", *arguments)
    assert "a-train-2" in of_kind(result, "Job")
    assert "--num_learners" in result.stderr


def replay_resources(result):
    return container_of(of_kind(result, "Job")["a-replay-0"])["resources"]


def test_replay_requests_what_its_tables_need_and_warns_of_a_small_volume(spawn, tmp_path):
    (tmp_path / "wide.py").write_text(WIDE_ENV)
    result = spawn(*WIDE, *as_flags("DQN.capacity=1048576"))
    # 4 GiB of observations, a little for the rest of each item, and 1 GiB for the server itself.
    assert replay_resources(result) == {"requests": {"cpu": "1", "memory": "6Gi"}}
    assert "--volume_size is 10Gi" in result.stderr
    claims = of_kind(result, "PersistentVolumeClaim").values()
    assert [claim["spec"]["resources"]["requests"]["storage"] for claim in claims] == ["13Gi", "10Gi", "10Gi"]
    population = as_flags(
        "DQN.capacity=1048576", "Policies.population=@PBT()", "PBT.size=2", "PBT.ranges={'gamma': (0.9, 0.99)}"
    )
    result = spawn(*WIDE, *population, "--volume_size=1Ti")
    assert replay_resources(result)["requests"]["memory"] in ("10Gi", "11Gi")
    assert "--replay_memory" in result.stderr
    assert "--volume_size" not in result.stderr


def test_a_stock_agents_replay_is_sized_without_running_it(call):
    result = call("--gin_file=td3_pendulum.gin", "--image=distrl:1", "--name=a", *as_flags("StockAgent.capacity=1e8"))
    assert int(replay_resources(result)["requests"]["memory"].removesuffix("Gi")) > 2


def test_a_keras_encoders_replay_is_sized_too(call, tmp_path):
    (tmp_path / "wide.py").write_text(WIDE_ENV)
    encoder = as_flags(
        "import wide",
        "DQN.encoders={'observation': @KerasEncoder()}",
        "KerasEncoder.layer=@layers",
        "DQN.capacity=1048576",
    )
    result = call(*WIDE, *encoder)
    assert replay_resources(result)["requests"]["memory"] == "6Gi"


def test_replay_memory_is_asked_for_when_only_the_image_has_the_env(call):
    absent = [*CARTPOLE, "--name=a", "--env=absent_module:Id"]
    result = call(*absent)
    assert replay_resources(result) == {"requests": {"cpu": "1", "memory": "2Gi"}}
    assert "set --replay_memory" in result.stderr
    result = call(*absent, "--replay_memory=9Gi")
    assert replay_resources(result) == {"requests": {"cpu": "1", "memory": "9Gi"}, "limits": {"memory": "9Gi"}}
    assert "--replay_memory" not in result.stderr


def test_prometheus_may_reach_the_metrics_and_nothing_else(call):
    result = call(*CARTPOLE, *as_flags("PORT=9400", "Runtime.prometheus_port=%PORT"))
    (policy,) = of_kind(result, "NetworkPolicy").values()
    _, opened = policy["spec"]["ingress"]
    assert opened == {"from": [{"namespaceSelector": {}}], "ports": [{"protocol": "TCP", "port": 9400}]}
    assert "Runtime.prometheus_listen = 'all'" in config_of(result)
    for job in of_kind(result, "Job").values():
        assert {"name": "metrics", "containerPort": 9400} in container_of(job)["ports"]
        assert job["spec"]["template"]["metadata"]["annotations"]["prometheus.io/port"] == "9400"


def test_metrics_on_loopback_open_no_port(call):
    result = call(*CARTPOLE, *as_flags("Runtime.prometheus_port=9400", "Runtime.prometheus_listen='loopback'"))
    assert "9400" not in str(of_kind(result, "NetworkPolicy") | of_kind(result, "Job"))


def test_a_resume_with_another_count_of_learners_is_refused(tmp_path):
    def start(num_learners):
        run = manifests.Run("a", "i", "", 1, num_learners, 1, 0, "1Gi", 1, 1, 1)
        (job,) = (x for x in manifests.manifests(run) if (x["kind"], x["metadata"]["name"]) == ("Job", "a-replay-0"))
        (container,) = job["spec"]["template"]["spec"]["initContainers"]
        command = [part.replace("/data", str(tmp_path)) for part in container["command"]]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    results = [start(count) for count in (2, 3, 2)]
    assert [result.returncode for result in results] == [0, 2, 0]
    assert "--num_learners=2." in results[1].stdout


def test_the_longest_names_fit():
    counts = {"num_collectors": 100_000, "num_learners": 1000, "num_shards": 100, "num_gpus": 0}
    run = manifests.Run("x" * 40, "i", "", **counts, volume_size="1Gi", learner_cores=1, env_cores=1, connect_timeout=1)
    assert max(len(item["metadata"]["name"]) for item in manifests.manifests(run)) <= 63


@pytest.mark.parametrize(("status", "alive"), [(0, True), (1, True), (4, False)])
def test_a_collector_is_killed_only_when_the_server_misses_it(tmp_path, status, alive):
    objects = yaml.safe_load_all((CHECKOUT / "launch" / "kubernetes.yaml").read_text())
    (job,) = (item for item in objects if item["metadata"]["name"].endswith("-collect"))
    (tmp_path / "distrl").write_text(f'#!/bin/sh\necho "$3" >&2\nexit {status}\n')
    (tmp_path / "distrl").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "JOB_COMPLETION_INDEX": "3"}
    command = container_of(job)["livenessProbe"]["exec"]["command"]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert (result.returncode == 0, result.stderr) == (alive, "--probe=collect-3\n")


def test_awkward_text_reaches_only_the_config(call, tmp_path):
    env, file = "absent_module:$(HOME) \"a\" 'b'\n---\n# é\u2028", tmp_path / '9 "My" $(X)\n.gin'
    file.write_text("include 'ppo.gin'")
    result = call(f"--gin_file={file}", "--image=distrl:1", f"--env={env}")
    assert f"Experiment.env = {env!r}" in config_of(result)
    assert "run-9-my-x-train" in of_kind(result, "Job")
    assert "$(" not in str(of_kind(result, "Job"))
    assert "the env is not checked" in result.stderr
    assert result.stdout.isascii()


def test_names_from_a_module_that_only_the_image_has_are_kept(call):
    own = ["Experiment.env = @make", "make.size = %theirs.SIZE"]
    result = call(*CARTPOLE, *as_flags("import theirs.envs", *own))
    assert {"import theirs.envs", *own} <= set(config_of(result))
    assert "cannot import theirs.envs here" in result.stderr
    assert "the env, make, theirs.SIZE." in result.stderr


def test_what_a_module_prints_stays_out_of_the_manifests(call, tmp_path):
    (tmp_path / "loud.py").write_text("import ctypes\nprint('hello')\nctypes.CDLL(None).puts(b'hello')")
    result = call(*CARTPOLE, *as_flags("import loud"))
    assert (result.stdout.count("hello"), result.stderr.count("hello")) == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--image="], "--image is missing"),
        (["--env_image="], "--env_image is missing"),
        (["--env_image=$(X)"], "--env_image is '$(X)'"),
        (["--env_arch=arm64"], "Add an --env_image"),
        (as_flags("Runtime.backend='torch'"), "EXTRAS=torch"),
        (["--env_image=sim:1", "--num_gpus=2", *as_flags("Runtime.backend='torch'")], "learner_workers to 2"),
        (["--env_image=sim:1", "--env_arch=x86"], "amd64|arm64|any"),
        (["--name=$(X)"], "--name is '$(X)'"),
        (["--num_learners=0"], "--num_learners"),
        (["--num_learners=2"], "trains 1 policy"),
        (["--volume_size=10GB"], "500Mi or 10Gi"),
        (["--replay_memory=8"], "--replay_memory is '8'"),
        (["--replay_memory=100Mi"], "needs 1Gi or more"),
        (as_flags("Runtime.prometheus_port=8008"), "Reverb's port"),
        (["--env=CartPol-v1"], "Did you mean 'CartPole-v1'"),
        (["--env=absent_module:Id", *as_flags("PPO.gamma=2")], "PPO.gamma"),
        (as_flags("import theirs", "Experiment.env=@make", "PPO.gamma=2"), "PPO.gamma"),
        (as_flags("import theirs", "PPO.gama=0.5"), "Did you mean 'gamma'"),
    ],
)
def test_mistakes_exit_2_and_print_no_manifests(call, arguments, words):
    result = call(*CARTPOLE, *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


@pytest.mark.parametrize("text", ["y", "n", "on", "1e3", "0o7"])
def test_text_that_kubernetes_would_read_as_a_value_is_quoted(text):
    assert manifests.to_yaml([{"key": text}]) in (f'key: "{text}"\n', f"key: '{text}'\n")


def test_the_manual_gives_the_cluster_defaults():
    page = (CHECKOUT / "docs" / "kubernetes.md").read_text()
    assert [name for name, value in CLUSTER_DEFAULTS.items() if f"`Runtime.{name}` | {value} " not in page] == []
