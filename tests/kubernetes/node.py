"""Runs pods' containers under Docker, from what the API server holds and nothing else."""

import contextlib
import re
import secrets
import subprocess

from tests.kubernetes.control_plane import call


class Node:
    def __init__(self, cluster, folder):
        self._cluster, self._folder, self.prefix = cluster, folder, f"distrl-k8s-{secrets.token_hex(4)}"
        self._containers, self._volumes = [], set()

    def __enter__(self):
        call("docker", "network", "create", "--internal", self.prefix)
        return self

    def __exit__(self, failure, *_):
        for name in self._containers if failure else ():
            print(f"== {name}", flush=True)
            subprocess.run(["docker", "logs", "--tail=15", name], check=False)
        for command in (["rm", "-fv", *self._containers], ["volume", "rm", *self._volumes]):
            subprocess.run(["docker", *command], check=False, capture_output=True)
        call("docker", "network", "rm", self.prefix)

    def start(self, pod):
        (container,), user = pod["spec"]["containers"], pod["spec"]["securityContext"]
        security = container["securityContext"]
        assert security["readOnlyRootFilesystem"]
        assert not security["allowPrivilegeEscalation"]
        options = [f"--name={self._name(pod)}", f"--network={self.prefix}", "--pull=never", "--no-healthcheck"]
        options += [f"--user={user['runAsUser']}:{user['runAsGroup']}", "--read-only"]
        options += ["--security-opt=no-new-privileges", *(f"--cap-drop={c}" for c in security["capabilities"]["drop"])]
        variables = {entry["name"]: self._variable(entry, pod) for entry in container.get("env", [])}
        options += [f"--env={name}" for name in variables]
        options += [self._mount(pod, mount) for mount in container["volumeMounts"]]
        for service in self._cluster.get("services"):
            if service["spec"]["selector"].items() <= pod["metadata"]["labels"].items():
                options.append(f"--network-alias={service['metadata']['name']}")
                if service["spec"]["clusterIP"] == "None" and service["metadata"]["name"] == pod["spec"]["subdomain"]:
                    options.append(f"--network-alias={pod['spec']['hostname']}.{pod['spec']['subdomain']}")
        program, *arguments = command = container["command"] + container.get("args", [])
        assert not any("$" in word for word in command), "A kubelet would expand this command."
        self._containers.append(self._name(pod))
        options += ["--detach", f"--entrypoint={program}"]
        call("docker", "run", *options, container["image"], *arguments, variables=variables)
        self._cluster.report(pod, phase="Running")

    def kill_and_start(self, pod):
        call("docker", "kill", self._name(pod))
        call("docker", "start", self._name(pod))

    def logs(self, pod):
        return subprocess.check_output(["docker", "logs", self._name(pod)], stderr=subprocess.STDOUT, text=True)

    @contextlib.contextmanager
    def paused(self, pod):
        call("docker", "pause", self._name(pod))
        try:
            yield
        finally:
            call("docker", "unpause", self._name(pod))

    def probe(self, pod, kind):
        command = pod["spec"]["containers"][0][kind]["exec"]["command"]
        return self.execute(pod, *command).returncode == 0

    def execute(self, pod, *command):
        return subprocess.run(["docker", "exec", self._name(pod), *command], capture_output=True, check=False)

    def exit_code(self, pod):
        state, code = call("docker", "inspect", "-f", "{{.State.Status}} {{.State.ExitCode}}", self._name(pod)).split()
        return int(code) if state == "exited" else None

    def _name(self, pod):
        return f"{self.prefix}-{pod['metadata']['name']}"

    def _mount(self, pod, mount):
        (volume,) = (volume for volume in pod["spec"]["volumes"] if volume["name"] == mount["name"])
        if "emptyDir" in volume:
            return f"--tmpfs={mount['mountPath']}:exec"
        if "configMap" in volume:
            source = self._folder / volume["configMap"]["name"]
            if not source.exists():
                source.mkdir()
                source.chmod(0o755)
                for name, text in self._cluster.get("configmap", source.name)["data"].items():
                    (source / name).write_text(text)
                    (source / name).chmod(volume["configMap"]["defaultMode"])
        else:
            claim = self._cluster.get("pvc", volume["persistentVolumeClaim"]["claimName"])
            source = f"{self.prefix}-{claim['metadata']['name']}"
            if source not in self._volumes:
                self._volumes.add(source)
                own = f"chown 0:{pod['spec']['securityContext']['fsGroup']} /claim && chmod 2775 /claim"
                options = ["--rm", "--pull=never", "--network=none", "--user=0", f"--volume={source}:/claim"]
                call("docker", "run", *options, "--entrypoint=sh", pod["spec"]["containers"][0]["image"], "-c", own)
        return f"--volume={source}:{mount['mountPath']}{':ro' if mount.get('readOnly') else ''}"

    def _variable(self, entry, pod):
        if "value" in entry:
            return entry["value"]
        if secret := entry["valueFrom"].get("secretKeyRef"):
            return self._cluster.secret(secret["name"], secret["key"])
        kind, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", entry["valueFrom"]["fieldRef"]["fieldPath"]).groups()
        return pod["metadata"][kind][key]
