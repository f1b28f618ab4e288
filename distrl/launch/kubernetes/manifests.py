"""Renders a run's plan as Kubernetes objects, which are plain data, and prints their YAML."""

import base64
import dataclasses
import functools
import hashlib
import math
import re
from typing import Any

import yaml

from distrl.gateway import keys
from distrl.launch.plan import REPLAY_PORT, WORKER_PORT, Address, Counts, PlannedRole, plan

RUN_LABEL = "app.kubernetes.io/instance"
ROLE_LABEL = "app.kubernetes.io/component"
FILES_LABEL = "distrl/files-of"
ROOT = "/data/run"  # Below the mount point, where a new disk keeps a lost+found that only root can read.
REPLAY_MEMORY = "2Gi"  # The least that a server requests, unless the user says otherwise.
_USER = 1000
_RETRIES = 10
_LOAD_SECONDS = 1800  # For a role to build its envs, or to load a checkpoint or a snapshot.
_GPU = "nvidia.com/gpu"
_REVERB_ARCH = "amd64"  # It has no other wheels.
CLIENT_LABEL = "distrl/client-of"
_WORKER_LABEL = "distrl/worker-of"
_COLLECTOR_LABEL = "distrl/collector-of"
_KEY_ENTRY = "token"  # The entry of a Secret that the cluster fills with a ServiceAccount's token.

Manifest = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Run:
    """All that a run's manifests depend on."""

    name: str
    image: str
    config: str
    num_collectors: int
    num_learners: int
    num_shards: int
    num_gpus: int
    volume_size: str
    learner_cores: int
    env_cores: int
    connect_timeout: float
    env_image: str | None = None  # For the roles `in_env_image`, in place of `image`.
    env_arch: str | None = _REVERB_ARCH  # Of their nodes. None is any.
    repeatable: bool = False
    on_torch: bool = False
    has_eval: bool = True
    replay_memory: str = REPLAY_MEMORY
    limits_replay: bool = False  # Whether `replay_memory` is a limit as well as a request.
    metrics_port: int | None = None  # Where Prometheus may scrape each role.
    client_port: int | None = None  # Where every collector takes clients, if other pods may be such.
    env_hosts: int = 0  # For each collector.
    infers_on_gpu: bool = False
    workers: int = 1  # For each learner.
    collectors_record: bool = False
    replay_volume_size: str | None = None  # In place of `volume_size`.
    key: str | None = dataclasses.field(default=None, repr=False)  # The user's own. With None, the cluster makes one.

    @property
    def in_env_image(self) -> tuple[str, ...]:
        """The kinds of role that use `env_image`: those that make envs, and those that may need torch."""
        if self.on_torch:
            return ("train", "collect", "env", "eval")
        return ("env" if self.env_hosts else "collect", "eval")

    @functools.cached_property
    def _plan(self) -> list[PlannedRole]:
        counts = Counts(
            self.num_collectors,
            self.num_learners,
            self.num_shards,
            self.workers,
            self.env_hosts,
            self.has_eval,
            takes_clients=bool(self.client_port),
            repeatable=self.repeatable,
        )
        return plan(counts, self._address_of)

    @property
    def first_shard(self) -> PlannedRole:
        return self._plan[0]

    def roles(self, kind: str) -> list[PlannedRole]:
        return [role for role in self._plan if role.kind == kind]

    def _address_of(self, role: PlannedRole) -> Address:
        """Returns the name of a role's Service, or for a collector its pod's name under the collectors' Service."""
        host = f"{self.name}-{_part(role)}"
        if role.kind == "collect":
            return Address(f"{host}.{self.name}-collect", self.client_port or 0)
        return Address(host, REPLAY_PORT if role.kind == "replay" else WORKER_PORT)

    @property
    def config_name(self) -> str:
        """A name that follows the content, so that applying another config cannot change what a restarted pod reads."""
        return f"config-{hashlib.sha256(self.config.encode()).hexdigest()[:10]}"

    def labels(self, part: str) -> dict[str, str]:
        return {"app.kubernetes.io/name": "distrl", RUN_LABEL: self.name, ROLE_LABEL: part}


def manifests(run: Run) -> list[Manifest]:
    """Returns all of the run's objects, in the order in which to apply them."""
    config = _object(run, "v1", "ConfigMap", run.config_name, "config", immutable=True, data={"config.gin": run.config})
    shards = [_part(role) for role in run.roles("replay")]
    workers = run.roles("train")
    recorders = run.roles("collect") if run.collectors_record else []
    evals = run.roles("eval")
    with_results = [role for role in (*workers, *recorders, *evals) if role.saves]
    with_volume = [*workers, *recorders, *evals] if run.num_gpus else with_results  # A GPU has a cache to keep.
    return [
        config,
        *_key(run),
        _network_policy(run),
        *(_claim(run, shard, run.replay_volume_size) for shard in shards),
        *(_claim(run, role.name) for role in with_volume),
        *(_shard_service(run, shard) for shard in shards),
        *(_replay(run, role) for role in run.roles("replay")),
        *(_worker_service(run, role.name) for role in workers if role.address),
        *(_train(run, role) for role in workers),
        *([_recorder(run, role) for role in recorders] or [_collectors(run)]),
        *([_collectors_service(run)] if run.client_port else []),
        *([_env_hosts(run)] if run.env_hosts else []),
        *(_job(run, role.name, _client(run, role, run.env_cores), grace=30) for role in evals),
        *(_files(run, role.name) for role in with_results),
    ]


def _part(role: PlannedRole) -> str:
    """Returns the name of a role's objects, without the run's name. Even a single shard has a number."""
    return f"replay-{role.index}" if role.kind == "replay" else role.name


def _object(run: Run, version: str, kind: str, name: str, part: str, **body: Any) -> Manifest:
    metadata = {"name": f"{run.name}-{name}", "labels": run.labels(part)}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _key(run: Run) -> list[Manifest]:
    """Returns the objects that give the run its key, which no later `kubectl apply` can change.

    The default key is the token of an account with no rights: the one secret that a cluster makes by itself, once.
    """
    if run.key:
        data = {_KEY_ENTRY: base64.b64encode(run.key.encode()).decode()}
        return [_object(run, "v1", "Secret", "key", "key", type="Opaque", immutable=True, data=data)]
    account = _object(run, "v1", "ServiceAccount", "key", "key", automountServiceAccountToken=False)
    secret = _object(run, "v1", "Secret", "key", "key", type="kubernetes.io/service-account-token")
    secret["metadata"]["annotations"] = {"kubernetes.io/service-account.name": account["metadata"]["name"]}
    return [account, secret]  # In this order, since the cluster deletes a token that has no account.


def _network_policy(run: Run) -> Manifest:
    """Lets only the run's own pods and its clients reach its ports. NCCL's ports have no other protection."""
    ours = {"matchLabels": {"app.kubernetes.io/name": "distrl", RUN_LABEL: run.name}}
    rules = [{"from": [{"podSelector": ours}], "ports": [{"protocol": "TCP", "port": REPLAY_PORT}]}]
    if run.client_port:
        clients = [{"podSelector": ours}, {"podSelector": {"matchLabels": {CLIENT_LABEL: run.name}}}]
        rules.append({"from": clients, "ports": [{"protocol": "TCP", "port": run.client_port}]})
    if run.workers > 1:  # NCCL picks ports of its own.
        rules.append({"from": [{"podSelector": {"matchLabels": {_WORKER_LABEL: run.name}}}]})
    if run.metrics_port:
        # Prometheus may be in any namespace.
        rules.append({"from": [{"namespaceSelector": {}}], "ports": [{"protocol": "TCP", "port": run.metrics_port}]})
    spec = {"podSelector": ours, "policyTypes": ["Ingress"], "ingress": rules}
    return _object(run, "networking.k8s.io/v1", "NetworkPolicy", "private", "network", spec=spec)


def _claim(run: Run, part: str, size: str | None = None) -> Manifest:
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size or run.volume_size}}}
    return _object(run, "v1", "PersistentVolumeClaim", part, part, spec=spec)


def _shard_service(run: Run, shard: str) -> Manifest:
    spec = {"selector": run.labels(shard), "ports": [{"name": "grpc", "port": REPLAY_PORT}]}
    return _object(run, "v1", "Service", shard, shard, spec=spec)


def _replay(run: Run, role: PlannedRole) -> Manifest:
    """Returns a shard's Job. Each has its own, since the pods of an Indexed Job cannot each have a lasting claim."""
    answers = ["distrl", "status", f"--server=127.0.0.1:{REPLAY_PORT}", "--probe=server"]
    container = _role(run, role, cores=1, memory=run.replay_memory) | {
        "ports": [{"name": "grpc", "containerPort": REPLAY_PORT}],
        # No readiness probe: a server that is merely busy must stay in its Service.
        "startupProbe": _probe(answers, period=10, patience=_LOAD_SECONDS),
        # The start counts as done while it waits for the spaces. After that, Reverb is silent as it loads a snapshot.
        "livenessProbe": _probe(answers, period=60, patience=_LOAD_SECONDS),
    }
    if run.limits_replay:
        container["resources"]["limits"] = {"memory": run.replay_memory}
    job = _job(run, _part(role), container, grace=300)
    if role.index == 0:
        job["spec"]["template"]["spec"]["initContainers"] = [_same_learners(run)]
    return job


def _same_learners(run: Run) -> Manifest:
    """Refuses a resume with another count of learners, where a policy would miss the volume with its checkpoints."""
    file = "/data/num_learners"
    count = run.num_learners
    words = "This run began with --num_learners=$began. Apply it with that count, or with a new --name."
    script = f'test -s {file} || echo {count} >{file}; read began <{file}; test "${{began:-{count}}}" = {count}'
    command = ["sh", "-c", f'{script} || {{ echo "{words}"; exit 2; }}']
    container = _container(run, "same-learners", command, {"cpu": "10m", "memory": "32Mi"})
    mounts = [{"name": "data", "mountPath": "/data"}]
    return container | {"volumeMounts": mounts, "terminationMessagePolicy": "FallbackToLogsOnError"}


def _train(run: Run, role: PlannedRole) -> Manifest:
    """Returns the Job of a learner, or of one of its workers."""
    container = _client(run, role, run.learner_cores, memory="2Gi")
    if run.num_gpus:
        container["command"].append(f"--gin_bindings=Runtime.learner_gpus={run.num_gpus}")
        container["env"].append({"name": "CUDA_CACHE_PATH", "value": "/data/cuda-cache"})
    elif not role.saves:
        container["volumeMounts"] = [mount for mount in container["volumeMounts"] if mount["name"] != "data"]
    job = _with_gpus(_job(run, role.name, container, grace=120), run.num_gpus)
    if run.workers > 1:
        job["spec"]["template"]["metadata"]["labels"][_WORKER_LABEL] = run.name
    return job


def _worker_service(run: Run, name: str) -> Manifest:
    ports = [{"name": "workers", "port": WORKER_PORT}]
    spec = {"publishNotReadyAddresses": True, "selector": run.labels(name), "ports": ports}
    return _object(run, "v1", "Service", name, name, spec=spec)


def _with_gpus(job: Manifest, count: int) -> Manifest:
    """Gives a Job's pod `count` GPUs, and returns the Job."""
    if count:
        pod = job["spec"]["template"]["spec"]
        pod["containers"][0]["resources"]["limits"] = {_GPU: count}
        pod["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
        # NCCL outgrows a container's own 64 MB.
        pod["containers"][0]["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
        pod["volumes"].insert(0, {"name": "shm", "emptyDir": {"medium": "Memory"}})
    return job


def _collectors(run: Run) -> Manifest:
    """Returns one Indexed Job for all collectors."""
    container = _collector(run, _indexed(run.roles("collect")[0]))
    return _as_collector(run, _indexed_job(run, "collect", container, run.num_collectors))


def _recorder(run: Run, role: PlannedRole) -> Manifest:
    """Returns the Job of one collector that records, and so needs a claim. Its pod is named as an indexed one is."""
    job = _as_collector(run, _job(run, role.name, _collector(run, role), grace=30))
    job["spec"]["template"]["metadata"]["labels"][_COLLECTOR_LABEL] = run.name
    job["spec"]["template"]["spec"]["hostname"] = f"{run.name}-{role.name}"
    return job


def _collector(run: Run, role: PlannedRole) -> Manifest:
    return _client(run, role, cores=1 if run.env_hosts else run.env_cores)


def _as_collector(run: Run, job: Manifest) -> Manifest:
    """Puts a Job's pods under the collectors' Service, gives them any GPU, and returns the Job."""
    if run.client_port:
        job["spec"]["template"]["spec"]["subdomain"] = f"{run.name}-collect"
    return _with_gpus(job, int(run.infers_on_gpu))


def _collectors_service(run: Run) -> Manifest:
    """Returns the Service that names each collector, even before it is ready, for which it may need a client."""
    selector = {_COLLECTOR_LABEL: run.name} if run.collectors_record else run.labels("collect")
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    ports = [{"name": "clients", "port": run.client_port}]
    return _object(run, "v1", "Service", "collect", "collect", spec=spec | {"ports": ports})


def _env_hosts(run: Run) -> Manifest:
    hosts = run.roles("env")
    return _indexed_job(run, "env", _role(run, _indexed(hosts[0]), run.env_cores, "1Gi"), len(hosts))


def _indexed(role: PlannedRole) -> PlannedRole:
    """Returns the role of every pod in an Indexed Job. Each reads its task from a variable."""
    return dataclasses.replace(role, name=f"{role.kind}-$JOB_COMPLETION_INDEX", task=None)


def _indexed_job(run: Run, part: str, container: Manifest, count: int) -> Manifest:
    # Failures are counted by index, so that one bad pod does not end the others.
    indexed = {"completionMode": "Indexed", "completions": count, "parallelism": count}
    counts = indexed | {"backoffLimitPerIndex": _RETRIES}
    return _job(run, part, container, grace=30, counts=counts, on_final_exit="FailIndex")


def _files(run: Run, part: str) -> Manifest:
    """Returns a Deployment that `distrl fetch` scales up to read one volume, since a finished pod cannot be entered.

    Each claim has its own, as claims may be in different zones.
    """
    container = _container(run, "files", ["sleep", "infinity"], {"cpu": "10m", "memory": "32Mi"})
    container["volumeMounts"] = [{"name": "data", "mountPath": "/data", "readOnly": True}]
    template = _pod(run, "files", container, [_data_volume(run, part)], grace=1)
    template["metadata"]["labels"][FILES_LABEL] = part
    spec = {"replicas": 0, "selector": {"matchLabels": template["metadata"]["labels"]}, "template": template}
    return _object(run, "apps/v1", "Deployment", f"{part}-files", "files", spec=spec)


def _client(run: Run, role: PlannedRole, cores: int, memory: str = "1Gi") -> Manifest:
    """Returns the container of a role that calls the server, with probes that ask the server about it."""
    server = run.first_shard.address
    ask = f"distrl status --server={server} --probe={role.name} >/dev/null"
    return _role(run, role, cores, memory) | {
        # This outlasts the role's own wait for the server.
        "startupProbe": _probe(["sh", "-c", ask], period=30, patience=run.connect_timeout + _LOAD_SECONDS),
        # Only 4 means that the server is there and misses this role. A server that is away is not the role's fault.
        "livenessProbe": _probe(["sh", "-c", f"{ask}; test $? -ne 4"], period=60, patience=300),
    }


def _probe(command: list[str], period: int, patience: float) -> Manifest:
    """Returns a probe that gives up after `patience` seconds of failures."""
    failures = min(math.ceil(patience / period), 2**31 - 1)
    return {"exec": {"command": command}, "periodSeconds": period, "timeoutSeconds": 30, "failureThreshold": failures}


def _role(run: Run, role: PlannedRole, cores: int, memory: str) -> Manifest:
    """Returns the container that runs a role."""
    has_folder = run.collectors_record if role.kind == "collect" else role.kind != "env"
    # The user's text stays in the ConfigMap, because Kubernetes would expand $(X) in a command.
    command = [f"distrl-{role.kind}", "--gin_file=/config/config.gin", *role.arguments(ROOT if has_folder else None)]
    mounts = [{"name": "config", "mountPath": "/config", "readOnly": True}, {"name": "tmp", "mountPath": "/tmp"}]
    if has_folder:
        mounts.append({"name": "data", "mountPath": "/data"})
    container = _container(run, role.kind, command, {"cpu": str(cores), "memory": memory})
    key = {"name": keys.VARIABLE, "valueFrom": {"secretKeyRef": {"name": f"{run.name}-key", "key": _KEY_ENTRY}}}
    return container | {"env": [key], "volumeMounts": mounts, "terminationMessagePolicy": "FallbackToLogsOnError"}


def _container(run: Run, name: str, command: list[str], requests: dict[str, str]) -> Manifest:
    security = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
    resources = {"requests": requests}
    image = run.env_image if run.env_image and name in run.in_env_image else run.image
    return {"name": name, "image": image, "command": command, "resources": resources, "securityContext": security}


def _data_volume(run: Run, part: str) -> Manifest:
    return {"name": "data", "persistentVolumeClaim": {"claimName": f"{run.name}-{part}"}}


def _pod(run: Run, part: str, container: Manifest, volumes: list[Manifest], grace: int) -> Manifest:
    """Returns a pod's template, which meets Pod Security's `restricted` level."""
    user = {"runAsNonRoot": True, "runAsUser": _USER, "runAsGroup": _USER, "fsGroup": _USER}
    arch = run.env_arch if container["name"] in run.in_env_image else _REVERB_ARCH
    spec = {
        "nodeSelector": {"kubernetes.io/os": "linux"} | ({"kubernetes.io/arch": arch} if arch else {}),
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": grace,
        "securityContext": user | {"seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
        "volumes": volumes,
    }
    return {"metadata": {"labels": run.labels(part)}, "spec": spec}


def _job(
    run: Run, part: str, container: Manifest, grace: int, counts: Manifest | None = None, on_final_exit: str = "FailJob"
) -> Manifest:
    """Returns a Job that replaces a crashed pod, but not one that exits with a bad config (2) or a divergence (3)."""
    volumes: list[Manifest] = [
        {"name": "config", "configMap": {"name": f"{run.name}-{run.config_name}"}},
        {"name": "tmp", "emptyDir": {}},
    ]
    if any(mount["name"] == "data" for mount in container["volumeMounts"]):
        volumes.append(_data_volume(run, part))
    template = _pod(run, part, container, volumes, grace)
    template["spec"]["restartPolicy"] = "Never"
    if run.metrics_port and part != "env":
        _offer_metrics(template, run.metrics_port)
    # With these rules, a pod is replaced only once it is known to have ended. So two never write to one volume.
    rules = [
        {"action": on_final_exit, "onExitCodes": {"operator": "In", "values": [2, 3]}},
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    ]
    spec = (counts or {"backoffLimit": _RETRIES}) | {"podFailurePolicy": {"rules": rules}, "template": template}
    return _object(run, "batch/v1", "Job", part, part, spec=spec)


def _offer_metrics(template: Manifest, port: int) -> None:
    """Opens a pod to Prometheus. A PodMonitor finds the port by its name, and most other setups by annotations."""
    (container,) = template["spec"]["containers"]
    container.setdefault("ports", []).append({"name": "metrics", "containerPort": port})
    template["metadata"]["annotations"] = {"prometheus.io/scrape": "true", "prometheus.io/port": str(port)}


class _Dumper(yaml.SafeDumper):
    """Writes YAML without aliases, and with text that Kubernetes cannot mistake for another type."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Unquoted, Kubernetes reads y and n as booleans and 1e3 as a number, though PyYAML does not.
        style = "|" if "\n" in text else '"' if re.fullmatch(r"[yYnN]|[-+.\d][-+.\w]*", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(objects: list[Manifest]) -> str:
    """Returns the objects as YAML, in ASCII, so that no shell's encoding can change it on the way to kubectl."""
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=120)
