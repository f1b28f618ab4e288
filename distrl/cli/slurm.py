"""`distrl slurm`, and the program that its batch script runs on each node."""

import os
import sys
from pathlib import Path
from typing import Any

from absl import flags as absl_flags

from distrl.cli import environment, flags
from distrl.core.errors import ConfigError, Interrupted, as_run_error, trace_of
from distrl.system.files import local_path, root_dir
from distrl.system.process import say, stdout_to_stderr
from distrl.system.stop import Stop


def _count_flags(values: Any) -> None:
    flags.define_count(values, "num_collectors", 1, "Collector processes.", least=1, most=10_000)
    flags.define_count(values, "num_learners", 1, "Learner processes, which divide the policies.", least=1, most=1000)
    flags.define_count(values, "num_shards", 1, "Replay servers.", least=1, most=100)


def _job_flags(values: Any) -> None:
    absl_flags.DEFINE_string("name", None, "The job's name. Default: that of the last gin file.", values)
    words = "The folder for results, which every node must share. Default: runs/<name>."
    absl_flags.DEFINE_string("root_dir", None, words, values)
    flags.define_count(values, "num_nodes", 1, "Nodes to spread the roles over.", least=1, most=1000)
    flags.define_count(values, "num_gpus", 0, "NVIDIA GPUs for each learner, or for each of its workers.")
    words = "The time limit, such as 12:00:00, at which the run saves and is requeued. Default: the partition's."
    absl_flags.DEFINE_string("time", None, words, values)
    words = "A file with the run's key, which the job reads as it starts. Default: sbatch's DISTRL_KEY, or a new key."
    absl_flags.DEFINE_string("key_file", None, words, values)


def slurm_command(usage: str, arguments: list[str]) -> int:
    """Print the batch script of a run on Slurm, for `sbatch`."""
    values, _ = flags.parse(usage, arguments, flags.config_flags, _count_flags, _job_flags)
    name = root_dir(None, values.gin_file).name if values.name is None else values.name
    if not name.isprintable() or "/" in name or not name.strip(". "):
        raise ConfigError(f"--name is {name!r}, but must be one line that can name a folder, such as --name=ppo-2.")
    root = local_path(values.root_dir, "--root_dir") if values.root_dir else Path("runs") / name
    key_file = Path(values.key_file).expanduser() if values.key_file else None
    from distrl.config.earlier_defaults import with_earlier_defaults
    from distrl.engine import python as engine
    from distrl.launch.checks import check_env, warn
    from distrl.launch.slurm.job import Job, script
    from distrl.launch.start import read_setup

    with stdout_to_stderr():
        gpus = [f"Runtime.learner_gpus = {values.num_gpus}"] if values.num_gpus else []
        setup = with_earlier_defaults(read_setup(values.gin_file, [*flags.bindings(values), *gpus]), root)
        if setup.runtime.one_process:
            raise ConfigError(
                "Runtime.one_process is set, and this job has a process for each role. Set it to False, or submit the "
                "run itself: sbatch --wrap='distrl run ...'"
            )
        each = setup.runtime.learner_gpus or 0
        if setup.backend == "torch" and each > 1:
            raise ConfigError(
                f"Each learner is given {each} GPUs, but with torch each has a process of its own. "
                f"Pass --num_gpus=1, and set Runtime.learner_workers to {each * setup.runtime.learner_workers}."
            )
        job = Job(setup, values.num_collectors, values.num_learners, values.num_shards, values.num_nodes)
        text = script(job, name, root, values.time, key_file)
        check_env(setup.config, values.num_learners, until="the job starts")
    if not engine.find():
        warn("the job will first build the engine. If its nodes have no network, run `distrl engine install` here.")
    sys.stdout.buffer.write(os.fsencode(text))  # A path may be in no encoding.
    return 0


def _node_flags(values: Any) -> None:
    absl_flags.DEFINE_string(
        "shared_dir", None, "A new folder that holds config.gin, and that all nodes share.", values
    )


def _run_node() -> None:
    """Runs one node of a job, and exits with the code that the batch script goes by."""
    signals = Stop()
    signals.on_signals()  # Before the slow imports.
    environment.prepare("distrl")
    usage = "Usage: python -m distrl.cli.slurm [flags]\n\nThe script of `distrl slurm` runs this on each node."
    try:
        values, _ = flags.parse(usage, sys.argv[1:], _count_flags, flags.required_root_flag, _node_flags)
        from distrl.launch.slurm.node import run_node

        counts = (values.num_collectors, values.num_learners, values.num_shards)
        run_node(flags.required_root_dir(values), Path(values.shared_dir), signals, *counts)
    except Exception as error:
        reason = as_run_error(error)
        if not isinstance(reason, Interrupted):
            say(f"{trace_of(reason.__cause__).rstrip()}\ndistrl: {reason}".lstrip())
        sys.exit(reason.exit_code)


if __name__ == "__main__":
    _run_node()
