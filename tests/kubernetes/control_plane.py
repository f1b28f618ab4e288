"""A real etcd, API server and controller manager on loopback. There is no kubelet, so tests report for the pods."""

import base64
import contextlib
import json
import os
import secrets
import shlex
import socket
import subprocess
import time
from pathlib import Path

TOOLS = Path(os.environ.get("KUBERNETES_TOOLS", ""))


def call(*command, text=None, variables=None):
    env = os.environ | (variables or {})
    result = subprocess.run(command, input=text, env=env, capture_output=True, text=True, check=False, timeout=120)
    assert result.returncode == 0, f"{command} exited {result.returncode}: {result.stderr}"
    return result.stdout


def until(what, ready, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := ready()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        time.sleep(0.5)
    return result


class Cluster:
    def __init__(self, folder):
        self._options = [f"--kubeconfig={folder}/kubeconfig", f"--cache-dir={folder}/cache"]
        self.command = shlex.join([str(TOOLS / "kubectl"), *self._options])

    def kubectl(self, *arguments, text=None):
        return call(TOOLS / "kubectl", *self._options, *arguments, text=text)

    def answers(self, *arguments):
        with contextlib.suppress(AssertionError):
            return self.kubectl(*arguments)

    def apply(self, manifests, *more):
        self.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", "-", *more, text=manifests)

    def get(self, *what):
        found = json.loads(self.kubectl("get", *what, "-o", "json"))
        return found.get("items", found)

    def secret(self, name, entry="token"):
        """Returns an entry's text. As a kubelet does, it waits until there is one."""
        query = ("get", "secret", name, "-o", f"jsonpath={{.data.{entry}}}")
        return base64.b64decode(until(f"the Secret {name} to be filled", lambda: self.kubectl(*query))).decode()

    def pending(self, run):
        return self.get("pods", f"-l=app.kubernetes.io/instance={run}", "--field-selector=status.phase=Pending")

    def end(self, pod, code, conditions=()):
        """Reports a pod's exit, as its kubelet would."""
        (container,) = pod["spec"]["containers"]
        state = {"name": container["name"], "image": container["image"], "state": {"terminated": {"exitCode": code}}}
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [state], "conditions": conditions}
        self.report(pod, **status)

    def report(self, pod, **status):
        patch = json.dumps({"status": status})
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--type=merge", "-p", patch)

    def bind(self, pod, node):
        """As a scheduler would."""
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod["metadata"]["name"]}}
        self.kubectl("create", "-f", "-", text=json.dumps(binding | {"target": {"name": node}}))

    def verdicts(self, job):
        """The reason for each condition that holds."""
        conditions = self.get("job", job)["status"].get("conditions", [])
        return {condition["type"]: condition.get("reason") for condition in conditions if condition["status"] == "True"}


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def _process(folder, name, *arguments):
    log = folder / f"{name}.log"
    with log.open("w") as file, subprocess.Popen([TOOLS / name, *arguments], stdout=file, stderr=file) as process:
        try:
            yield
        finally:
            if process.poll() is not None:
                print(f"{name} exited early:\n{log.read_text()[-2000:]}")
            process.kill()


@contextlib.contextmanager
def control_plane(folder):
    """Yields a cluster whose namespace enforces, and warns of, Pod Security `restricted`."""
    client, peer, api = _free_ports(3)
    store, peers, token = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}", secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    call("openssl", "genrsa", "-out", folder / "key", "2048")
    server = {"server": f"https://127.0.0.1:{api}", "certificate-authority": f"{folder}/certs/apiserver.crt"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    cluster = Cluster(folder)
    etcd = [
        f"--data-dir={folder}/etcd",
        "--unsafe-no-fsync",  # A disk that Docker keeps busy would otherwise time requests out.
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ]
    apiserver = [
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={api}",
        "--endpoint-reconciler-type=none",
        f"--cert-dir={folder}/certs",
        f"--token-auth-file={folder}/tokens",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=https://127.0.0.1",
        f"--service-account-key-file={folder}/key",
        f"--service-account-signing-key-file={folder}/key",
    ]
    manager = [
        f"--kubeconfig={folder}/kubeconfig",
        "--secure-port=0",
        "--leader-elect=false",
        "--controllers=job,deployment,replicaset,serviceaccount,serviceaccount-token,garbagecollector,podgc",
        f"--service-account-private-key-file={folder}/key",
    ]
    with _process(folder, "etcd", *etcd), _process(folder, "kube-apiserver", *apiserver):
        until("the API server", lambda: cluster.answers("get", "--raw=/readyz"))
        with _process(folder, "kube-controller-manager", *manager):
            cluster.kubectl("create", "namespace", "test")
            modes = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
            cluster.kubectl("label", "namespace", "test", *modes)
            until("the controller manager", lambda: cluster.answers("get", "serviceaccount", "default"))
            yield cluster
