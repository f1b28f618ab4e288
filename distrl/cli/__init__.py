"""Flags and printing."""

import os
import sys


def _exit_quietly_on_ctrl_c(kind: type[BaseException], error: BaseException, trace: object) -> None:
    """Handles a Ctrl-C that comes while a command's modules are imported, before it has handlers of its own."""
    # Python wraps one that comes while a class is being made.
    if KeyboardInterrupt in (kind, type(error.__cause__)):
        os._exit(130)
    _show_error(kind, error, error.__traceback__)


_show_error, sys.excepthook = sys.excepthook, _exit_quietly_on_ctrl_c
