"""One eval env that renders to arrays, with no display."""

import contextlib
import dataclasses
import os
import warnings
from typing import Any

import gymnasium
import numpy as np

from distrl.core.errors import ConfigError, missing_module
from distrl.core.experiment import Experiment
from distrl.envs.external import External
from distrl.envs.make import batch_of, make_wrapped
from distrl.envs.slots import Slot
from distrl.envs.wrappers.layers import declared_limit, is_vector
from distrl.system import env_progress

_MODE = "rgb_array"
_HEADLESS = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "MUJOCO_GL": "egl"}
_USUAL_FPS = 30


class Camera:
    """One env that renders. `envs` is a batch of it, and `frame` shows it.

    The constructor raises `ConfigError` if the env cannot render.
    """

    def __init__(self, experiment: Experiment, index: int = 0) -> None:
        for variable, value in _HEADLESS.items():
            os.environ.setdefault(variable, value)
        self._name = f"The env {experiment.env!r}" if isinstance(experiment.env, str) else "The env"
        with env_progress.during("its constructor"):
            self._env = _make_rendering(experiment, Slot("eval", index))
        if is_vector(self._env) or isinstance(self._env, External):
            raise self._refusal("it is a batch of envs")
        self.envs = batch_of([self._env], experiment)
        self.envs.declared_limit = declared_limit(self._env)
        metadata = getattr(self._env, "metadata", None) or {}
        self.fps = float(metadata.get("render_fps") or _USUAL_FPS)
        try:
            # To call render() on such an env would open a window.
            if (modes := metadata.get("render_modes")) and _MODE not in modes:
                raise self._refusal(f"its render modes are {list(modes)}")
            self.envs.reset([0])
            self.frame()
        except Exception:
            self.close()
            raise

    def frame(self) -> np.ndarray:
        """Returns the env's present image, as bytes `[height, width, 3]`."""
        try:
            with env_progress.during(env_progress.STEP):
                image = self._env.render()
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            raise missing_module("Rendering", error) from None
        except Exception as error:
            cause = f"render() raised {type(error).__name__} {error}".splitlines()[0].rstrip(". ")
            if hasattr(getattr(self._env, "unwrapped", None), "mujoco_renderer"):
                fix = f"MUJOCO_GL is {os.environ['MUJOCO_GL']}: install its library (libegl1 for egl), or set another."
                raise ConfigError(f"{self._name} cannot render: {cause}. {fix}") from None
            raise self._refusal(cause) from None
        shape = np.shape(image) if isinstance(image, np.ndarray) else ()
        if len(shape) not in (2, 3) or shape[2:] not in ((), (1,), (3,), (4,)) or 0 in shape:
            raise self._refusal(f"render() returned {f'the shape {shape}' if shape else type(image).__name__}")
        if image.dtype != np.uint8:
            is_fraction = image.dtype.kind in "fb" and image.max() <= 1
            image = (image * (255 if is_fraction else 1)).clip(0, 255).astype(np.uint8)
        # A copy, since an env may draw the next frame into the same array.
        return np.array(np.broadcast_to(np.atleast_3d(image)[..., :3], (*shape[:2], 3)), order="C")

    def close(self) -> None:
        with contextlib.suppress(Exception):  # A renderer that failed to start often fails to stop too.
            self.envs.close()

    def _refusal(self, cause: str) -> ConfigError:
        fix = f"For a video, it must take render_mode={_MODE!r} and return an image from render()."
        return ConfigError(f"{self._name} cannot render: {cause}. {fix}")


def _make_rendering(experiment: Experiment, slot: Slot) -> Any:
    """Makes the env with a `render_mode`, if its factory takes one."""
    arguments = (experiment.env_arguments or {}) | {"render_mode": _MODE}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Gymnasium warns of a mode that the env lacks, and `Camera` says so better.
        try:
            return make_wrapped(dataclasses.replace(experiment, env_arguments=arguments), slot)
        except ConfigError:  # A factory may take no render_mode, and set one itself.
            return make_wrapped(experiment, slot)
