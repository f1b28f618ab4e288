"""Runs `distrl fetch` with the real kubectl. Only `exec`, which needs a kubelet, goes to Docker instead."""

import contextlib
import os
import subprocess

from tests.kubernetes.control_plane import until

KUBECTL = """#!/bin/sh
[ "$1" = exec ] || exec {kubectl} "$@"
pod=$2
shift 3
exec docker exec "{prefix}-$pod" "$@"
"""


class Fetch:
    def __init__(self, cluster, run, process, log):
        self._cluster, self._run, self.process, self._log = cluster, run, process, log

    def says(self, words):
        """Returns all that it has said."""
        until(f"the fetch to say {words!r}", lambda: words in self._log.read_text())
        return self._log.read_text()

    def pods(self, count):
        """Those that it has asked for."""

        def asked_for():
            return [pod for pod in self._cluster.pending(self._run) if "distrl/files-of" in pod["metadata"]["labels"]]

        return until("the pods for files", lambda: len(found := asked_for()) == count and found)

    def ends_with(self, code):
        assert self.process.wait(120) == code
        deployments = self._cluster.get("deployments", f"-l=app.kubernetes.io/instance={self._run}")
        assert {deployment["spec"]["replicas"] for deployment in deployments} == {0}


@contextlib.contextmanager
def fetching(cluster, run, folder, *flags, node=None):
    """To `folder/results`."""
    folder.mkdir(exist_ok=True)
    kubectl, log = folder / "kubectl", folder / "fetch.log"
    script = KUBECTL.format(kubectl=cluster.command, prefix=node.prefix if node else "none")
    # Not from this process: while it has the file open, another thread's fork would make it "busy".
    subprocess.run(["sh", "-c", 'cat >"$0" && chmod +x "$0"', kubectl], input=script, text=True, check=True)
    command = ["distrl", "fetch", f"--name={run}", f"--out={folder}/results", *flags]
    variables = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    with log.open("w") as file, subprocess.Popen(command, env=variables, stdout=file, stderr=file) as process:
        try:
            yield Fetch(cluster, run, process, log)
        except Exception:
            print(log.read_text())
            raise
        finally:
            process.kill()
