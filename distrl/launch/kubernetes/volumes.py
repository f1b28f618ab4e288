"""Copies the volumes of a run on Kubernetes through kubectl, and explains each wait."""

import contextlib
import json
import math
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, TypeVar

from distrl.core.errors import ConfigError, RunError
from distrl.launch.kubernetes.config import warn
from distrl.launch.kubernetes.manifests import FILES_LABEL, ROLE_LABEL, ROOT, RUN_LABEL, Manifest
from distrl.launch.kubernetes.results import BrokenArchive, unpack
from distrl.system.waits import Backoff, WaitTimer

_CALL_SECONDS = 60.0
_REMINDER_SECONDS = 300.0
_SILENCE_SECONDS = 300.0  # For a cluster that has stopped answering.
_POD_SECONDS = 900.0  # For a node, a volume and an image.
_DEAD_NODE = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A role that never started has made no folder.
# Recordings' counts go first. One that was read after its growing file could exceed what was copied of that.
_TAR = "find . -name '*.tfrecord.json' | tar -cf - --files-from=- --exclude='*.tfrecord.json' ."
_PACK = f"if [ -d {ROOT} ]; then (cd {ROOT} && {_TAR}); else head -c 1024 /dev/zero; fi"
_PACK_LIVE = f"{_PACK} || [ $? -eq 1 ]"  # To tar, 1 is a file that changed as it was read.

T = TypeVar("T")


class KubectlError(RunError):
    """The cluster did not answer, or refused."""


class Kubectl:
    """Runs the user's kubectl on the objects of one run."""

    def __init__(self, run: str, options: Sequence[str]) -> None:
        if not shutil.which("kubectl"):
            raise ConfigError("There is no `kubectl` on PATH. Install it, and point it at the run's cluster.")
        self.run = run
        self._command = ["kubectl", *options]

    def command_text(self, *arguments: str) -> str:
        """Returns a kubectl command for the user to run."""
        return shlex.join([*self._command, *arguments])

    def call(self, *arguments: str, shielded: bool = False) -> str:
        """Runs kubectl, and returns its output. A shielded call gets no Ctrl-C, and cannot ask for credentials."""
        try:
            done = subprocess.run(
                [*self._command, *arguments],
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                check=False,
                timeout=_CALL_SECONDS,
                start_new_session=shielded,
            )
        except subprocess.TimeoutExpired:
            raise KubectlError(f"`{self.command_text(*arguments)}` had no answer in {_CALL_SECONDS:.0f} s.") from None
        if done.returncode:
            raise KubectlError(f"`{self.command_text(*arguments)}` failed: {last_line(done.stderr)}")
        return done.stdout

    def get(self, kind: str, *selectors: str) -> list[Manifest]:
        """Returns the run's objects of a kind that match the label `selectors`."""
        selector = ",".join(["app.kubernetes.io/name=distrl", f"{RUN_LABEL}={self.run}", *selectors])
        return self._items(kind, f"--selector={selector}")

    def warnings(self, pod: str) -> list[Manifest]:
        """Returns a pod's warning events, oldest first."""
        selector = f"--field-selector=type=Warning,involvedObject.name={pod}"
        return self._items("events", selector, "--sort-by=.metadata.creationTimestamp")

    def start_script(self, pod: str, script: str, errors: IO[bytes]) -> "subprocess.Popen[bytes]":
        """Starts a shell script in a pod, with its stdout on a pipe."""
        command = [*self._command, "exec", pod, "--", "sh", "-c", script]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors)

    def _items(self, *arguments: str) -> list[Manifest]:
        return list(json.loads(self.call("get", *arguments, "--output=json"))["items"])


def last_line(errors: str) -> str:
    """Returns the last line of kubectl's errors, apart from its own line about a remote command's exit code."""
    lines = [line for line in errors.strip().splitlines() if not line.startswith("command terminated with exit code")]
    return lines[-1] if lines else "it gave no reason."


class _NotYet(Exception):
    """Raised while a wait must go on. Its text says what for."""


def name_of(item: Manifest) -> str:
    return str(item["metadata"]["name"])


def running_pod(pods: list[Manifest]) -> str | None:
    """Returns the name of a pod that is running and is not being deleted."""
    running = [pod for pod in pods if pod["status"]["phase"] == "Running"]
    return next((name_of(pod) for pod in running if "deletionTimestamp" not in pod["metadata"]), None)


def wait_for_the_end(kubectl: Kubectl, parts: list[str]) -> None:
    """Waits for the Jobs of `parts` to end, or for a Job to fail that the rest cannot end without."""

    def look() -> list[str]:
        jobs = {job["metadata"]["labels"][ROLE_LABEL]: job for job in kubectl.get("jobs")}
        failed = [part for part, job in jobs.items() if _holds(job, "Failed") or _holds(job, "FailureTarget")]
        active = [part for part in parts if part in jobs and part not in failed and not _holds(jobs[part], "Complete")]
        # Training goes on without eval, or a further shard. Eval leaves by itself once the learners have.
        collectors = {part for part in jobs if part.startswith("collect")}
        has_no_collector = collectors and collectors.issubset(failed)
        is_stalled = has_no_collector or any(part == "replay-0" or part.startswith("train") for part in failed)
        if active and not is_stalled:
            names = ", ".join(name_of(jobs[part]) for part in active)
            raise _NotYet(f"{names} to end; --now takes what there is.{_why_held_up(kubectl)}")
        return [name_of(jobs[part]) for part in failed]

    for job in _until(look, math.inf):
        logs = kubectl.command_text("logs", f"job/{job}", "--all-containers", "--ignore-errors")
        warn(f"The Job {job} has failed, so the results may be partial. `{logs}` says why.")


def wait_for_files_pod(kubectl: Kubectl, part: str) -> str:
    """Waits for the pod that reads a part's volume, and returns its name."""

    def look() -> str:
        pods = kubectl.get("pods", f"{FILES_LABEL}={part}")
        running = running_pod(pods)
        if running:
            return running
        reasons = [_why_pending(kubectl, pod) for pod in pods if pod["status"]["phase"] == "Pending"]
        reason = reasons[0] if reasons else _why_no_pod(kubectl, part)
        raise _NotYet(f"a pod on the volume of {part}: {reason}.")

    return _until(look, _POD_SECONDS)


def _until(look: Callable[[], T], seconds: float) -> T:
    """Calls `look` until it returns. Says each new reason for the wait, and repeats an old one now and then."""
    started = answered = time.monotonic()
    reminder = WaitTimer(first=_REMINDER_SECONDS, every=_REMINDER_SECONDS)
    backoff = Backoff(longest=10.0)
    said = ""
    while True:
        try:
            return look()
        except _NotYet as not_yet:
            reason = str(not_yet)
            answered = time.monotonic()
        except KubectlError as error:
            if time.monotonic() > answered + _SILENCE_SECONDS:
                raise
            reason = f"the cluster: {error}"
        if time.monotonic() > started + seconds:
            raise RunError(f"Waited {seconds:.0f} s in vain for {reason} Put that right, and fetch again.")
        if reason != said or reminder.is_due():
            warn(f"Waiting for {reason}")
            said = reason
            reminder.restart()
        time.sleep(backoff.fail())


def _condition(item: Manifest, kind: str) -> Manifest:
    return next((one for one in item.get("status", {}).get("conditions") or [] if one["type"] == kind), {})


def _holds(item: Manifest, kind: str) -> bool:
    return _condition(item, kind).get("status") == "True"


def _why_held_up(kubectl: Kubectl) -> str:
    """Returns a space and a sentence about the first of the run's pods that is not at work, or else nothing."""
    pods = [pod for pod in kubectl.get("pods", f"!{FILES_LABEL}") if pod["status"]["phase"] in ("Pending", "Running")]
    for pod in pods:
        node = pod["spec"].get("nodeName")
        if node and "deletionTimestamp" in pod["metadata"]:
            remedy = kubectl.command_text("taint", "node", node, _DEAD_NODE)
            return f" {name_of(pod)} is terminating. If its node is dead and switched off, run `{remedy}`."
    for pod in pods:
        if pod["status"]["phase"] == "Pending":
            return f" {name_of(pod)} has not started: {_why_pending(kubectl, pod)}."
    return ""


def _why_pending(kubectl: Kubectl, pod: Manifest) -> str:
    """Returns the cluster's reason that a pod has not started."""
    states = [status["state"].get("waiting", {}) for status in pod["status"].get("containerStatuses", [])]
    messages = [one.get("message") for one in (_condition(pod, "PodScheduled"), *states)]
    if not any(messages):
        # Only events tell of a volume that cannot be attached, and not every user may list them.
        with contextlib.suppress(KubectlError):
            messages = [event.get("message") for event in reversed(kubectl.warnings(name_of(pod)))]
    plain = "its node is getting the volume and the image" if pod["spec"].get("nodeName") else "it has no node yet"
    return str(next(filter(None, messages), plain)).rstrip(".")


def _why_no_pod(kubectl: Kubectl, part: str) -> str:
    """Returns why a Deployment has made no pod. A quota or an admission policy may refuse one."""
    for deployment in kubectl.get("deployments"):
        if deployment["spec"]["selector"]["matchLabels"].get(FILES_LABEL) == part:
            return str(_condition(deployment, "ReplicaFailure").get("message", "it is being made")).rstrip(".")
    raise RunError(f"The run {kubectl.run} was deleted during the fetch.")


class Volumes:
    """Copies a run's volumes, each through a pod that has it mounted."""

    def __init__(self, kubectl: Kubectl) -> None:
        self._kubectl = kubectl
        self._scaled_up: list[str] = []
        found = kubectl.get("deployments", f"{ROLE_LABEL}=files")
        self._deployments = {one["spec"]["selector"]["matchLabels"][FILES_LABEL]: name_of(one) for one in found}
        if not found:
            runs = kubectl.command_text("get", "jobs", "--all-namespaces", "--selector=app.kubernetes.io/name=distrl")
            advice = f"Check --name, --namespace and --context: `{runs}` lists the runs."
            raise ConfigError(f"There is no run named {kubectl.run} here. {advice}")

    @property
    def parts(self) -> list[str]:
        """The roles that have results: the learners in their order, then the collectors that record, then eval."""
        return sorted(
            self._deployments, key=lambda part: (part == "eval", not part.startswith("train"), len(part), part)
        )

    def copy_to(self, folder: Path) -> list[Path]:
        """Copies each part's volume into a subfolder, and returns those."""
        with self._scaling_down():
            idle = [part for part in self.parts if not self._copy_from_role(part, folder / part)]
            self._scale_up(idle)
            for part in idle:
                pod = wait_for_files_pod(self._kubectl, part)
                self._copy(pod, _PACK, folder / part)
        return [folder / part for part in self.parts]

    def _copy_from_role(self, part: str, folder: Path) -> bool:
        """Copies through the role's own pod, and returns whether it could. While that runs, no other node can."""
        pod = running_pod(self._kubectl.get("pods", f"{ROLE_LABEL}={part}"))
        if pod is None:
            return False
        try:
            self._copy(pod, _PACK_LIVE, folder)
        except KubectlError as error:
            warn(f"{error} Its role may have just ended, so another pod is tried.")
            shutil.rmtree(folder)
            return False
        return True

    def _copy(self, pod: str, script: str, folder: Path) -> None:
        warn(f"Copying the volume of {folder.name} from {pod}.")
        folder.mkdir()
        with tempfile.TemporaryFile() as errors, self._kubectl.start_script(pod, script, errors) as process:
            assert process.stdout is not None
            try:
                left_out = unpack(process.stdout, folder)
                problem = "tar failed." if process.wait() else ""
            except BrokenArchive as error:
                problem = str(error)
            finally:
                process.kill()
            if problem:
                errors.seek(0)
                words = last_line(errors.read().decode(errors="replace"))
                raise KubectlError(f"The copy from {pod} failed: {problem} From kubectl: {words}")
        if left_out:
            warn(f"Left out, since they are not plain files: {', '.join(map(repr, left_out[:5]))}.")

    def _scale_up(self, parts: list[str]) -> None:
        # Noted first, since a call that fails or is interrupted may still have had its effect.
        self._scaled_up = [f"deployment/{self._deployments[part]}" for part in parts]
        if parts:
            self._kubectl.call("scale", *self._scaled_up, "--replicas=1")

    @contextlib.contextmanager
    def _scaling_down(self) -> Iterator[None]:
        """Scales the pods down at the end. One that stayed would keep its volume from a resumed role."""
        try:
            yield
        finally:
            arguments = ["scale", *self._scaled_up, "--replicas=0"]
            handlers = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
            try:
                if self._scaled_up:
                    self._kubectl.call(*arguments, shielded=True)
            except RunError as error:
                warn(f"{error} Run it again yourself, or those pods keep the run's volumes.")
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
