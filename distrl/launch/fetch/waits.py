"""What a fetch waits for, and the cluster's reasons for each wait."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import TypeVar

from distrl.core.errors import RunError
from distrl.launch.fetch.kubectl import Kubectl, KubectlError
from distrl.launch.manifests import FILES_LABEL, ROLE_LABEL, Manifest

Say = Callable[[str], None]
T = TypeVar("T")

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.25, 10.0
_REMINDER_SECONDS = 300.0
_SILENCE_SECONDS = 300.0  # For a cluster that has stopped answering.
_POD_SECONDS = 900.0  # For a node, a volume and an image.
_DEAD_NODE = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"


class _NotYet(Exception):
    """Its text says why."""


def name_of(item: Manifest) -> str:
    return str(item["metadata"]["name"])


def running_pod(pods: list[Manifest]) -> str | None:
    running = [pod for pod in pods if pod["status"]["phase"] == "Running"]
    return next((name_of(pod) for pod in running if "deletionTimestamp" not in pod["metadata"]), None)


def wait_for_the_end(kubectl: Kubectl, parts: list[str], say: Say) -> None:
    """Returns early if a Job has failed that the rest cannot end without."""

    def look() -> list[str]:
        jobs = {job["metadata"]["labels"][ROLE_LABEL]: job for job in kubectl.get("jobs")}
        failed = [part for part, job in jobs.items() if _holds(job, "Failed") or _holds(job, "FailureTarget")]
        active = [part for part in parts if part in jobs and part not in failed and not _holds(jobs[part], "Complete")]
        # Training goes on without eval, or a further shard. Eval leaves by itself once the learners have.
        collectors = {part for part in jobs if part.startswith("collect")}
        stalling = [part for part in failed if part == "replay-0" or part.startswith("train")]
        if active and not stalling and not (collectors and collectors.issubset(failed)):
            names = ", ".join(name_of(jobs[part]) for part in active)
            raise _NotYet(f"{names} to end; --now takes what there is.{_held_up(kubectl)}")
        return [name_of(jobs[part]) for part in failed]

    for job in _until(look, math.inf, say):
        logs = kubectl.text("logs", f"job/{job}", "--all-containers", "--ignore-errors")
        say(f"The Job {job} has failed, so the results may be partial. `{logs}` says why.")


def wait_for_files_pod(kubectl: Kubectl, part: str, say: Say) -> str:
    def look() -> str:
        pods = kubectl.get("pods", f"{FILES_LABEL}={part}")
        running = running_pod(pods)
        if running:
            return running
        reasons = [_why_pending(kubectl, pod) for pod in pods if pod["status"]["phase"] == "Pending"]
        reason = reasons[0] if reasons else _why_no_pod(kubectl, part)
        raise _NotYet(f"a pod on the volume of {part}: {reason}.")

    return _until(look, _POD_SECONDS, say)


def _until(look: Callable[[], T], seconds: float, say: Say) -> T:
    """Says each new reason for the wait, and an old one now and then."""
    started = answered = said_at = time.monotonic()
    said, pause = "", _FIRST_POLL_SECONDS
    while True:
        try:
            return look()
        except _NotYet as not_yet:
            reason, answered = str(not_yet), time.monotonic()
        except KubectlError as error:
            if time.monotonic() > answered + _SILENCE_SECONDS:
                raise
            reason = f"the cluster: {error}"
        if time.monotonic() > started + seconds:
            raise RunError(f"Waited {seconds:.0f} s in vain for {reason} Put that right, and fetch again.")
        if reason != said or time.monotonic() > said_at + _REMINDER_SECONDS:
            say(f"Waiting for {reason}")
            said, said_at = reason, time.monotonic()
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)


def _condition(item: Manifest, kind: str) -> Manifest:
    return next((one for one in item.get("status", {}).get("conditions") or [] if one["type"] == kind), {})


def _holds(item: Manifest, kind: str) -> bool:
    return _condition(item, kind).get("status") == "True"


def _held_up(kubectl: Kubectl) -> str:
    """A sentence, led by a space, about the first of the run's pods that is not at work. Empty if all are."""
    pods = [pod for pod in kubectl.get("pods", f"!{FILES_LABEL}") if pod["status"]["phase"] in ("Pending", "Running")]
    for pod in pods:
        node = pod["spec"].get("nodeName")
        if node and "deletionTimestamp" in pod["metadata"]:
            remedy = kubectl.text("taint", "node", node, _DEAD_NODE)
            return f" {name_of(pod)} is terminating. If its node is dead and switched off, run `{remedy}`."
    for pod in pods:
        if pod["status"]["phase"] == "Pending":
            return f" {name_of(pod)} has not started: {_why_pending(kubectl, pod)}."
    return ""


def _why_pending(kubectl: Kubectl, pod: Manifest) -> str:
    states = [status["state"].get("waiting", {}) for status in pod["status"].get("containerStatuses", [])]
    messages = [one.get("message") for one in (_condition(pod, "PodScheduled"), *states)]
    if not any(messages):
        # Only events tell of a volume that cannot be attached, and not every user may list them.
        with contextlib.suppress(KubectlError):
            messages = [event.get("message") for event in reversed(kubectl.warnings(name_of(pod)))]
    plain = "its node is getting the volume and the image" if pod["spec"].get("nodeName") else "it has no node yet"
    return str(next(filter(None, messages), plain)).rstrip(".")


def _why_no_pod(kubectl: Kubectl, part: str) -> str:
    """A quota or an admission policy may refuse it."""
    for deployment in kubectl.get("deployments"):
        if deployment["spec"]["selector"]["matchLabels"].get(FILES_LABEL) == part:
            return str(_condition(deployment, "ReplicaFailure").get("message", "it is being made")).rstrip(".")
    raise RunError(f"The run {kubectl.run} was deleted during the fetch.")
