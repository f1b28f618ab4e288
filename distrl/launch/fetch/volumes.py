"""Copies a run's volumes, each through a pod that has it mounted."""

import contextlib
import shutil
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

from distrl.core.errors import ConfigError, RunError
from distrl.launch.fetch import archive, waits
from distrl.launch.fetch.kubectl import Kubectl, KubectlError, last_line
from distrl.launch.manifests import FILES_LABEL, ROLE_LABEL, ROOT

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A role that never started has made no folder.
# Recordings' counts go first. One that was read after its growing file could exceed what was copied of that.
_TAR = "find . -name '*.tfrecord.json' | tar -cf - --files-from=- --exclude='*.tfrecord.json' ."
_PACK = f"if [ -d {ROOT} ]; then (cd {ROOT} && {_TAR}); else head -c 1024 /dev/zero; fi"
_PACK_LIVE = f"{_PACK} || [ $? -eq 1 ]"  # To tar, 1 is a file that changed as it was read.


class Volumes:
    def __init__(self, kubectl: Kubectl, say: waits.Say) -> None:
        self._kubectl = kubectl
        self._say = say
        self._scaled_up: list[str] = []
        found = kubectl.get("deployments", f"{ROLE_LABEL}=files")
        self._deployments = {one["spec"]["selector"]["matchLabels"][FILES_LABEL]: waits.name_of(one) for one in found}
        if not found:
            runs = kubectl.text("get", "jobs", "--all-namespaces", "--selector=app.kubernetes.io/name=distrl")
            advice = f"Check --name, --namespace and --context: `{runs}` lists the runs."
            raise ConfigError(f"There is no run named {kubectl.run} here. {advice}")

    @property
    def parts(self) -> list[str]:
        """The learners in their order, then the collectors that record, then eval."""
        return sorted(
            self._deployments, key=lambda part: (part == "eval", not part.startswith("train"), len(part), part)
        )

    def copy_to(self, folder: Path) -> list[Path]:
        """Returns a folder for each part."""
        with self._scaling_down():
            idle = [part for part in self.parts if not self._copy_from_role(part, folder / part)]
            self._scale_up(idle)
            for part in idle:
                pod = waits.wait_for_files_pod(self._kubectl, part, self._say)
                self._copy(pod, _PACK, folder / part)
        return [folder / part for part in self.parts]

    def _copy_from_role(self, part: str, folder: Path) -> bool:
        """While a role runs, no other node can mount its volume."""
        pod = waits.running_pod(self._kubectl.get("pods", f"{ROLE_LABEL}={part}"))
        if pod is None:
            return False
        try:
            self._copy(pod, _PACK_LIVE, folder)
        except KubectlError as error:
            self._say(f"{error} Its role may have just ended, so another pod is tried.")
            shutil.rmtree(folder)
            return False
        return True

    def _copy(self, pod: str, script: str, folder: Path) -> None:
        self._say(f"Copying the volume of {folder.name} from {pod}.")
        folder.mkdir()
        with tempfile.TemporaryFile() as errors, self._kubectl.start_script(pod, script, errors) as process:
            assert process.stdout is not None
            try:
                left_out = archive.unpack(process.stdout, folder)
                problem = "tar failed." if process.wait() else ""
            except archive.BrokenArchive as error:
                problem = str(error)
            finally:
                process.kill()
            if problem:
                errors.seek(0)
                words = last_line(errors.read().decode(errors="replace"))
                raise KubectlError(f"The copy from {pod} failed: {problem} From kubectl: {words}")
        if left_out:
            self._say(f"Left out, since they are not plain files: {', '.join(map(repr, left_out[:5]))}.")

    def _scale_up(self, parts: list[str]) -> None:
        # Noted first, since a call that fails or is interrupted may still have had its effect.
        self._scaled_up = [f"deployment/{self._deployments[part]}" for part in parts]
        if parts:
            self._kubectl.call("scale", *self._scaled_up, "--replicas=1")

    @contextlib.contextmanager
    def _scaling_down(self) -> Iterator[None]:
        """A pod that stayed would keep its volume from a resumed role on another node."""
        try:
            yield
        finally:
            arguments = ["scale", *self._scaled_up, "--replicas=0"]
            handlers = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
            try:
                if self._scaled_up:
                    self._kubectl.call(*arguments, shielded=True)
            except RunError as error:
                self._say(f"{error} Run it again yourself, or those pods keep the run's volumes.")
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
