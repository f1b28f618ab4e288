"""Refuses sizes that cannot work. Each role checks its own needs against its own machine, before it allocates.

The estimates are on the low side, so that nothing that could work is refused.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from distrl.config.gin.statements import Binding, Statement
from distrl.config.run_spec import PolicySpec, RunSpec
from distrl.config.weight_limits import MOST_BYTES, check_weights
from distrl.core import nests
from distrl.core.errors import ConfigError
from distrl.core.experiment import Runtime
from distrl.core.settings import Settings, as_text, name_of
from distrl.replay.registration import ITEM_OVERHEAD
from distrl.system.machine import in_units, memory, require_memory

_COLLECTOR_BYTES = 40 << 20
_LEARNER_COPIES = 12  # Weights, gradients and two optimizer slots, and all of those again as a checkpoint is written.
_BEST_COMPRESSION = 21  # Snappy's, on constant bytes.
_ROW_BYTES = 24  # Of a row, besides its observation and action.
_LENGTH_FIELDS = ("sequence_length", "max_episode_steps")
_BATCH_FIELDS = ("batch_size", "batch_episodes", "fused_updates", "epochs", "minibatches", *_LENGTH_FIELDS)
# These count up to something, so a huge one only means "never".
_ANY_SIZE = ("seed", "max_env_steps", "eval_period", "save_period", "eval_max_episode_steps", "max_loss_patience")


def bound_number(statements: Sequence[Statement], key: str) -> float | None:
    """Returns the positive number that `key` is bound to, if any, without the imports that binding takes."""
    values = [one.value for one in statements if isinstance(one, Binding) and one.key.endswith(key)]
    return values[-1] if values and isinstance(values[-1], int | float) and values[-1] > 0 else None


def bound_timeout(statements: Sequence[Statement]) -> float:
    """Returns `Runtime.env_timeout`, which must be known before the config's imports, since it limits them too."""
    return bound_number(statements, "Runtime.env_timeout") or Runtime.env_timeout


def check_processes(collectors: int) -> None:
    """Refuses more collector processes than memory can hold."""
    require_memory(collectors * _COLLECTOR_BYTES, f"{collectors:,} collectors", "Lower num_collectors.")


def check_counts(settings: Settings) -> None:
    """Refuses a setting that does not fit in 64 bits."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, int) and value >= 2**63 and field.name not in _ANY_SIZE:
            raise ConfigError(
                f"{name_of(settings)}.{field.name} is {as_text(float(value))}, but counts must fit in 64 bits, and "
                f"{memory()}. Give the size that you mean."
            )


def check_collector(run_spec: RunSpec) -> None:
    """Refuses windows and networks that a collector's memory cannot hold."""
    envs = run_spec.experiment.num_envs
    for spec in run_spec.policies.values():
        _check_item(spec)
        what = f"The windows of Experiment.num_envs = {envs:,} envs, with {_named(spec, _LENGTH_FIELDS)},"
        require_memory(2 * envs * _window_bytes(spec), what, "Lower either.")
        spec.blank_weights  # noqa: B018 - it checks the networks' size.


def check_learner(run_spec: RunSpec, policies: list[str]) -> None:
    """Refuses networks and batches of these policies that a learner's memory cannot hold."""
    total = 0
    for name in policies:
        spec = run_spec.policies[name]
        _check_item(spec)
        count = sum(array.size for array in spec.blank_weights.values())
        total += count
        check_weights(spec.algorithm, count, copies=_LEARNER_COPIES * total // max(1, count))
        require_memory(_batch_bytes(spec), f"Batches with {_named(spec, _BATCH_FIELDS)}", "Lower them.")


def server_needs(run_spec: RunSpec) -> Iterator[tuple[float, str, str]]:
    """Yields the arguments of `require_memory` for what a server needs, however well the items compress."""
    experiment, least = run_spec.experiment, 0.0
    may_end_early = experiment.max_seconds is not None or experiment.stop_at_return is not None
    for spec in run_spec.trained.values():
        _check_item(spec)
        items = (
            spec.replay.limiter.min_size if may_end_early and not spec.replay.is_queue else most_items(run_spec, spec)
        )
        least += items * (ITEM_OVERHEAD + spec.layout.item_bytes / _BEST_COMPRESSION)
        sizes = _named(spec, _BATCH_FIELDS if spec.replay.is_queue else ("capacity", "warmup_steps"))
        what = f"Replay with {sizes} holds {in_units(items * spec.layout.item_bytes)}. Even at best, its items"
        yield least, what, "Lower that, or give the server more memory."


def most_items(run_spec: RunSpec, spec: PolicySpec) -> int:
    """That a policy's table will hold. A short run never fills a large one."""
    steps, capacity = run_spec.experiment.max_env_steps, spec.replay.pools[0].capacity
    if steps is None or run_spec.experiment.prefill:
        return capacity
    return min(capacity, steps * len(spec.env_agents) // spec.replay.steps_per_item + 1)


def _check_item(spec: PolicySpec) -> None:
    """Refuses items that are too large for one message."""
    check_counts(spec.algorithm)
    size = _window_bytes(spec)
    if spec.policy.spaces.stacked:  # Each frame is stored once.
        size //= nests.leaves(spec.policy.spaces.observation)[0].shape[0]
    if size > MOST_BYTES:
        raise ConfigError(
            f"With {_named(spec, _LENGTH_FIELDS)}, one item is {in_units(size)}, but can be {in_units(MOST_BYTES)} at "
            f"most, and {memory()}. Lower that, or make the observations smaller."
        )


def _window_bytes(spec: PolicySpec) -> int:
    """Returns the size of one item's rows, before frames are shared."""
    fields = nests.leaves((spec.policy.spaces.observation, spec.policy.spaces.action))
    return (spec.replay.length + 1) * (_ROW_BYTES + sum(field.size * field.stored_dtype.itemsize for field in fields))


def _batch_bytes(spec: PolicySpec) -> int:
    """Returns what a batch takes: its items twice, a layer's outputs for one minibatch, and each update's indices."""
    algorithm = spec.algorithm
    steps = spec.replay.batch * spec.replay.length
    rows = steps if spec.replay.is_queue else getattr(algorithm, "batch_size", 1)
    widest = max(getattr(algorithm, "hidden_sizes", None) or [0])
    indices = getattr(algorithm, "epochs", 1) * max(steps, getattr(algorithm, "minibatches", 1))
    return 2 * spec.replay.batch * _window_bytes(spec) + 4 * rows * widest + 24 * indices


def _named(spec: PolicySpec, fields: tuple[str, ...]) -> str:
    """Returns those of the algorithm's `fields` that it uses, with their values, for a message."""
    has_episodes = spec.replay.observer == "episode"
    unused = ("sequence_length", "batch_size") if has_episodes else ("max_episode_steps", "batch_episodes")
    values = {name: getattr(spec.algorithm, name, None) for name in fields if name not in unused}
    given = [
        f"{name_of(spec.algorithm)}.{name} = {value:,}" for name, value in values.items() if isinstance(value, int)
    ]
    return ", ".join(given) or f"the sizes of {name_of(spec.algorithm)}'s ReplaySpec"
