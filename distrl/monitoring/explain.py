"""Puts a run's status into words: why a role waits, and what holds the run back. Pure functions."""

import math
from typing import Any

from distrl.monitoring.reporter import Activity
from distrl.monitoring.status import SILENT_SECONDS, Status

Role = dict[str, Any]

_LONG_UPDATE_SECONDS = 120.0


def present(status: Status, kind: str) -> list[Role]:
    return [role for role in status["roles"] if role["role"] == kind and role["state"] != "left"]


def alive(status: Status, kind: str) -> list[Role]:
    return [role for role in present(status, kind) if role["state"] == "alive"]


def is_offline(status: Status) -> bool:
    return any(table.get("offline") for table in status["tables"].values())


def trouble(role: Role) -> str | None:
    """What is wrong with a role, if anything."""
    if role["state"] == "silent":
        return f"{role['name']} has sent no heartbeat for {role['heartbeat_age']:.0f} s: it is dead, frozen or cut off"
    if (
        role["state"] == "alive"
        and role["activity"] in (Activity.COLLECTING, Activity.EVALUATING)
        and role["stalled"] > SILENT_SECONDS
    ):
        return f"{role['name']} has been in one env step for {role['stalled']:.0f} s: its env is very slow, or hung"
    if role["state"] == "alive" and role["activity"] == Activity.TRAINING and role["stalled"] > _LONG_UPDATE_SECONDS:
        return f"{role['name']} has been in one update for {role['stalled']:.0f} s: it is very slow, or hung"
    return None


def troubles(status: Status, *kinds: str) -> list[str]:
    return [words for kind in kinds for role in present(status, kind) if (words := trouble(role))]


def about_learner(status: Status, policy: str) -> str:
    learners = [role for role in present(status, "train") if policy in role["policies"]]
    if not learners:
        return "no learner is connected. Start distrl-train with the same --server and gin flags"
    learner = min(learners, key=lambda role: role["heartbeat_age"])
    if words := trouble(learner):
        return f"{words}. Resume or restart it"
    if learner["activity"] == Activity.TRAINING and learner["stalled"] > SILENT_SECONDS:
        return f"{learner['name']} has been in one update for {learner['stalled']:.0f} s; the first also compiles"
    return f"{learner['name']} is {learner['activity']}, at {learner['updates_per_second']:,.0f} updates/s"


def about_data(status: Status, table_name: str) -> str:
    """How much the learner has and needs, and how fast that changes."""
    table = status["tables"][table_name]
    length, policy = table["steps_per_item"], table["policy"]
    held = sum(role["policies"].get(policy, {}).get("held", 0) for role in alive(status, "train"))
    if table["size"] < table["min_size"] and not table["queue"]:
        have, need = table["size"] * length, table["min_size"] * length
    else:
        # Each step written earns the learner this many steps of samples.
        earned = table["samples_per_insert"]
        have, need = int(held * length / earned), math.ceil(table["batch"] * length / earned)
    amount = f"{have:,} of {need:,} steps"
    collectors = alive(status, "collect")
    rate = sum(role["env_steps_per_second"] for role in collectors if role["stalled"] < SILENT_SECONDS)
    problems = troubles(status, "collect")[:3]
    if rate > 0:
        who = "1 collector writes" if len(collectors) == 1 else f"{len(collectors)} collectors write"
        filling = f"filling: {who} {rate:,.{0 if rate >= 10 else 1}f} steps/s"
        in_hand = sum(role["policies"].get(policy, {}).get("unsent", 0) for role in collectors)
        return "; ".join([amount, filling, *problems, f"about {max(1, (need - have - in_hand) / rate):,.0f} s left"])
    if not collectors and not problems:
        return f"{amount}; nobody is writing. Start distrl-collect with the same --server and gin flags"
    if not problems and all(role["activity"] == Activity.FOR_CLIENTS for role in collectors):
        return f"{amount}; nobody is writing, since no client is connected"
    doing = problems or [f"{role['name']} is {role['activity']}" for role in collectors[:3]]
    return f"{amount}; nobody is writing: {'; '.join(doing)}. If that lasts, restart or add collectors"


def explain_wait(status: Status, activity: str, table: str) -> str:
    policy = table.partition("/")[2]
    if activity == Activity.FOR_DATA and is_offline(status):
        return "reading Experiment.dataset, until all of it or the algorithm's capacity is in memory."
    if activity == Activity.FOR_DATA:
        return f"waiting for {table}, {about_data(status, table)}."
    if activity == Activity.FOR_WEIGHTS:
        return f"waiting for weights in {table}, which has none yet; {about_learner(status, policy)}."
    if activity == Activity.FOR_CLIENTS:
        return f"waiting for clients at {table}. Connect a distrl.Client or a distrl-env there, that is not greedy."
    if activity == Activity.FOR_ROOM:
        info = status["tables"][table]
        length = info["steps_per_item"]
        fill = f"{info['size'] * length:,} steps and takes no more until the learner samples"
        return f"waiting to write to {table}, which holds {fill}; {about_learner(status, policy)}."
    if activity == Activity.FOR_EVAL:
        doing = troubles(status, "eval") or [f"eval is {role['activity']}" for role in alive(status, "eval")]
        absent = (
            "no eval role is connected. Start distrl-eval, or the run ends without it after Runtime.final_eval_timeout"
        )
        return f"waiting for the final eval of {policy}; {'; '.join(doing) or absent}."
    if activity == Activity.FOR_LEARNERS:
        behind = [table["policy"] for table in status["tables"].values() if not table["outcome"]]
        return f"{activity} to finish {', '.join(behind)}; {about_learner(status, behind[0]) if behind else 'done'}."
    if activity == Activity.FOR_WORKERS:
        fix = "Start every distrl-train with the same --workers in the same order, and with a --worker of its own"
        return f"waiting for {table}. {fix}. On several hosts they need --listen=all."
    return f"{activity} to acknowledge this role."


def waits_for_start(status: Status, activity: str) -> bool:
    """Whether a role waits only because a healthy learner is still building its networks or compiling its update."""
    is_for_learner = activity in (Activity.FOR_WEIGHTS, Activity.FOR_ROOM)
    return is_for_learner and not problems(status) and any(map(is_starting, alive(status, "train")))


def is_starting(learner: Role) -> bool:
    is_first_update = learner["activity"] == Activity.TRAINING and learner.get("updates", 0) <= 1
    return learner["activity"] in (Activity.STARTING, Activity.FOR_SERVER) or is_first_update


def is_starved(status: Status, policy: str) -> bool:
    return any(role["activity"] == Activity.FOR_DATA and policy in role["policies"] for role in alive(status, "train"))


def problems(status: Status) -> list[str]:
    """Whatever keeps the run from being healthy. A run may do without eval."""
    if status["outcome"]:
        return ["training has diverged"] if status["outcome"] == "diverged" else []
    found = troubles(status, "train", "collect", "eval")
    trained = {policy for role in present(status, "train") for policy in role["policies"]}
    if untrained := [table["policy"] for table in status["tables"].values() if table["policy"] not in trained]:
        found.insert(0, "no learner is connected" + (f" for {', '.join(untrained)}" if trained else ""))
    found += [
        f"{x['name']} is {x['activity']}" for x in alive(status, "train") if x["activity"] == Activity.FOR_WORKERS
    ]
    if not present(status, "collect") and not is_offline(status):
        found.append("no collector is connected")
    return found


def policy_lags(status: Status) -> dict[str, float | None]:
    """How many versions old the weights behind the latest batch were, or else those that collectors last replaced."""

    def known(kind: str, policy: str, name: str) -> list[float]:
        return [
            counters[name] for role in alive(status, kind) if name in (counters := role["policies"].get(policy, {}))
        ]

    return {
        (policy := table["policy"]): max(known("train", policy, "lag") or known("collect", policy, "lag"), default=None)
        for table in status["tables"].values()
    }


def _busy(roles: list[Role], activity: str) -> float:
    return sum(role["time_shares"].get(activity, 0.0) for role in roles) / max(len(roles), 1)


def bottleneck(status: Status) -> str:
    """One sentence on what holds the run back, and what to do about it."""
    if status["outcome"]:
        return f"Training has {status['outcome']}."
    if found := problems(status):
        return f"Not healthy: {'; '.join(found[:3])}; start, resume or restart {'them' if found[1:] else 'it'}."
    learners, collectors = alive(status, "train"), alive(status, "collect")
    if any(role["activity"] == Activity.STARTING for role in learners):
        return "The learner is starting, so wait a moment."
    if is_offline(status):
        return f"The learner is {learners[0]['activity']}, from Experiment.dataset. Its steps count updates."
    if all(role["activity"] == Activity.FOR_CLIENTS for role in collectors):
        return "No client is connected, so start a simulator."
    for name, table in status["tables"].items():
        if not table["queue"] and table["size"] < table["min_size"]:
            return f"Warming up {name}: {about_data(status, name)}."
    training, collecting = _busy(learners, Activity.TRAINING), _busy(collectors, Activity.COLLECTING)
    shares = f"(the learner is busy {training:.0%} of the time, collectors {collecting:.0%})"
    if max(training, collecting) < 0.5:
        return f"Transfer is the bottleneck {shares}: raise sequence_length or num_envs, or free some cores."
    if training > collecting:
        return f"The learner is the bottleneck {shares}: give it more threads or a GPU, or do fewer updates per step."
    return f"Collecting is the bottleneck {shares}: add collectors, or raise Experiment.num_envs."
