"""Imports TensorFlow and torch on first use, if this install has them.

Each costs a process seconds and hundreds of MB, and roles that act with distrl's own networks need neither.
"""

import contextlib
import functools
import gc
import importlib.util
import io
import os
import sys
from typing import Any

from distrl.core.errors import ConfigError, NeedsTensorFlow

# TensorFlow imports these if it can: Keras ahead of its first use, and the others for parts that no role runs.
_OPTIONAL = ("keras.src.optimizers", "scipy", "h5py", "jax")

_role_threads = 0  # For each operation. It stays 0 in a process that is no role.
_hides_gpus = False  # Whether TensorFlow has yet to be told to use no GPU.
_tensorflow_pid: int | None = None  # The first process that forked after importing it.


@functools.cache
def is_whole_install() -> bool:
    """Returns whether TensorFlow, Reverb and TF-Agents are all installed.

    Otherwise the install is light, and any TensorFlow in it is the user's own, of a version that distrl cannot use.
    """
    return all(name in sys.modules or importlib.util.find_spec(name) for name in ("tensorflow", "reverb", "tf_agents"))


def is_forked_from_tensorflow() -> bool:
    """Returns whether this process is a fork of one that had TensorFlow. An operation would then hang."""
    return _tensorflow_pid not in (None, os.getpid())


def _note_tensorflow() -> None:
    global _tensorflow_pid  # noqa: PLW0603
    if "tensorflow" in sys.modules and not _role_threads:
        _tensorflow_pid = _tensorflow_pid or os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_tensorflow)


def set_role_threads(intra_op: int, inter_op: int) -> None:
    """Sets a role's thread counts. Those that stand when TensorFlow runs its first operation hold for good."""
    global _role_threads  # noqa: PLW0603
    _role_threads = intra_op
    os.environ.update(TF_NUM_INTRAOP_THREADS=str(intra_op), TF_NUM_INTEROP_THREADS=str(inter_op))
    apply_role_threads()


def keep_tensorflow_on_cpu() -> None:
    """Hides the GPUs from distrl's TensorFlow, once that is imported, and from nothing else in this process."""
    global _hides_gpus  # noqa: PLW0603
    _hides_gpus = not (is_whole_install() and "tensorflow" in sys.modules)
    if not _hides_gpus:
        with contextlib.suppress(RuntimeError):  # The user's own code has run it already.
            tf.config.set_visible_devices([], "GPU")


def apply_role_threads() -> None:
    """Gives torch the role's thread count, if this is a role that has imported it."""
    if _role_threads and "torch" in sys.modules:
        torch.set_num_threads(_role_threads)


def has_torch() -> bool:
    """Returns whether torch is installed. It imports nothing."""
    return "torch" in sys.modules or bool(importlib.util.find_spec("torch"))


def require_torch() -> None:
    """Raises `ConfigError` unless torch is installed. It imports nothing."""
    if not has_torch():
        fix = "Run: pip install torch"
        if sys.prefix == "/opt/distrl":  # In the image of docker/Dockerfile.
            fix = "With Compose, add -f docker/torch.yml. With `distrl k8s`, set Runtime.backend to 'torch'."
        elif is_whole_install():
            fix = "TF-Agents here pins a package against it, so make a new venv, and run in a checkout: "
            fix += "DISTRL_LIGHT=1 pip install --no-cache-dir '.[torch]'"
        raise ConfigError(f"This needs torch, which {sys.executable} does not have. {fix}")


def import_tf_agents(module: str) -> Any:
    """Imports `tf_agents.<module>` without the notice that the old gym package prints."""
    tf.nest  # noqa: B018 - imports TensorFlow first, since TF-Agents would import it the slow way.
    with contextlib.redirect_stderr(io.StringIO()):
        return importlib.import_module(f"tf_agents.{module}")


def _import_quickly() -> None:
    """Imports TensorFlow without its optional modules, in two thirds of the time. They can be imported later."""
    held_back = [name for name in _OPTIONAL if name not in sys.modules]
    sys.modules.update(dict.fromkeys(held_back))  # type: ignore[arg-type]
    # The import makes a million objects that never die, and the garbage collector would keep walking them.
    gc.disable()
    try:
        importlib.import_module("tensorflow")
    finally:
        for name in held_back:
            del sys.modules[name]
        gc.freeze()
        gc.enable()


class _LazyTensorFlow:
    """Stands for the module `tensorflow`, and imports it when an attribute is first read."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if not is_whole_install():
            raise NeedsTensorFlow(
                "This call needs TensorFlow in this process, and distrl's light install has none. If it defines a "
                "network, move it into the function that builds that, which runs in the engine. Anything else, such as "
                "load_recording, needs a whole install, on Python 3.10 or 3.11."
            )
        # Otherwise the first process to use a GPU takes all of its memory.
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        if _role_threads and "tensorflow" not in sys.modules:
            _import_quickly()
        if _hides_gpus:
            keep_tensorflow_on_cpu()
        return getattr(importlib.import_module("tensorflow"), name)


class _LazyTorch:
    """Stands for the module `torch`, and imports it when an attribute is first read."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        require_torch()
        return getattr(importlib.import_module("torch"), name)


tf: Any = _LazyTensorFlow()  # TensorFlow, imported on first use.
torch: Any = _LazyTorch()
