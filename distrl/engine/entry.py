"""The script that the engine's Python starts with: `entry.py MODULE:FUNCTION NAME ARGUMENT...`

It makes the caller's distrl and the user's own modules importable, and nothing else that is installed beside them.
"""

import fcntl
import importlib
import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any


class _Finder:
    """Finds the given top-level modules, each in its folder, without putting that folder on the path."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def main() -> None:
    """Sets up the import path, and calls the function that the first argument names."""
    lent = json.loads(os.environ["DISTRL_ENGINE_LENT"])
    sys.meta_path.insert(0, _Finder({"distrl": str(Path(__file__).parents[2])}))
    # Last, so that the engine's own packages win.
    sys.meta_path.append(_Finder(lent["modules"]))
    sys.path += lent["folders"]
    fcntl.flock(os.open(sys.prefix, os.O_RDONLY), fcntl.LOCK_SH)  # `distrl engine remove` leaves one that is in use.
    module, _, function = sys.argv[1].partition(":")
    del sys.argv[:2]
    getattr(importlib.import_module(module), function)()


if __name__ == "__main__":
    main()
