"""Lets a run in one process use an env that the caller has made, and leaves that env as it was."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from distrl.core.errors import ConfigError
from distrl.core.experiment import Experiment
from distrl.core.settings import name_of
from distrl.envs.wrappers.layers import inner_envs, layers_of

# What distrl sets on an env's layers.
_PATCHED = ("reset", "step", "close", "_distrl_rewards", "_distrl_tensors", "distrl_episode")
_NEED_EVAL = ("num_eval_envs", "eval_callback", "eval_env_arguments", "held_out_steps")


def is_instance(env: Any) -> bool:
    """Returns whether a value is an env, and not a way to make one."""
    return not callable(env) and hasattr(env, "step")


class EnvInstance:
    """A factory that always returns the same env. A config has only its name, since its state keeps changing."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.registered_id = getattr(getattr(env, "spec", None), "id", None)
        self.name = self.__name__ = self.registered_id or name_of(layers_of(env)[0])

    def __call__(self) -> Any:
        return self.env

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"The instance of {self.name} cannot leave this process.")

    @property
    def size(self) -> int:
        """How many envs it is."""
        return int(next((layer.num_envs for layer in layers_of(self.env) if hasattr(layer, "num_envs")), 1))

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Keeps the env from being closed during the block, and afterwards undoes distrl's patches of its methods."""
        layers = layers_of(self.env)
        layers += [layer for inner in inner_envs(layers[0]) for layer in layers_of(inner)]
        before = [(vars(layer), dict(vars(layer))) for layer in layers if hasattr(layer, "__dict__")]
        self.env.close = lambda **_: None
        try:
            yield
        finally:
            for attributes, old in before:
                for name in _PATCHED:
                    attributes.pop(name, None)
                attributes.update({name: old[name] for name in _PATCHED if name in old})


def with_instances(fields: dict[str, Any], is_offline: bool) -> dict[str, Any]:
    """Returns the arguments of an `Experiment`, in which `env` and `eval_env` may be instances, as it takes them.

    An instance that collects has no eval, unless `eval_env` is given. If that is the same instance, eval shares it.
    """
    env, eval_env = fields["env"], fields.get("eval_env")
    made = dict(fields)
    if is_instance(env):
        _refuse_settings(fields, "env_arguments")
        instance = EnvInstance(env)
        if fields.get("num_envs", instance.size) != instance.size:
            raise ConfigError(f"num_envs is {fields['num_envs']}, but the env instance has {instance.size}. Remove it.")
        made |= {"env": instance, "num_envs": instance.size}
    if is_instance(eval_env):
        _refuse_settings(fields, "eval_env_arguments")
        made["eval_env"] = None if eval_env is env else EnvInstance(eval_env)

    if is_instance(env) and eval_env is None and not is_offline:
        needs_eval = [name for name in _NEED_EVAL if fields.get(name)]
        if needs_eval or "eval" in fields.get("record", ()):
            name = needs_eval[0] if needs_eval else "record"
            raise ConfigError(f"{name} needs eval, and env is an instance. Add eval_env=env, or another eval_env.")
        made["num_eval_envs"] = 0
    elif is_instance(env if eval_env is None else eval_env) and fields.get("num_eval_envs") != 0:
        made["num_eval_envs"] = 1  # A vector env counts once.
    return made


def _refuse_settings(fields: dict[str, Any], arguments: str) -> None:
    """Refuses the settings that say how to make an env."""
    if fields.get(arguments) or fields.get("vectorization", "plain") != "plain":
        name = arguments if fields.get(arguments) else "vectorization"
        raise ConfigError(f"{name} is for envs that distrl makes, and this env is an instance. Remove it.")


def instances_in(experiment: Experiment) -> list[EnvInstance]:
    envs: list[Any] = [experiment.env, experiment.eval_env]
    return [env for env in envs if isinstance(env, EnvInstance)]
