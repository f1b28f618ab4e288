"""What workers say to each other: JSON and raw arrays."""

import io
import json
from typing import Any

import numpy as np

from distrl.config.run_spec import RunSpec
from distrl.core import nests
from distrl.core.compare import differences, in_words
from distrl.core.errors import ConfigError
from distrl.core.types import Trajectory, Weights
from distrl.learning.devices import visible_devices
from distrl.replay.readers import Batch
from distrl.roles.train.workers.peers import Peers, WorkerLeft

LEAVING = b"leaving"


def check_alike(peers: Peers, run_spec: RunSpec, trained: list[str]) -> None:
    """The server has compared the rest of their configs."""
    ours = {"--policies": trained, "the devices": visible_devices().names, "Runtime.xla": run_spec.runtime.xla}
    for index, theirs in enumerate(peers.exchange(json.dumps(ours).encode())):
        if found := differences(ours, json.loads(theirs)):
            words = in_words(found, f"on worker {index}")
            raise ConfigError(f"The workers differ: {words}. Give all the same flags, and as many GPUs.")


def pass_order(peers: Peers, message: bytes) -> dict[str, Any]:
    """Returns what the first has said. The others say nothing, unless they are `LEAVING`."""
    messages = peers.exchange(message)
    if LEAVING in messages:
        raise WorkerLeft(f"worker {messages.index(LEAVING)} has been stopped.")
    return dict(json.loads(messages[0]))


def pass_arrays(peers: Peers, arrays: Weights | None = None) -> list[Weights]:
    """Those of the workers that have given any."""
    file = io.BytesIO()
    if arrays:
        np.savez(file, **arrays)
    return [dict(np.load(io.BytesIO(data))) for data in peers.exchange(file.getvalue()) if data]


def pass_batch(peers: Peers, blank: Trajectory, share: Batch | None) -> Batch:
    """Joins the shares."""
    own = [*nests.leaves(share.items), share.shards, np.array(share.keys, np.uint64), share.chances] if share else []
    parts = pass_arrays(peers, {str(index): leaf for index, leaf in enumerate(own)})
    *items, shards, keys, chances = (np.concatenate([part[name] for part in parts]) for name in parts[0])
    return Batch(nests.unflatten(blank, items), shards, keys.tolist(), chances)
