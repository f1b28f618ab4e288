"""Errors that end a role with a message and an exit code, and no traceback."""

import bdb
import difflib
import traceback
from collections.abc import Iterable

HOW_TO_DEBUG = (
    "A debugger cannot read from a role's process. Set Runtime.one_process, or pass --one_process, to run in yours."
)

# Which of distrl's extras brings each module.
_EXTRAS = {
    "ale_py": "atari",
    "cv2": "atari",
    "Box2D": "box2d",
    "envpool": "envpool",
    "mujoco": "mujoco",
    "gymnasium_robotics": "robotics",
    "h5py": "minari",
    "minari": "minari",
    "minigrid": "minigrid",
    "lbforaging": "multiagent",
    "mpe2": "multiagent",
    "pettingzoo": "multiagent",
    "pyarrow": "tables",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "tf2onnx": "onnx",
    "matplotlib": "plot",
    "mlflow": "mlflow",
    "optuna": "sweep",
    "wandb": "wandb",
    "prometheus_client": "prometheus",
    "pygame": "video",
    "PIL": "video",
    "imageio_ffmpeg": "video",
}


class RunError(Exception):
    """A run could not go on."""

    exit_code = 1


class ConfigError(RunError, ValueError):
    """Flags, config or env spaces are wrong. Starting again would not help."""

    exit_code = 2


class NeedsTensorFlow(ConfigError):
    """This process is of the light install, and was asked for something that only the engine has."""


class OtherSetup(ConfigError):
    """What a run's folder holds was made with other settings. `keys` are those that the message names."""

    def __init__(self, message: str, keys: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.keys = frozenset(keys)


class Diverged(RunError):
    """The loss or the weights blew up."""

    exit_code = 3


class Hung(RunError):
    """The main thread is stuck, so another one has to end the process. `stack` says where."""

    def __init__(self, message: str, stack: str) -> None:
        super().__init__(message)
        self.stack = stack


class NotSaved(RunError):
    """The last save failed. Starting again would only repeat the training since the save before."""

    supervised_exit_code = 74  # Tells a supervisor so. To everyone else it is 1.


class Interrupted(RunError):
    """A signal asked the process to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by signal {signal_number}.")
        self.exit_code = 128 + signal_number


class InAnotherProcess(Exception):
    """The traceback of an error there, as the cause of one here."""


def as_run_error(error: BaseException, where: str = "") -> RunError:
    """Returns an error as a `RunError`. One that is not distrl's own becomes the cause, and keeps its traceback."""
    if isinstance(error, RunError):
        return error
    if isinstance(error, bdb.BdbQuit):  # From pdb.set_trace(), which has found no input.
        return ConfigError(HOW_TO_DEBUG)
    reason = RunError(f"{where}{type(error).__name__}: {error}")
    reason.__cause__ = error
    return reason


def trace_of(error: BaseException | None) -> str:
    """Returns the traceback of an error as text, or nothing for None."""
    if isinstance(error, InAnotherProcess | None):
        return str(error or "")
    return "".join(traceback.format_exception(error))


def missing_module(user: str, error: BaseException) -> ConfigError:
    """Returns the error for a module that `user` needs, which names the extra of distrl's that has it.

    Gymnasium's own advice would overwrite the pygame that TF-Agents pins.
    """
    module = getattr(error, "name", None) or getattr(error.__cause__, "name", None)
    if extra := _EXTRAS.get(str(module).partition(".")[0]):
        fix = f"It is in distrl's {extra} extra: run pip install '.[{extra}]' in a checkout, or 'WHEEL[{extra}]'."
        return ConfigError(f"{user} needs {module}, which is not installed. {fix}")
    return ConfigError(f"{user} needs a module that is not installed or not on PYTHONPATH: {error}")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence, led by a space, that names the choice closest to `word`. It is empty if none is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[matches[0]]!r}?" if matches else ""
