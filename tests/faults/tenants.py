"""Envs that misuse their process, as `--env=tests.faults.tenants:name`."""

import ctypes
import logging
import os
import signal
import sys
import time

from tests.toy_envs import Sign


def exits():
    sys.exit(0)


def exits_at_once():
    os._exit(0)


def exits_in_c():
    ctypes.CDLL(None).exit(3)


def crashes():
    ctypes.string_at(0)


def hangs():
    time.sleep(3600)


class Squatter(Sign):
    def __init__(self):
        super().__init__()
        os.chdir("/")
        logging.disable()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
