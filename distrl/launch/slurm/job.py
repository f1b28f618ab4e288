"""Places a run's roles on the nodes of a Slurm job, and renders the batch script that asks for those nodes."""

import dataclasses
import functools
import re
import shlex
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from distrl.config.build import RunSettings
from distrl.core.errors import ConfigError
from distrl.launch.plan import LOOPBACK, Address, Counts, PlannedRole, plan

_LEARNER_CORES = 2  # Unless Runtime.learner_threads is set.
_MOST_WORKER_CORES = 4  # Unless Runtime.env_workers is set.
_WARNING_SECONDS = 120  # Before the time limit, at which the roles save.
_NEW_KEY = 'DISTRL_KEY=${DISTRL_KEY:-$("$python" -m distrl.cli.main key)}\nexport DISTRL_KEY'

_SCRIPT = """\
#!/bin/bash
{requests}

# The roles on each node:
{roles}

set -euo pipefail
cd {folder}
python={python}
root={root}

# The nodes read the config from this folder, and tell each other their addresses through it.
mkdir -p "$root"
shared=$(mktemp -d "$root/.slurm-XXXXXX")
cat >"$shared/config.gin" <<'END-OF-CONFIG'
{config}END-OF-CONFIG

{key}

# At scancel, stay until the roles have saved.
trap : TERM
code=0
{srun} --export=ALL --cpu-bind=none --kill-on-bad-exit=0 --wait=600 --quiet \\
  "$python" -m distrl.cli.slurm --root_dir="$root" --shared_dir="$shared" \\
  --num_collectors={collectors} --num_learners={learners} --num_shards={shards} || code=$?
rm -rf "$shared"

# 143 is SIGTERM. If the job still runs, that was the warning of its time limit or of its preemption.
if ((code == 143)) && [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING* ]]; then
  echo "Requeueing job $SLURM_JOB_ID."
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
"""


@dataclasses.dataclass(frozen=True)
class Job:
    """A run on Slurm. The command that prints its script and each of its nodes make one, and so agree on the plan."""

    setup: RunSettings
    num_collectors: int
    num_learners: int
    num_shards: int
    num_nodes: int

    @property
    def counts(self) -> Counts:
        return Counts(
            collectors=0 if self.setup.experiment.is_offline else self.num_collectors,
            learners=self.num_learners,
            shards=self.num_shards,
            workers=self.setup.runtime.learner_workers,
            env_hosts=self.setup.runtime.env_hosts,
            has_eval=self.setup.experiment.has_eval,
            repeatable=self.setup.runtime.repeatable,
        )

    @functools.cached_property
    def nodes(self) -> list[list[PlannedRole]]:
        """The roles on each node, without their real addresses.

        The first node has the first server, the learners and eval. Any other role goes where the fewest cores are
        taken, and not beside learners with GPUs if there is another node.
        """
        nodes: list[list[PlannedRole]] = [[] for _ in range(self.num_nodes)]
        others: list[PlannedRole] = []
        for role in plan(self.counts, lambda _: Address(LOOPBACK, 0)):
            is_on_first = role.kind in ("train", "eval") or (role.kind, role.index) == ("replay", 0)
            (nodes[0] if is_on_first else others).append(role)
        candidates = nodes[1:] if self.setup.runtime.learner_gpus and self.num_nodes > 1 else nodes
        for role in others:
            min(candidates, key=self.cores).append(role)
        return nodes

    def cores(self, roles: Sequence[PlannedRole]) -> int:
        """Returns how many cores to request for these roles."""
        experiment, runtime = self.setup[:2]
        has_workers = experiment.vectorization == "subprocess"
        for_envs = (runtime.env_workers or min(experiment.num_envs, _MOST_WORKER_CORES)) if has_workers else 1
        by_kind = {
            "train": runtime.learner_threads or _LEARNER_CORES,
            "env" if runtime.env_hosts else "collect": for_envs,
        }
        return sum(by_kind.get(role.kind, 1) for role in roles)

    def gpus(self, roles: Sequence[PlannedRole]) -> int:
        """Returns how many GPUs to request for these roles."""
        runtime = self.setup.runtime
        by_kind = {"train": runtime.learner_gpus or 0, "collect": int(runtime.inference_device == "gpu")}
        return sum(by_kind.get(role.kind, 0) for role in roles)

    def share_gpus(self, roles: Sequence[PlannedRole], devices: Sequence[str]) -> dict[str, list[str]]:
        """Returns which of a node's `devices` each of its roles sees. Those that ask for none see what is left over.

        A learner's workers see all of that learner's, and each takes its own from them.
        """
        workers = self.counts.workers
        groups: dict[tuple[str, int], list[PlannedRole]] = {}
        for role in roles:
            groups.setdefault((role.kind, role.index // (workers if role.kind == "train" else 1)), []).append(role)
        left = list(devices)
        shares: dict[str, list[str]] = {}
        for group in groups.values():
            if count := self.gpus(group):
                shares |= {role.name: left[:count] for role in group}
                left = left[count:]
        return {role.name: shares.get(role.name, left) for role in roles}


def script(job: Job, name: str, root: Path, time: str | None, key_file: Path | None) -> str:
    """Returns the job's batch script, which uses this Python and this working folder."""
    if idle := sum(not roles for roles in job.nodes):
        raise ConfigError(
            f"--num_nodes is {job.num_nodes}, but this run has roles for only {job.num_nodes - idle}. "
            "Lower it, or raise --num_collectors."
        )
    # A heterogeneous job lets the other nodes do without the learners' GPUs.
    is_heterogeneous = job.num_nodes > 1 and job.gpus(job.nodes[0]) > 0
    first, *others = [job.nodes[:1], job.nodes[1:]] if is_heterogeneous else [job.nodes]
    warning = _WARNING_SECONDS if time is None else min(_WARNING_SECONDS, _seconds(time) // 4)
    quoted_name = re.sub(r"""["\\]""", r"\\\g<0>", name)  # sbatch has quoting rules of its own.
    requests = [f'--job-name="{quoted_name}"', *([f"--time={time}"] if time else [])]
    requests += [f"--signal=TERM@{warning}", "--requeue", "--open-mode=append", *_resources(job, first)]
    for group in others:
        requests += ["hetjob", *_resources(job, group)]
    key = f"unset DISTRL_KEY\nexport DISTRL_KEY_FILE={shlex.quote(str(key_file.absolute()))}" if key_file else _NEW_KEY
    return _SCRIPT.format(
        requests="\n".join(f"#SBATCH {request}" for request in requests),
        roles="\n".join(_comment(index, roles) for index, roles in enumerate(job.nodes)),
        folder=shlex.quote(str(Path.cwd())),
        python=shlex.quote(sys.executable),
        root=shlex.quote(str(root.absolute())),
        config=job.setup.config.text(),
        key=key,
        # Otherwise the nodes without GPUs would inherit the first one's numbers.
        srun="CUDA_VISIBLE_DEVICES='' srun --het-group=0,1" if is_heterogeneous else "srun",
        collectors=job.num_collectors,
        learners=job.num_learners,
        shards=job.num_shards,
    )


def _resources(job: Job, nodes: Sequence[Sequence[PlannedRole]]) -> list[str]:
    """Returns the options of sbatch for a group of equal nodes, each of which fits the largest set of roles."""
    options = [f"--nodes={len(nodes)}", "--ntasks-per-node=1", f"--cpus-per-task={max(map(job.cores, nodes))}"]
    if gpus := max(map(job.gpus, nodes)):
        options.append(f"--gres=gpu:{gpus}")
    return options


def _comment(index: int, roles: Sequence[PlannedRole]) -> str:
    names = " ".join(role.name for role in roles)
    return textwrap.fill(
        names, 120, initial_indent=f"#   {index}: ", subsequent_indent="#      ", break_on_hyphens=False
    )


def _seconds(time: str) -> int:
    """Parses a time limit in any of Slurm's forms, and refuses one under a minute."""
    seconds = 0
    if re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time, re.ASCII):
        parts = [int(part) for part in re.split("[-:]", time)]
        units = (86400, 3600, 60, 1) if "-" in time else (3600, 60, 1) if len(parts) == 3 else (60, 1)
        seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    if seconds < 60:
        raise ConfigError(f"--time is {time!r}. Give a minute or more, as sbatch takes it: 90, 12:00:00 or 2-00:00:00.")
    return seconds
