"""Makes small GIFs in memory, for TensorBoard. It needs Pillow, which TF-Agents and the `video` extra bring."""

import io
from collections.abc import Callable, Iterable

import numpy as np

from distrl.core.errors import missing_module

CLIP_FRAMES = 200
CLIP_SIDE = 320


class Clip:
    """A small GIF of an episode of any length. Whenever it is full, it drops every other frame."""

    def __init__(self) -> None:
        try:
            import PIL  # noqa: F401
        except ImportError as error:
            raise missing_module("Runtime.video_period", error) from None
        self.frames: list[np.ndarray] = []
        self._offered = 0
        self._stride = 1

    def offer(self, render: Callable[[], np.ndarray]) -> None:
        """Takes the frame of one step, if it needs it. Only then does it call `render`."""
        if self._offered % self._stride == 0:
            if len(self.frames) == CLIP_FRAMES:
                self.frames = self.frames[::2]
                self._stride *= 2
            frame = render()
            scale = min(1.0, CLIP_SIDE / max(frame.shape))
            shape = self.frames[0].shape if self.frames else tuple(max(1, round(n * scale)) for n in frame.shape[:2])
            self.frames.append(resized(frame, shape))
        self._offered += 1

    def gif(self, fps: float) -> bytes:
        """Returns the GIF, at about the speed of an env with `fps` steps a second."""
        milliseconds = np.clip(1000 * self._stride / fps, 20, max(100, 1000 / fps))
        return as_gif(self.frames, int(milliseconds))


def as_gif(frames: Iterable[np.ndarray], milliseconds: int) -> bytes:
    """Returns a looping GIF that shows each frame for `milliseconds`."""
    from PIL import Image

    first, *rest = map(Image.fromarray, frames)
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)
    return file.getvalue()


def resized(frame: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns an image with the height and width of `shape`."""
    if frame.shape[:2] == shape[:2]:
        return frame
    from PIL import Image

    return np.asarray(Image.fromarray(frame).resize((shape[1], shape[0]), Image.Resampling.BOX))
