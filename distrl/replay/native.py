"""Reverb's C++ server, without the Python package around it.

That package imports TensorFlow, which would cost a server most of its start and 400 MB. The server itself needs only
one of TensorFlow's shared libraries. Both versions are pinned.
"""

import ctypes
import importlib.util
import sys
from pathlib import Path
from typing import Any

_NAME = "reverb.libpybind"


def _file(package: str, name: str) -> str:
    spec: Any = importlib.util.find_spec(package)
    return str(Path(spec.origin).with_name(name))


def reverb_core() -> Any:
    """It is registered under its usual name, so that a later `import reverb` does not load it a second time."""
    if _NAME not in sys.modules:
        ctypes.CDLL(_file("tensorflow", "libtensorflow_framework.so.2"))
        spec = importlib.util.spec_from_file_location(_NAME, _file("reverb", "libpybind.so"))
        assert spec
        sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    return sys.modules[_NAME]
