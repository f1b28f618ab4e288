"""Sets the environment variables and the logging of a command, before it imports anything heavy."""

import faulthandler
import functools
import logging
import os
import sys
import warnings
from pathlib import Path

from distrl.system.libraries import set_library_defaults
from distrl.system.notices import NOTICES_VARIABLE, NoticeHandler


@functools.cache
def _notice_handlers() -> list[logging.Handler]:
    """Returns the handler that forwards this process's log to its supervisor, if it has one."""
    descriptor = os.environ.pop(NOTICES_VARIABLE, None)
    return [NoticeHandler(int(descriptor))] if descriptor else []


def set_defaults() -> None:
    """Quiets the libraries, and lets `--env=module:Id` find a module in this folder."""
    set_library_defaults()
    if not sys.warnoptions:
        warnings.filterwarnings("ignore", module=r"(gym|gymnasium|pygame|pkg_resources|tensorflow|tf_agents|keras)\b")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def prepare(name: str) -> None:
    """Calls `set_defaults`, and sends distrl's log to stderr, with `name` on each line. A later call renames it."""
    faulthandler.enable(2, all_threads=False)  # A crash in a simulator's native code then shows who called it.
    set_defaults()
    for library in ("absl", "tensorflow"):
        logging.getLogger(library).addFilter(lambda record: record.levelno >= logging.ERROR)
    # On a descriptor of its own, the log gets through while a library's output is hidden.
    handler = logging.StreamHandler(os.fdopen(os.dup(2), "w", errors="backslashreplace"))
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname).1s {name}: %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("distrl")
    logger.handlers, logger.propagate = [handler, *_notice_handlers()], False
    logger.setLevel(logging.INFO)
