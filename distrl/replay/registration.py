"""What a role registers with a replay server, and the tables that follow from it.

The server reads no config. It makes its tables from the `Registration` of a role that has the env's spaces, which
comes as JSON through the gateway. `monitoring/link.py` makes one from a run's settings.
"""

import ast
import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

import numpy as np

from distrl.core.algorithm import ReplaySpec
from distrl.core.compare import Difference, differences
from distrl.core.experiment import Runtime
from distrl.core.settings import Count, Settings, Whole, as_text
from distrl.core.specs import Spaces
from distrl.replay import tables
from distrl.replay.items import Layout, RunSignature, blank_arrays
from distrl.replay.messages import MALFORMED
from distrl.replay.variables import stock_signature

PROTOCOL = 2  # Of the registration, the tables and the messages. Roles of different protocols refuse each other.
ITEM_OVERHEAD = 1700  # Bytes that Reverb keeps beside each item.
ORDERED = ("collect", "eval", "callbacks")  # Those that get orders from the learner of a repeatable run.

_MAILBOX_SIZE = 100_000
# The fields of `Runtime` that a server uses.
_SERVER_RUNTIME = (
    "connect_timeout",
    "last_snapshot_seconds",
    "linger_seconds",
    "prometheus_listen",
    "prometheus_port",
    "resource_seconds",
    "snapshot_replay",
)
# Of `Runtime`, only these shape the tables. Roles may differ in the rest, such as their devices.
_TABLE_RUNTIME = ("Runtime.env_hosts", "Runtime.repeatable", "Runtime.table_format")

Flags = dict[str, str]  # From `flags_by_name`.


def flags_by_name(gin_files: Sequence[str], bindings: Sequence[str]) -> Flags:
    """Returns a command's gin flags in a form that can be compared. It opens no file, and evaluates only literals."""
    flags = {"--gin_file": " ".join(PurePath(file).name for file in gin_files)} if gin_files else {}
    for binding in bindings:
        name, _, value = (part.strip() for part in binding.partition("="))
        with contextlib.suppress(*MALFORMED):
            value = as_text(ast.literal_eval(value))
        flags[name] = value
    return flags


@dataclasses.dataclass(frozen=True)
class PolicyTables(Settings):
    """What a server knows of one policy that trains."""

    replay: ReplaySpec
    layout: Layout
    base: str  # The key of its spaces. The members of a population share one.
    algorithm: str  # The name of its class, which snapshots store.
    most_items: Whole  # That its table will hold. A short run never fills a large one.
    capacity_setting: str  # For messages, such as "DQN.capacity of 100,000".
    warmup_setting: str


@dataclasses.dataclass(frozen=True)
class ExperienceSource(Settings):
    """The settings that decide which steps the env gives, by which a server tells whether a snapshot still applies."""

    env_name: str
    settings: dict[str, str]
    defaults: dict[str, str]  # For the settings that only one side has.
    earlier_settings: dict[str, str]  # Those in the folder's `config.gin`, since snapshots of format 1 have none.
    changes: str  # How the config differs from that `config.gin`, in words.


@dataclasses.dataclass(frozen=True)
class Registration(Settings):
    """All that a server knows of its run.

    Attributes:
        flags: The gin flags of the role that has made it.
        settings: What every role must agree on.
        arguments: What roles must agree on besides, where a default may go unsaid.
        env: The env's description as JSON, which the server passes on to the learner.
        spaces: The spaces of the policies, by `PolicyTables.base`.
        trained: The policies that train.
        frozen: The policies that only act.
        members: The trained policies that clone each other.
        weight_shapes: Those of each policy that has a table for TF-Agents' `ReverbVariableContainer`.
        memory_needs: The arguments of `require_memory`, for what the server needs at the least.
        runtime: Only the fields that a server uses are sent.
        max_env_steps: As in `Experiment`.
        save_period: As in `Experiment`.
        prefill: As in `Experiment`.
        dataset_options: As in `Experiment`.
        starts: How the env's episodes start, which the prefill is checked against.
        source: What makes the experience.
    """

    flags: dict[str, str]
    settings: dict[str, Any]
    arguments: dict[str, str]
    env: str
    spaces: dict[str, Spaces]
    trained: dict[str, PolicyTables]
    frozen: tuple[str, ...]
    members: tuple[str, ...]
    weight_shapes: dict[str, dict[str, str]]
    memory_needs: tuple[tuple[Any, str, str], ...]
    runtime: Runtime
    max_env_steps: Count | None
    save_period: Count
    prefill: str | None
    dataset_options: dict[str, Any]
    starts: dict[str, tuple[Any, ...]]
    source: ExperienceSource

    def encode(self) -> bytes:
        spaces = {base: one.to_json() | {"stacked": one.stacked} for base, one in self.spaces.items()}
        trained = {
            name: vars(policy) | {"replay": dataclasses.asdict(policy.replay), "layout": policy.layout.to_json()}
            for name, policy in self.trained.items()
        }
        runtime = {field: getattr(self.runtime, field) for field in _SERVER_RUNTIME}
        parts = {"spaces": spaces, "trained": trained, "runtime": runtime, "source": vars(self.source)}
        return json.dumps({"protocol": PROTOCOL, **vars(self), **parts}, default=np.generic.item).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Registration | None":
        """Returns None for anything but a registration of this protocol."""
        with contextlib.suppress(*MALFORMED):
            fields = json.loads(data)
            if fields.pop("protocol") != PROTOCOL:
                return None
            for base, one in fields["spaces"].items():
                fields["spaces"][base] = dataclasses.replace(Spaces.from_json(one), stacked=one["stacked"])
            for name, policy in fields["trained"].items():
                parts = {"replay": ReplaySpec.from_json(policy["replay"]), "layout": Layout.from_json(policy["layout"])}
                fields["trained"][name] = PolicyTables(**policy | parts)
            parts = {"runtime": Runtime(**fields["runtime"]), "source": ExperienceSource(**fields["source"])}
            return cls(**fields | parts)
        return None

    @property
    def off_policy(self) -> dict[str, PolicyTables]:
        """The trained policies whose items stay in replay, and are worth saving."""
        return {name: policy for name, policy in self.trained.items() if policy.replay.limiter.kind == "ratio"}

    def conflicts(self, server_flags: Flags) -> list[Difference]:
        """Returns the settings to agree on for which the role's flags and a server's give different values."""
        shared = self.flags.keys() & server_flags.keys() & (self.settings.keys() | self.arguments.keys())
        found = differences({name: self.flags[name] for name in sorted(shared)}, server_flags, defaults={})

        def may_be_same(ours: str, theirs: str) -> bool:
            """A reference has many spellings, and a macro may stand for anything."""
            return ("@" in ours and "@" in theirs) or "%" in ours + theirs

        return [one for one in found if not may_be_same(self.flags[one.key], server_flags[one.key])]

    def other_flags(self, server_flags: Flags) -> list[Difference]:
        """Returns how the role's flags differ from a server's. Under a launcher, a side may have none to compare."""
        if not (self.flags and server_flags):
            return []
        found = differences(self.flags, server_flags, {}, is_strict=True)
        return [one for one in found if one.key in _TABLE_RUNTIME or not one.key.startswith("Runtime.")]

    def with_server_flags(self, server_flags: Flags) -> "Registration":
        """Returns a copy with the `Runtime` values that a server's own flags give as literals.

        A value that only the role's flags give is that role's own, so a server with flags takes the default.
        """
        values = {}
        for field in _SERVER_RUNTIME:
            if server_flags and f"Runtime.{field}" in self.flags.keys() - server_flags.keys():
                values[field] = getattr(Runtime, field)
            with contextlib.suppress(*MALFORMED):
                values[field] = ast.literal_eval(server_flags[f"Runtime.{field}"])
        return dataclasses.replace(self, runtime=dataclasses.replace(self.runtime, **values))

    def signature(self, name: str, companions: Sequence[str] = ()) -> RunSignature:
        """Returns the signature of a policy's pools. Its items also go to those of the `companions` that are its."""
        policy = self.trained[name]
        own = [table for table in (tables.oldest(name), tables.unsaved(name)) if table in companions]
        others = (*tables.pools(name, policy.replay)[1:], *own)
        action = self.spaces[policy.base].action
        return RunSignature(policy.layout, action, policy.replay.steps_per_item, others, tables.reports(name))

    def table_specs(self, companions: Sequence[str] = ()) -> list["TableSpec"]:
        """Returns every table of the run. `companions` are the `oldest` and `unsaved` tables that the server wants."""
        signatures: dict[str, bytes] = {}
        for name, policy in self.trained.items():
            signature = self.signature(name, companions)
            signatures |= dict.fromkeys(tables.pools(name, policy.replay), signature.encode())
            signatures[tables.held_out(name)] = dataclasses.replace(signature, other_tables=(), reports=None).encode()
        for name, shapes in self.weight_shapes.items():
            signatures[tables.variable_container(name)] = stock_signature(blank_arrays(shapes))
        specs = {name: policy.replay for name, policy in self.trained.items()}
        made = table_specs(specs, signatures, self.frozen, self.members, companions)
        if self.settings.get("Runtime.repeatable"):
            made += [TableSpec(tables.orders(kind, number), "fifo", 1) for kind in ORDERED for number in range(2)]
            made.append(TableSpec(tables.ANSWERS, "fifo", _MAILBOX_SIZE, serves_once=True))
        return made


class RateLimits(NamedTuple):
    """Holds `inserts * samples_per_insert - samples` between `min_diff` and `max_diff`, by making one side wait.

    The defaults hold back nothing but samples from an empty table.
    """

    samples_per_insert: float = 1.0
    min_size_to_sample: int = 1
    min_diff: float = -sys.float_info.max
    max_diff: float = sys.float_info.max

    def samples_of_restored(self, count: int) -> int:
        """Returns the count of samples with which so many restored items neither earn samples nor owe any."""
        return max(0, math.floor(count * self.samples_per_insert - max(0, self.min_diff)))


class TableSpec(NamedTuple):
    """How one table behaves. When an insert finds it full, its oldest item goes."""

    name: str
    sampler: Literal["fifo", "lifo", "uniform", "prioritized"]
    capacity: int
    serves_once: bool = False
    limits: RateLimits = RateLimits()
    priority_exponent: float = 1.0
    restored_from: str | None = None  # The table whose items it starts with, if there is a snapshot.
    signature: bytes | None = None


def rate_limits(spec: ReplaySpec) -> RateLimits:
    """Returns the limits of the first of a spec's pools."""
    limiter = spec.limiter
    if spec.is_queue:
        return RateLimits() if limiter.drops else RateLimits(min_diff=0.0, max_diff=float(spec.capacity))
    ratio = limiter.samples_per_insert * spec.pools[0].batch / spec.batch
    # The warm-up earns no samples. With room for one insert and one sample, one of the two can always go ahead.
    least = ratio * limiter.min_size
    room = max(ratio * limiter.slack, ratio + 2)
    return RateLimits(ratio, limiter.min_size, least, least + room)


def table_specs(
    trained: Mapping[str, ReplaySpec],
    signatures: Mapping[str, bytes],
    frozen: Sequence[str] = (),
    members: Sequence[str] = (),
    companions: Collection[str] = (),
) -> list[TableSpec]:
    """Returns every table of a run with these policies. `signatures` is by table."""
    specs = [table for policy, spec in trained.items() for table in _item_tables(policy, spec, companions)]
    newest = [tables.CONFIG, tables.SPACES, tables.STATUS, tables.ENDED]
    mailboxes = [tables.HEARTBEATS]
    for policy in (*trained, *frozen):
        newest += [tables.variables(policy), tables.candidates(policy), tables.frozen_weights(policy)]
        if policy in members:
            newest += [tables.standings(policy), tables.states(policy)]
        if tables.variable_container(policy) in signatures:
            newest.append(tables.variable_container(policy))
        mailboxes.append(tables.reports(policy))
    specs += [TableSpec(name, "fifo", 1) for name in newest]
    specs += [TableSpec(name, "fifo", _MAILBOX_SIZE, serves_once=True) for name in mailboxes]
    return [spec._replace(signature=signatures.get(spec.name)) for spec in specs]


def _item_tables(policy: str, spec: ReplaySpec, companions: Collection[str]) -> list[TableSpec]:
    """Returns the tables that hold a policy's items, in the order in which `key_in_table` numbers them."""
    source = None if spec.is_queue else tables.episodes(policy)
    made = []
    for name, pool in zip(tables.pools(policy, spec), spec.pools, strict=True):
        if pool.is_served_once:
            made.append(TableSpec(name, "fifo", pool.capacity, serves_once=True, restored_from=source))
        else:
            limits = RateLimits(min_size_to_sample=min(spec.limiter.min_size, pool.capacity))
            sampler: Any = "prioritized" if pool.kind == "prioritized" else "uniform"
            made.append(TableSpec(name, sampler, pool.capacity, False, limits, spec.mixture.priority_exponent, source))
    made[0] = made[0]._replace(limits=rate_limits(spec))
    if tables.oldest(policy) in companions:
        made.append(TableSpec(tables.oldest(policy), "fifo", made[0].capacity, serves_once=True, restored_from=source))
    if tables.unsaved(policy) in companions:
        made.append(TableSpec(tables.unsaved(policy), "lifo", made[0].capacity, serves_once=True))
    if spec.held_out:
        made.append(TableSpec(tables.held_out(policy), "uniform", spec.held_out))
    return made
