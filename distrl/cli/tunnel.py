"""`distrl tunnel`."""

import logging
import time
from typing import Any

from absl import flags as absl_flags

from distrl.cli import flags
from distrl.core.errors import ConfigError
from distrl.core.stop import Stop
from distrl.gateway import ports
from distrl.gateway.client import Dialer
from distrl.gateway.tunnel import tunnel

log = logging.getLogger(__name__)


def _define_flags(values: Any) -> None:
    absl_flags.DEFINE_string("server", None, "HOST:PORT of a replay server or a collector. Required.", values)
    flags.define_count(values, "port", None, "The port to open here. Default: that of --server.", least=1, most=65535)


def command(usage: str, arguments: list[str]) -> int:
    """Runs the tunnel until a signal comes."""
    values, _ = flags.parse(usage, arguments, _define_flags, flags.key_flag)
    address, *others = flags.servers(values)
    if others:
        raise ConfigError("--server names several shards, and a tunnel leads to one. Start a tunnel for each.")
    stop = Stop()
    stop.on_signals()
    try:
        Dialer(address).route()  # A wrong key ends this command at once.
    except OSError:
        log.warning(f"nothing answers at {address} so far. Check that the run has started, and takes other hosts.")
    port = values.port or int(address.rpartition(":")[2])
    with tunnel(ports.take(port, False, "--port"), lambda: address):
        log.info(f"localhost:{port} leads to {address}, for your own programs.")
        while not stop.reason:
            time.sleep(0.1)
    return stop.reason.exit_code
