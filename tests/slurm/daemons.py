"""A real Slurm for tests: its own munged, slurmctld and slurmd, with all of their files in one folder."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import subprocess
import time

from tests.cluster import CHECKOUT, SCRIPTS, TIMEOUT
from tests.ports import free_ports

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
NODES = ("a", "b", "c")  # All on this host. The last has two GPUs, which are only names of devices.

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
ReturnToService=2
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def is_available():
    return os.getuid() == 0 and all(map(shutil.which, PROGRAMS))


class Slurm:
    """The daemons, which run inside a `with` block, and the commands that talk to them."""

    def __init__(self, folder):
        self.folder = folder
        others = {name: value for name, value in os.environ.items() if not re.match("SLURM|SBATCH|DISTRL_KEY", name)}
        self.environment = others | {"SLURM_CONF": str(folder / "slurm.conf"), "PYTHONPATH": str(CHECKOUT)}
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self._write_config()
            files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
            self._start(
                "munged", "--foreground", "--force", *(f"--{x}={self.folder}/munge.{y}" for x, y in files.items())
            )
            self.wait_until((self.folder / "munge.socket").exists, "munged")
            self._start("slurmctld", "-D")
            for node in NODES:
                self._start("slurmd", "-D", "-N", node)
            self.wait_until(lambda: self.call("sinfo", "-h", "-p", "usual", "-o", "%t", check=False) == "idle", "nodes")
            self._stack.callback(self.cancel_all)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def call(self, *command, check=True, **options):
        """Returns a command's output."""
        options = {"env": self.environment, "cwd": self.folder, "timeout": TIMEOUT, "text": True} | options
        result = subprocess.run(list(map(str, command)), capture_output=True, check=False, **options)
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip()

    def script(self, *flags):
        return self.call(SCRIPTS / "distrl", "slurm", *flags)

    def submit(self, script, *options):
        """Returns the job's id."""
        return self.call("sbatch", "--parsable", *options, input=script)

    def field(self, job, name):
        """Returns one of the values that `scontrol show job` has, for a heterogeneous job that of its first part."""
        return re.search(rf"\b{name}=(\S*)", self.call("scontrol", "show", "job", job))[1]

    def output(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def wait_for_the_end(self, job):
        """Returns the job's last state, and its script's exit code."""
        self.wait_until(lambda: not self.call("squeue", "-h", "-j", job), f"the end of job {job}")
        return self.field(job, "JobState"), int(self.field(job, "ExitCode").partition(":")[0])

    def cancel_all(self):
        """Cancels the jobs of this Slurm, and waits until their processes have gone."""
        if jobs := self.call("squeue", "-h", "-o", "%A").split():
            self.call("scancel", *jobs, check=False)
        self.wait_until(lambda: not self.call("squeue", "-h"), "an empty queue")

    def wait_until(self, condition, what):
        deadline = time.monotonic() + TIMEOUT
        while not (result := condition()):
            if time.monotonic() > deadline:
                paths = sorted([*self.folder.glob("*.out"), *self.folder.rglob("*.log")])
                logs = "\n".join(f"--- {path}\n{path.read_text(errors='replace')[-1500:]}" for path in paths)
                raise AssertionError(f"Gave up waiting for {what}.\n{logs}")
            time.sleep(0.2)
        return result

    def _write_config(self):
        port, *node_ports = free_ports(1 + len(NODES))
        host = socket.gethostname().partition(".")[0]
        nodes = [
            f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.{2 + index} Port={node_ports[index]} CPUs=8"
            for index, node in enumerate(NODES)
        ]
        nodes[-1] += " Gres=gpu:2"
        config = _CONFIG.format(host=host, port=port, folder=self.folder, nodes="\n".join(nodes))
        (self.folder / "slurm.conf").write_text(config)
        devices = (f"NodeName={NODES[-1]} Name=gpu File={file}\n" for file in ("/dev/null", "/dev/zero"))
        (self.folder / "gres.conf").write_text("".join(devices))
        (self.folder / "munge.key").touch(0o600)
        (self.folder / "munge.key").write_bytes(secrets.token_bytes(128))

    def _start(self, *command):
        with (self.folder / "daemons.log").open("a") as log:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.environment)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
