"""The settings of a run that belong to no algorithm."""

import dataclasses
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from distrl.core.algorithm import Algorithm
from distrl.core.curriculum import check_parameters
from distrl.core.errors import did_you_mean
from distrl.core.settings import Count, NonNegative, Positive, Range, SettingError, Settings, Whole, name_of
from distrl.core.types import SUCCESS_KEYS

Port = Annotated[int, Range("from 1 to 65535", lambda x: 0 < x < 65536)]
Items = Annotated[int, Range("from 1 to 65536", lambda x: 1 <= x <= 65536)]


@dataclasses.dataclass(frozen=True)
class Experiment(Settings):
    """What to train, and for how long.

    Attributes:
        env: A gymnasium id, `module:Id`, `module:function`, or a class or function. That returns a gymnasium env or
            vector env, an EnvPool pool, a PettingZoo env or a `distrl.External`. It gets `distrl_role`, `distrl_index`,
            `distrl_num_envs` and `distrl_seed` if it has such parameters.
        env_arguments: Keyword arguments for the env.
        wrappers: Gymnasium wrappers, innermost first, such as `[@TimeLimit, @FrameStackObservation]`.
        check_spaces: Check every observation and action against its space, and name the field that leaves it. Slow.
        algorithm: `@PPO()`, `@DQN()`, `@SAC()`, `@IMPALA()`, `@Dreamer()`, `@BC()`, `@IQL()`, `@Random()`,
            `@StockAgent()`, or your own.
        seed: Seeds the weights and every env; each role and env draws a stream of its own from it.
        num_envs: Envs in each collector.
        vectorization: `'plain'` steps the envs in turn, `'subprocess'` lets each go at its own pace in a worker, and
            `'native'` collects from the env's own vector version.
        max_env_steps: Stop after this many env steps, counted across restarts. Those under way may add a few batches.
        max_seconds: Stop after the learner has run this long, counted across restarts.
        stop_at_return: Stop once an eval's mean return reaches this, and keep the weights that reached it. With a
            curriculum, only its last stage counts.
        eval_period: Env steps between evals.
        eval_episodes: Episodes in each eval.
        num_eval_envs: Envs in eval. None takes `num_envs` at most. 0 turns eval off, and the return of the collectors'
            latest `eval_episodes` episodes takes the place of its results.
        eval_max_episode_steps: Eval cuts an episode here. None plays episodes whole, and cuts only those that show
            no sign of ending.
        save_period: Env steps between checkpoints.
        max_loss: A loss above this counts as diverging. NaN and infinity always do.
        max_loss_patience: How many updates running may exceed `max_loss` before the run stops as diverged.
        record: The roles that write their steps to `recordings/` as TFRecord files: `['collect']`, `['eval']` or both.
        prefill: Data of any kind that `dataset` takes, which replay starts with if it has no snapshot. Off-policy only.
        held_out_steps: Keep this many of eval's newest steps, and report the loss on them after each eval. 0 is off.
        info_metrics: Keys of the env's `info` to log for each episode: a list, for their last values, or a dict that
            says `'last'`, `'sum'`, `'mean'` or `'max'` for each.
        eval_callback: An @reference to `function(policy, row)`, called after each eval with what `load_policy` would
            return and the row of metrics. The numbers in a dict that it returns join the row.
        dataset: What `BC` and `IQL` learn from, or the `demonstrations` of another algorithm: a recording, a
            Minari dataset, or a CSV, Parquet or NPZ file or a folder of them. `distrl.train` also takes a DataFrame or
            a dict of arrays. With `BC` and `IQL`, `env` is optional, and env steps count updates.
        max_items: The most items that a `Sequence` in the observation can have, and nodes or edges that a `Graph` can.
            A dict has one for each, such as `{'observation/graph/nodes': 20, 'observation/graph/edges': 90}`.
        eval_env: What eval plays in place of `env`, with the same wrappers. A dict names several, each with its curve,
            and None there is `env`.
        eval_env_arguments: Keyword arguments for it, which add to `env_arguments` if it is the same env. With several,
            this may be a dict by their names.
        best_eval_env: Which of several gives `return_mean`, and so picks the best checkpoint. None is the first.
        env_parameters: What a curriculum changes in the env, by name: plain data, or a list of (env_steps, value)
            points. Each reset gets them as `options`, and as attributes if the env has such. A callback can set them.
            A name that the env does not use is refused.
        dataset_columns: For tables: the column, or the list of columns, of `observation`, `action`, `reward`,
            `terminated`, `truncated`, `episode` and `next_observation`. By default, a field is the column of its name,
            or those of its name and a number.
        check_units: Refuse a `dataset` or a `prefill` that seems to be in other units than the env.
        constraints: Limits on costs in the env's `info`, for PPO and SAC. With `{'cost': 25}`, the mean over episodes
            of the sum of `info['cost']` must stay at or below 25.
    """

    env: str | Callable | None = None
    env_arguments: dict[str, Any] | None = None
    wrappers: tuple[Callable, ...] = ()
    check_spaces: bool = False
    algorithm: Algorithm | None = None
    seed: Whole = 0
    num_envs: Count = 8
    vectorization: Literal["plain", "subprocess", "native"] = "plain"
    max_env_steps: Count | None = 1_000_000
    max_seconds: Positive | None = None
    stop_at_return: float | None = None
    eval_period: Count = 10_000
    eval_episodes: Count = 10
    eval_max_episode_steps: Count | None = None
    save_period: Count = 50_000
    max_loss: Positive | None = 1e12
    max_loss_patience: Count = 100
    record: tuple[Literal["collect", "eval"], ...] = ()
    prefill: str | None = None
    held_out_steps: Whole = 0
    info_metrics: tuple[str, ...] | dict[str, Literal["last", "sum", "mean", "max"]] = ()
    eval_callback: Callable | None = None
    num_eval_envs: Whole | None = None
    dataset: str | None = None
    max_items: Items | dict[str, Items] | None = None
    eval_env: str | Callable | dict[str, str | Callable | None] | None = None
    eval_env_arguments: dict[str, Any] | None = None
    best_eval_env: str | None = None
    env_parameters: dict[str, Any] | None = None
    dataset_columns: dict[str, str | tuple[str, ...]] | None = None
    check_units: bool = True
    constraints: dict[str, float] | None = None

    @property
    def dataset_options(self) -> dict[str, Any]:
        """How `dataset` and `prefill` are read, as arguments of `open_dataset`."""
        needs_rewards = not self.algorithm or self.algorithm.needs_rewards
        return {"columns": self.dataset_columns, "needs_rewards": needs_rewards, "check_units": self.check_units}

    @property
    def info_reductions(self) -> dict[str, str]:
        """How an episode's values of each logged key of `info` become one. Hindsight adds the keys for success."""
        metrics = self.info_metrics
        has_goals = self.algorithm and self.algorithm.replay(1).hindsight
        named = dict(metrics) if isinstance(metrics, dict) else dict.fromkeys(metrics, "last")
        costs = dict.fromkeys(self.constraints or (), "sum")
        return {**dict.fromkeys(SUCCESS_KEYS if has_goals else (), "last"), **named, **costs}

    @property
    def limit_metrics(self) -> dict[str, float]:
        """The limit of each cost, by its name in rows of metrics."""
        return {f"limit/{name}": limit for name, limit in (self.constraints or {}).items()}

    @property
    def has_eval(self) -> bool:
        return self.num_eval_envs != 0 and self.env is not None

    @property
    def is_offline(self) -> bool:
        return bool(self.algorithm and self.algorithm.replay(1).is_offline)

    @property
    def has_envs(self) -> bool:
        """Whether any role makes one. If not, the spaces are the dataset's."""
        return self.has_eval or not self.is_offline

    def eval_envs(self) -> dict[str, "Experiment"]:
        """Returns the settings of eval's envs by name, which is '' for a lone one. The first picks the best."""
        envs = self.eval_env if isinstance(self.eval_env, dict) else {"": self.eval_env}
        given = self.eval_env_arguments or {}
        is_by_name = bool(given.keys() & envs.keys())
        made = {}
        for name in sorted(envs, key=lambda name: name != self.best_eval_env):
            env = envs[name] or self.env
            arguments = (given.get(name) or {}) if is_by_name else given
            changes: dict[str, Any] = dict.fromkeys(("eval_env", "eval_env_arguments", "best_eval_env"))
            if envs[name] or arguments:
                inherited = self.env_arguments if env == self.env else None
                changes |= {"env": env, "env_arguments": (inherited or {}) | arguments, "env_parameters": None}
            made[name] = dataclasses.replace(self, **changes)
        return made

    def _check_eval_envs(self) -> None:
        """Refuses names and arguments that do not fit a dict of eval envs."""
        if not isinstance(self.eval_env, dict):
            if self.best_eval_env:
                raise SettingError(self, "best_eval_env", "needs a dict of several as Experiment.eval_env. Remove it.")
            return
        names = list(self.eval_env)
        given = self.eval_env_arguments or {}
        if not names or not all(re.fullmatch(r"\w[\w .-]*", name) for name in names):
            raise SettingError(
                self, "eval_env", f"has the names {names}, but needs some, of letters, digits and spaces."
            )
        if self.best_eval_env not in (None, *names):
            raise SettingError(self, "best_eval_env", f"is {self.best_eval_env!r}, but must be one of {names}.")
        for key in (key for key, value in given.items() if key not in names and isinstance(value, dict)):
            if hint := did_you_mean(key, names):
                raise SettingError(self, "eval_env_arguments", f"has {key!r}, which is no eval env's name.{hint}")
        if given.keys() & names and not all(key in names and isinstance(x, dict | None) for key, x in given.items()):
            problem = f"has {list(given)}. Give it a dict of arguments for each of {names}, or arguments for them all."
            raise SettingError(self, "eval_env_arguments", problem)

    def check(self) -> None:
        self._check_eval_envs()
        try:
            check_parameters(self.env_parameters or {})
        except ValueError as error:
            raise SettingError(self, "env_parameters", f"{error}") from None
        if self.algorithm is None:
            raise SettingError(self, "algorithm", "is not set. Pass a preset, such as --gin_file=ppo.gin.")
        if self.env is None and not self.is_offline:
            raise SettingError(self, "env", "is not set. Pass an env, such as --env=CartPole-v1.")
        needs_eval = {
            "held_out_steps": self.held_out_steps,
            "eval_callback": self.eval_callback,
            "record": "eval" in self.record,
            "stop_at_return": self.is_offline and self.stop_at_return is not None,
            "eval_env": self.eval_env,
            "eval_env_arguments": self.eval_env_arguments,
        }
        for field, value in needs_eval.items():
            if value and self.env is None:
                raise SettingError(self, field, "needs eval, which needs an env. Remove it, or pass --env.")
            if value and not self.has_eval:
                problem = "needs eval, which Experiment.num_eval_envs = 0 turns off. Remove one of the two."
                raise SettingError(self, field, problem, "num_eval_envs")
        replay = self.algorithm.replay(self.num_envs)
        name = name_of(self.algorithm)
        if replay.is_offline and not self.dataset:
            problem = f"is not set, and {name} learns from nothing else. Pass a table, a recording or a Minari dataset"
            raise SettingError(self, "dataset", f"{problem}, such as --dataset=runs/expert/recordings.")
        if self.dataset_columns and not (self.dataset or self.prefill):
            raise SettingError(self, "dataset_columns", "is set, but there is no dataset or prefill. Name one.")
        for cost in self.constraints or ():
            if not self.algorithm.keeps_constraints:
                problem = f"is set, but {name} cannot keep limits. Use PPO or SAC, or only log the cost: "
                raise SettingError(self, "constraints", f"{problem}Experiment.info_metrics = {{{cost!r}: 'sum'}}.")
            if isinstance(self.info_metrics, dict) and self.info_metrics.get(cost, "sum") != "sum":
                problem = f"limits the sum of {cost!r}, so Experiment.info_metrics must say 'sum' for it, or nothing."
                raise SettingError(self, "constraints", problem)
        if self.prefill and replay.limiter.kind != "ratio":
            problem = (
                f"is set, but {name} is {'on-policy' if replay.is_queue else 'offline'} and keeps no replay to fill."
            )
            raise SettingError(self, "prefill", f"{problem} Remove it, or use dqn.gin, sac.gin or dreamer.gin.")


@dataclasses.dataclass(frozen=True)
class Runtime(Settings):
    """How the processes run. The algorithm and its data stay the same.

    Attributes:
        connect_timeout: Seconds without an answer from the server, after which a role gives up.
        env_timeout: Seconds in one step or reset of one env, after which it counts as hung. An
            import or a constructor may take five times as long.
        heartbeat_timeout: Seconds without a heartbeat, after which a launcher kills a role and starts it again.
        max_restarts: How often a launcher restarts a role that keeps failing before it has worked for a minute.
        final_eval_timeout: Seconds that a finished run waits for an eval role, if none is running.
        linger_seconds: Seconds that the server stays after training ends, to tell roles that start late.
        keep_checkpoints: How many of the newest checkpoints to keep, besides the best.
        snapshot_replay: Save the experience in replay each `save_period` and on shutdown, and resume with it.
        table_format: `'packed'` stores an item as one column of bytes. `'columns'` has a column for each field and a
            table of weights, which TF-Agents' `ReverbReplayBuffer` and `ReverbVariableContainer` can read.
        learner_threads: Threads for each of the learner's products. None takes half of the cores, or all for images.
        env_workers: Processes per role for `vectorization='subprocess'`. None takes one per env, up to 32 or the
            number of cores.
        export_seconds: Seconds between exports of the greedy and collect SavedModels. None exports only at the end.
        resource_seconds: Seconds between measures of each role's CPU, memory and GPU use. None is off.
        histogram_period: Env steps between histograms of the weights and gradients in TensorBoard. None is off.
        observation_percentiles: Log percentiles of the float observations that the learner trains on.
        video_period: Env steps between videos of an eval episode in TensorBoard. None is off.
        prometheus_port: Each role serves Prometheus metrics on the first free port from this one on. None is off.
        prometheus_listen: Who may read those metrics: this host, or any.
        metrics_sinks: @references to functions that the learner and eval call as `function(role, row)` with each row.
            One that has a `close` method is closed at the end.
        update_timeout: Seconds in one update, after which the learner counts as hung and exits. None allows an hour
            for the first, and then ten times the longest so far, or 10 minutes if that is more.
        last_snapshot_seconds: Seconds that a server with a large table spends on saving it, when it is stopped.
        client_port: Where collector 0 takes the clients of a `distrl.External` run. Collector N adds N.
        client_listen: Where clients may come from: this host, or any. The latter needs a key.
        max_clients: How many clients' envs one collector takes, and as many greedy ones.
        env_hosts: For central inference: `distrl-env` processes for each collector. Each has `num_envs` envs, and the
            collector has none.
        inference_device: Where collectors run the policy. A GPU pays only for large networks and batches.
        learner_gpus: GPUs for each learner or worker, which fails without them. 0 is the CPU. None takes one if it can.
        learner_workers: Processes that a launcher starts for each learner, to share its minibatches.
        xla: Whether the update is compiled, by XLA or by `torch.compile`. None decides by the device and the network.
        wandb_project: Send the run to this project of Weights & Biases, as `PROJECT` or `ENTITY/PROJECT`.
        mlflow_experiment: Send the run to this experiment of MLflow, at `MLFLOW_TRACKING_URI`.
        backend: What learners train with. `'auto'` is TensorFlow, unless an encoder or the algorithm needs torch.
        precision: `'mixed'` has learners compute convolutions and wide layers in bfloat16, where the hardware can.
            `'auto'` does so only for one worker on a CPU, and leaves torch modules in float32.
        one_process: Collect, train and eval take turns in the calling process, with replay in its memory. A debugger
            then works in the env and the loss, and a seed gives the same bits.
        repeatable: A seed gives the same bits, in several processes too. What cannot repeat is refused.
        realtime: Once a collector has its first weights, acting never waits for the learner or the server. Its steps
            wait in a buffer, and the oldest are dropped when that is full.
        realtime_buffer: Env steps that the buffer holds. On-policy, it holds two batches at most.
    """

    connect_timeout: Positive = 600.0
    env_timeout: Positive = 120.0
    heartbeat_timeout: Positive = 60.0
    max_restarts: Whole = 5
    final_eval_timeout: Positive = 30.0
    linger_seconds: NonNegative = 0.0
    keep_checkpoints: Count = 3
    snapshot_replay: bool = True
    table_format: Literal["packed", "columns"] = "packed"
    learner_threads: Annotated[int, Range("from 1 to 4096", lambda x: 1 <= x <= 4096)] | None = None
    env_workers: Count | None = None
    export_seconds: Positive | None = 300.0
    resource_seconds: Positive | None = 10.0
    histogram_period: Count | None = None
    observation_percentiles: bool = False
    video_period: Count | None = None
    prometheus_port: Port | None = None
    prometheus_listen: Literal["loopback", "all"] = "loopback"
    metrics_sinks: tuple[Callable, ...] = ()
    update_timeout: Positive | None = None
    last_snapshot_seconds: Positive = 4.0
    client_port: Port = 8100
    client_listen: Literal["loopback", "all"] = "loopback"
    max_clients: Annotated[int, Range("from 1 to 4096", lambda x: 1 <= x <= 4096)] = 256
    env_hosts: Annotated[int, Range("from 0 to 1024", lambda x: 0 <= x <= 1024)] = 0
    inference_device: Literal["cpu", "gpu"] = "cpu"
    learner_gpus: Whole | None = None
    learner_workers: Annotated[int, Range("from 1 to 256", lambda x: 1 <= x <= 256)] = 1
    xla: bool | None = None
    wandb_project: str | None = None
    mlflow_experiment: str | None = None
    precision: Literal["auto", "float32", "mixed"] = "auto"
    backend: Literal["auto", "tensorflow", "torch"] = "auto"
    one_process: bool = False
    repeatable: bool = False
    realtime: bool = False
    realtime_buffer: Count = 30_000

    @property
    def is_deterministic(self) -> bool:
        """Whether nothing that the run computes may depend on the time."""
        return self.one_process or self.repeatable

    def check(self) -> None:
        for field in ("one_process", "repeatable"):
            if self.realtime and getattr(self, field):
                problem = f"is set, but with Runtime.{field} the roles wait for each other. Remove one of the two."
                raise SettingError(self, "realtime", problem, field)
        for field in ("env_hosts", "learner_workers"):
            if self.one_process and (count := getattr(self, field)) != getattr(Runtime, field):
                problem = f"is {count}, which needs more processes than Runtime.one_process has. Remove one of the two."
                raise SettingError(self, field, problem, "one_process")
