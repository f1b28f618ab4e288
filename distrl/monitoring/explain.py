"""Puts a run's status into words: why a role waits, and what holds the run back. Pure functions."""

import math

from distrl.monitoring.reporter import ACTING, Activity
from distrl.monitoring.status import SILENT_SECONDS, RoleStatus, Status

_LONG_UPDATE_SECONDS = 120.0


def present(status: Status, kind: str) -> list[RoleStatus]:
    """Returns the roles of a kind that have not left, including silent ones."""
    return [role for role in status["roles"] if role["role"] == kind and role["state"] != "left"]


def alive(status: Status, kind: str) -> list[RoleStatus]:
    """Returns the roles of a kind whose heartbeats arrive."""
    return [role for role in present(status, kind) if role["state"] == "alive"]


def policy_counters(status: Status, kind: str, policy: str, name: str) -> list[float]:
    """Returns one counter of a policy, from each living role of a kind that has it."""
    each = (role["policies"].get(policy, {}) for role in alive(status, kind))
    return [counters[name] for counters in each if name in counters]


def is_offline(status: Status) -> bool:
    """Returns whether the run learns from a dataset."""
    return any(table.get("offline") for table in status["tables"].values())


def trouble(role: RoleStatus) -> str | None:
    """Returns what is wrong with a role, if it is silent or stuck."""
    name = role["name"]
    stalled = role["stalled"]
    if role["state"] == "silent":
        return f"{name} has sent no heartbeat for {role['heartbeat_age']:.0f} s: it is dead, frozen or cut off"
    if role["state"] == "left":
        return None
    if role["activity"] in ACTING and stalled > SILENT_SECONDS:
        return f"{name} has been in one env step for {stalled:.0f} s: its env is very slow, or hung"
    if role["activity"] == Activity.TRAINING and stalled > _LONG_UPDATE_SECONDS:
        return f"{name} has been in one update for {stalled:.0f} s: it is very slow, or hung"
    return None


def troubles(status: Status, *kinds: str) -> list[str]:
    """Returns the `trouble` of each role of these kinds that has any."""
    return [words for kind in kinds for role in present(status, kind) if (words := trouble(role))]


def _doing(role: RoleStatus) -> str:
    return f"{role['name']} is {role['activity']}"


def about_learner(status: Status, policy: str) -> str:
    """Returns a clause on what a policy's learner is doing, or on why it is not."""
    learners = [role for role in present(status, "train") if policy in role["policies"]]
    if not learners:
        return "no learner is connected. Start distrl-train with the same --server and gin flags"
    learner = min(learners, key=lambda role: role["heartbeat_age"])
    if words := trouble(learner):
        return f"{words}. Resume or restart it"
    if learner["activity"] == Activity.TRAINING and learner["stalled"] > SILENT_SECONDS:
        return f"{learner['name']} has been in one update for {learner['stalled']:.0f} s; the first also compiles"
    return f"{_doing(learner)}, at {learner['updates_per_second']:,.0f} updates/s"


def about_data(status: Status, table_name: str) -> str:
    """Returns a clause on how many steps the learner has and needs, and how fast they come."""
    table = status["tables"][table_name]
    length = table["steps_per_item"]
    policy = table["policy"]
    if table["size"] < table["min_size"] and not table["queue"]:
        have = table["size"] * length
        need = table["min_size"] * length
    else:
        # Each step written earns the learner this many steps of samples.
        earned = table["samples_per_insert"]
        have = int(sum(policy_counters(status, "train", policy, "held")) * length / earned)
        need = math.ceil(table["batch"] * length / earned)
    amount = f"{have:,} of {need:,} steps"
    collectors = alive(status, "collect")
    rate = sum(role["env_steps_per_second"] for role in collectors if role["stalled"] < SILENT_SECONDS)
    stuck = troubles(status, "collect")[:3]
    if rate > 0:
        who = "1 collector writes" if len(collectors) == 1 else f"{len(collectors)} collectors write"
        filling = f"filling: {who} {rate:,.{0 if rate >= 10 else 1}f} steps/s"
        unsent = sum(policy_counters(status, "collect", policy, "unsent"))
        seconds_left = max(1, (need - have - unsent) / rate)
        return "; ".join([amount, filling, *stuck, f"about {seconds_left:,.0f} s left"])
    if not collectors and not stuck:
        return f"{amount}; nobody is writing. Start distrl-collect with the same --server and gin flags"
    if not stuck and all(role["activity"] == Activity.FOR_CLIENTS for role in collectors):
        return f"{amount}; nobody is writing, since no client is connected"
    doing = stuck or [*map(_doing, collectors[:3])]
    return f"{amount}; nobody is writing: {'; '.join(doing)}. If that lasts, restart or add collectors"


def explain_wait(status: Status, activity: str, table: str) -> str:
    """Returns a sentence on why a role waits, and what to do about it. Its arguments are those of `Reporter.doing`."""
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
    if activity == Activity.FOR_TURN:
        found = troubles(status, "train", "collect", "eval")[:3]
        return "; ".join([f"waiting for {table}, since Runtime.repeatable fixes the order", *found]) + "."
    return f"{activity} to acknowledge this role."


def waits_for_start(status: Status, activity: str) -> bool:
    """Returns whether a role waits only because a healthy learner is still building or compiling."""
    is_for_learner = activity in (Activity.FOR_WEIGHTS, Activity.FOR_ROOM, Activity.FOR_TURN)
    return is_for_learner and not problems(status) and any(map(is_starting, alive(status, "train")))


def is_starting(learner: RoleStatus) -> bool:
    """Returns whether a learner has yet to finish its first update."""
    is_first_update = learner["activity"] == Activity.TRAINING and learner.get("updates", 0) <= 1
    return learner["activity"] in (Activity.STARTING, Activity.FOR_SERVER) or is_first_update


def is_starved(status: Status, policy: str) -> bool:
    """Returns whether a policy's learner waits for data."""
    return any(role["activity"] == Activity.FOR_DATA and policy in role["policies"] for role in alive(status, "train"))


def problems(status: Status) -> list[str]:
    """Returns whatever keeps the run from being healthy. A run may do without eval."""
    if status["outcome"]:
        return ["training has diverged"] if status["outcome"] == "diverged" else []
    found = troubles(status, "train", "collect", "eval")
    trained = {policy for role in present(status, "train") for policy in role["policies"]}
    if untrained := [table["policy"] for table in status["tables"].values() if table["policy"] not in trained]:
        found.insert(0, "no learner is connected" + (f" for {', '.join(untrained)}" if trained else ""))
    incomplete = [role for role in alive(status, "train") if role["activity"] == Activity.FOR_WORKERS]
    found += map(_doing, incomplete)
    if not present(status, "collect") and not is_offline(status):
        found.append("no collector is connected")
    return found


def policy_lags(status: Status) -> dict[str, float | None]:
    """Returns how many versions old each policy's acting weights are, by its learner or else its collectors."""
    lags = {}
    for table in status["tables"].values():
        policy = table["policy"]
        known = policy_counters(status, "train", policy, "lag") or policy_counters(status, "collect", policy, "lag")
        lags[policy] = max(known, default=None)
    return lags


def time_share(roles: list[RoleStatus], activity: str) -> float:
    """Returns the mean share of their time that the roles have lately spent on an activity."""
    return sum(role["time_shares"].get(activity, 0.0) for role in roles) / max(len(roles), 1)


def warming_up(status: Status) -> str | None:
    """Returns a replay table that has too few items to be sampled, if there is one."""
    tables = status["tables"].items()
    return next((name for name, table in tables if not table["queue"] and table["size"] < table["min_size"]), None)


def bottleneck(status: Status) -> str:
    """Returns one sentence on what holds the run back, and what to do about it."""
    if status["outcome"]:
        return f"Training has {status['outcome']}."
    if found := problems(status):
        return f"Not healthy: {'; '.join(found[:3])}; start, resume or restart {'them' if found[1:] else 'it'}."
    learners = alive(status, "train")
    collectors = alive(status, "collect")
    if any(role["activity"] == Activity.STARTING for role in learners):
        return "The learner is starting, so wait a moment."
    if is_offline(status):
        return f"The learner is {learners[0]['activity']}, from Experiment.dataset. Its steps count updates."
    if all(role["activity"] == Activity.FOR_CLIENTS for role in collectors):
        return "No client is connected, so start a simulator."
    if name := warming_up(status):
        return f"Warming up {name}: {about_data(status, name)}."
    training = time_share(learners, Activity.TRAINING)
    collecting = time_share(collectors, Activity.COLLECTING)
    shares = f"(the learner is busy {training:.0%} of the time, collectors {collecting:.0%})"
    if max(training, collecting) < 0.5:
        return f"Transfer is the bottleneck {shares}: raise sequence_length or num_envs, or free some cores."
    if training > collecting:
        return f"The learner is the bottleneck {shares}: give it more threads or a GPU, or do fewer updates per step."
    return f"Collecting is the bottleneck {shares}: add collectors, or raise Experiment.num_envs."
