"""`distrl k8s` and `distrl fetch`."""

import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from absl import flags as absl_flags

from distrl.cli import flags
from distrl.core.errors import ConfigError, Interrupted, RunError
from distrl.gateway import keys
from distrl.system.files import local_path
from distrl.system.process import stdout_to_stderr

_LONGEST_NAME = 40  # Pod names add a role and an index, and must fit in 63 characters.


def _k8s_flags(values: Any) -> None:
    absl_flags.DEFINE_string("image", None, "An image with the whole install of distrl. Required.", values)
    words = "An image with distrl and your env, for collectors, eval and a learner on torch. Default: --image."
    absl_flags.DEFINE_string("env_image", None, words, values)
    words = "The nodes that --env_image runs on: amd64, arm64, or any if it is built for both."
    absl_flags.DEFINE_enum("env_arch", "amd64", ["amd64", "arm64", "any"], words, values)
    absl_flags.DEFINE_string("name", None, "Starts every object's name. Default: from the last gin file.", values)
    flags.define_count(values, "num_collectors", 1, "Collector pods.", least=1, most=100_000)
    flags.define_count(values, "num_learners", 1, "Learner pods, which divide the policies.", least=1, most=1000)
    flags.define_count(values, "num_shards", 1, "Replay servers.", least=1, most=100)
    flags.define_count(values, "num_gpus", 0, "NVIDIA GPUs for each learner, or for each of its workers.")
    words = "Of each volume. If it is not given, a shard's is as large as its snapshots may need."
    absl_flags.DEFINE_string("volume_size", "10Gi", words, values)
    words = "Each replay server's memory request and limit, such as 8Gi. Default: a request that fits full tables."
    absl_flags.DEFINE_string("replay_memory", None, words, values)
    flags.key_flag(values)


def k8s_command(usage: str, arguments: list[str]) -> int:
    """Print the Kubernetes manifests of a run, for `kubectl apply -f -`."""
    values, _ = flags.parse(usage, arguments, flags.config_flags, _k8s_flags)
    _check_image("image", values.image)
    if values.env_image is not None:
        _check_image("env_image", values.env_image)
    elif values.env_arch != "amd64":
        raise ConfigError(f"--env_arch is {values.env_arch}, but --image runs only on amd64. Add an --env_image.")
    from distrl.launch.checks import warn
    from distrl.launch.kubernetes import config, manifests

    config.check_sizes(values.volume_size, values.replay_memory)
    name = _default_name(values.gin_file) if values.name is None else _checked_name(values.name)
    with stdout_to_stderr():
        gin_config, run_spec = config.checked_config(values.gin_file, flags.bindings(values), values.num_learners)
        replay_memory = config.replay_memory(run_spec, values.replay_memory)
        replay_volume = config.replay_volume(run_spec, values.volume_size, bool(values["volume_size"].present))
    run = manifests.Run(
        name=name,
        image=values.image,
        num_collectors=values.num_collectors,
        num_learners=values.num_learners,
        num_shards=values.num_shards,
        volume_size=values.volume_size,
        env_image=values.env_image,
        env_arch=None if values.env_arch == "any" else values.env_arch,
        replay_memory=replay_memory,
        limits_replay=values.replay_memory is not None,
        replay_volume_size=replay_volume,
        key=keys.current(),
        **config.fields_from(gin_config, run_spec, values.num_gpus),
    )
    if run.on_torch and not run.env_image:
        raise ConfigError(
            "This run trains on torch, which the whole install in --image cannot have. Add an --env_image that has "
            "it: docker build -f docker/env.Dockerfile --build-arg EXTRAS=torch ."
        )
    if run.on_torch and run.num_gpus > 1:
        raise ConfigError(
            f"Each learner is given {run.num_gpus} GPUs, but with torch each GPU has a pod of its own. "
            f"Pass --num_gpus=1, and set Runtime.learner_workers to {run.num_gpus * run.workers}."
        )
    if run.key:
        warn(f"these manifests hold your key, from {keys.VARIABLE} or --key_file, so keep them private.")
    print(manifests.to_yaml(manifests.manifests(run)), end="")
    return 0


def _check_image(flag: str, image: str | None) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w.:/@+-]*", image or "", re.ASCII):
        given = f"is {image!r}" if image else "is missing"
        raise ConfigError(f"--{flag} {given}. Name one that the cluster can pull, such as --{flag}=example.com/rl:1.")


def _default_name(gin_files: Sequence[str]) -> str:
    """Returns the last gin file's name, in a form that Kubernetes takes."""
    stem = Path(gin_files[-1]).stem.lower() if gin_files else ""
    words = re.sub(r"[^a-z0-9]+", "-", stem).strip("-")
    return (words if words[:1].isalpha() else f"run-{words}")[:_LONGEST_NAME].rstrip("-")


def _checked_name(given: str) -> str:
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", given) or len(given) > _LONGEST_NAME:
        rule = f"up to {_LONGEST_NAME} lower-case letters, digits and inner hyphens, starting with a letter"
        raise ConfigError(f"--name is {given!r}. Kubernetes needs {rule}, such as --name=ppo-2.")
    return given


def _fetch_flags(values: Any) -> None:
    absl_flags.DEFINE_string("name", None, "The run's --name in `distrl k8s`, such as ppo-cartpole. Required.", values)
    words = "A new or empty folder, or one that this run was fetched to before. Default: runs/<name>."
    absl_flags.DEFINE_string("out", None, words, values)
    absl_flags.DEFINE_bool("now", False, "Take what there is, without waiting for the run to end.", values)
    absl_flags.DEFINE_string("namespace", None, "The run's namespace. Default: kubectl's.", values)
    absl_flags.DEFINE_string("context", None, "The kubeconfig's context. Default: the current one.", values)


def fetch_command(usage: str, arguments: list[str]) -> int:
    """Copy the results of a run on Kubernetes into one folder, through kubectl, once it has ended."""
    values, _ = flags.parse(usage, arguments, _fetch_flags)
    if not values.name:
        raise ConfigError("--name is missing. Give what the run's Jobs start with, such as --name=ppo-cartpole.")
    name = _checked_name(values.name)
    from distrl.launch.kubernetes.results import Destination, merge
    from distrl.launch.kubernetes.volumes import STOP_SIGNALS, Kubectl, Volumes, wait_for_the_end

    out = local_path(values.out, "--out") if values.out else Path("runs") / name
    destination = Destination(out, name)
    options = [f"--{flag}={values[flag].value}" for flag in ("context", "namespace") if values[flag].value]
    kubectl = Kubectl(name, options)
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _interrupt)
    volumes = Volumes(kubectl)
    if not values.now:
        wait_for_the_end(kubectl, volumes.parts)
    with destination.staging() as staging:
        merged = staging / "merged"
        merge(volumes.copy_to(staging), merged)
        if not any(merged.iterdir()):
            raise RunError(
                f"The run {name} has written nothing. `{kubectl.command_text('get', 'pods')}` shows how far it is."
            )
        destination.take(merged)
    print(f"The results of {name} are in {out}.")
    return 0


def _interrupt(number: int, _frame: object) -> NoReturn:
    raise Interrupted(number)
