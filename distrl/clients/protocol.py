"""The messages of `collector.proto`, and nests of arrays as their fields."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from distrl.core import nests
from distrl.core.nests import Nest
from distrl.core.protos import build_messages
from distrl.core.specs import Spaces, Spec

METHOD = "/distrl.v1.Collector/Play"
START, STEP, TERMINATED, TRUNCATED = range(4)  # The values of `Kind`.
MOST_BYTES = 64 << 20
OPTIONS = [("grpc.max_receive_message_length", MOST_BYTES)]

MESSAGES = build_messages(
    {
        "Hello": ["uint32 num_envs 1", "bool greedy 2", "bytes description 3"],
        "Field": ["string name 1", "bytes data 2"],
        "Request": [
            *("Hello hello 1", "uint32[] envs 2", "int32[] kinds 3", "float[] rewards 4"),
            *("Field[] observation 5", "Field[] info 6", "double[] own_rewards 7"),
            *("uint32[] overridden 8", "Field[] executed 9"),
        ],
        "Space": ["string name 1", "string dtype 2", "int64[] shape 3"],
        "Welcome": ["Space[] observation 1", "Space[] action 2", "string spaces 3"],
        "Reply": ["Welcome welcome 1", "Field[] action 2", "string waiting 3", "string error 4"],
    }
)
Request, Reply = MESSAGES["Request"], MESSAGES["Reply"]


class Fields:
    """Converts an observation or an action to the named fields of a message, and back."""

    def __init__(self, spec: Nest, name: str) -> None:
        self.spec = spec
        self.name = name
        self.specs = dict(nests.named_leaves(spec, name))  # By the name of their field.

    def described(self) -> list[dict[str, Any]]:
        """Returns a `Space` message for each field."""
        return [{"name": name, "dtype": spec.dtype.name, "shape": spec.shape} for name, spec in self.specs.items()]

    def encode(self, arrays: Iterable[np.ndarray]) -> list[dict[str, Any]]:
        """Returns a `Field` message for each leaf of a nest."""
        return [{"name": name, "data": array.tobytes()} for name, array in zip(self.specs, arrays, strict=True)]

    def decode(self, fields: Iterable[Any]) -> Nest:
        """Returns the nest that these fields hold. It checks nothing, so it is for a side that trusts the other."""
        arrays = [as_array(spec, field.data).copy() for spec, field in zip(self.specs.values(), fields, strict=True)]
        return nests.unflatten(self.spec, arrays)


def as_array(spec: Spec, data: bytes) -> np.ndarray:
    """Returns a read-only view of a field's bytes, with a leading batch axis."""
    return np.frombuffer(data, spec.dtype).reshape(-1, *spec.shape)


def fields_of(spaces: Spaces) -> tuple[Fields, Fields]:
    """Returns the fields of the observation and of the action. Observations travel in the dtype that is stored."""
    observation = nests.map_leaves(lambda spec: dataclasses.replace(spec, dtype=spec.stored_dtype), spaces.observation)
    return Fields(observation, "observation"), Fields(spaces.action, "action")


def welcome(spaces: Spaces) -> Any:
    """Returns the reply to a hello, which describes the spaces."""
    observation, action = (fields.described() for fields in fields_of(spaces))
    return Reply(welcome={"observation": observation, "action": action, "spaces": json.dumps(spaces.to_json())})


def spaces_in(reply: Any) -> Spaces:
    """Returns the spaces that a welcome describes."""
    return Spaces.from_json(json.loads(reply.welcome.spaces))
