"""Encodes frames: a stream into a file, or a small clip in memory. Both need the `video` extra."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from distrl.core.errors import ConfigError, RunError, missing_module

FORMATS = {
    # H.264 in the pixel format that every player reads, which needs even sides.
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -pix_fmt yuv420p -movflags +faststart",
    # A palette for each frame, since one for all would hold every frame in memory. Browsers slow a GIF above 50 fps.
    # Without `-gifflags 0`, ffmpeg compares frames across palettes, and leaves out pixels that did change.
    ".gif": "-vf fps=min(source_fps\\,50),split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1 "
    "-gifflags 0",
}
CLIP_FRAMES = 200
CLIP_SIDE = 320


@contextlib.contextmanager
def streaming(path: Path, fps: float, shape: tuple[int, ...]) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that takes each frame. The file appears whole or not at all."""
    try:
        import imageio_ffmpeg
    except ImportError as error:
        raise missing_module("--video", error) from None
    suffix = path.suffix.lower()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial").absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another --video.") from None
    source = f"-y -loglevel error -f rawvideo -pix_fmt rgb24 -s {shape[1]}x{shape[0]} -r {fps} -i -"
    arguments = f"{source} {FORMATS[suffix]} -f {suffix[1:]}".split()
    try:
        with tempfile.TemporaryFile() as complaints:
            command = [imageio_ffmpeg.get_ffmpeg_exe(), *arguments, str(partial)]
            encoder = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=complaints)

            def add(frame: np.ndarray) -> None:
                assert encoder.stdin
                encoder.stdin.write(_resized(frame, shape).tobytes())

            try:
                with contextlib.suppress(BrokenPipeError):  # Its exit code and its last words say more.
                    yield add
            finally:
                encoder.communicate()
            if encoder.returncode:
                complaints.seek(0)
                cause = complaints.read().decode(errors="replace").strip().partition("\n")[0]
                raise RunError(f"ffmpeg could not write {path}: {cause or f'exit code {encoder.returncode}'}")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Clip:
    """A small GIF of an episode of any length. Whenever it is full, it drops every other frame."""

    def __init__(self) -> None:
        try:
            import imageio.v3
        except ImportError as error:
            raise missing_module("Runtime.video_period", error) from None
        self._encode = imageio.v3.imwrite
        self.frames: list[np.ndarray] = []
        self._offered, self._stride = 0, 1

    def offer(self, render: Callable[[], np.ndarray]) -> None:
        """Call it at each step. It renders only the frames that it takes."""
        if self._offered % self._stride == 0:
            if len(self.frames) == CLIP_FRAMES:
                self.frames, self._stride = self.frames[::2], self._stride * 2
            frame = render()
            scale = min(1.0, CLIP_SIDE / max(frame.shape))
            shape = self.frames[0].shape if self.frames else tuple(max(1, round(n * scale)) for n in frame.shape[:2])
            self.frames.append(_resized(frame, shape))
        self._offered += 1

    def gif(self, fps: float) -> bytes:
        milliseconds = np.clip(1000 * self._stride / fps, 20, max(100, 1000 / fps))
        return bytes(self._encode("<bytes>", self.frames, extension=".gif", duration=int(milliseconds), loop=0))


def _resized(frame: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if frame.shape[:2] == shape[:2]:
        return frame
    from PIL import Image

    return np.asarray(Image.fromarray(frame).resize((shape[1], shape[0]), Image.Resampling.BOX))
