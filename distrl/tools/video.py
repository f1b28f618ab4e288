"""Streams frames into a video file. It needs the `video` extra."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from distrl.core.errors import ConfigError, RunError, missing_module
from distrl.monitoring.clip import resized

FORMATS = {
    # H.264 in the pixel format that every player reads, which needs even sides.
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -pix_fmt yuv420p -movflags +faststart",
    # A palette for each frame, since one for all would hold every frame in memory. Browsers slow a GIF above 50 fps.
    # Without `-gifflags 0`, ffmpeg compares frames across palettes, and leaves out pixels that did change.
    ".gif": "-vf fps=min(source_fps\\,50),split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1 "
    "-gifflags 0",
}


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
                encoder.stdin.write(resized(frame, shape).tobytes())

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
