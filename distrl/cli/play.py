"""`distrl play`."""

import json
import os
import sys
from typing import Any

from absl import flags as absl_flags

from distrl.cli import flags
from distrl.core.errors import ConfigError
from distrl.core.files import local_path
from distrl.core.process import stdout_to_stderr
from distrl.core.tenancy import sys_exit_refused


def _define(values: Any) -> None:
    absl_flags.DEFINE_string("root_dir", None, "The folder of a run. Required.", values)
    absl_flags.DEFINE_string("env", None, "An id, module:Id or module:function. Default: the run's env.", values)
    flags.define_count(values, "episodes", None, "Episodes to play. Default: as many as the run's eval.", least=1)
    absl_flags.DEFINE_string("checkpoint", "latest", "`latest`, `best`, or a checkpoint's env steps.", values)
    words = "Which policy, if the run has several. Its lineup plays along. Default: a population's best member."
    absl_flags.DEFINE_string("policy", None, words, values)
    flags.define_count(values, "seed", None, "Seeds the envs. Default: the run's, which gives eval's episodes.")
    absl_flags.DEFINE_string("video", None, "Film the episodes into this .mp4 or .gif file.", values)
    words = "Play from each seat against `random`, or against a run's policy, as in runs/a or runs/a@best."
    absl_flags.DEFINE_string("against", None, words, values)
    absl_flags.DEFINE_bool("json", False, "Print JSON.", values)


def command(usage: str, arguments: list[str]) -> int:
    values, _ = flags.parse(usage, arguments, _define)
    root = flags.required_root_dir(values).absolute()  # An env may move the process to another folder.
    video = None if values.video is None else local_path(values.video, "--video")
    if video and (video.suffix.lower() not in (".mp4", ".gif") or video.is_dir()):
        raise ConfigError(f"--video is {values.video!r}. Name a file that ends in .mp4 or .gif.")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    video_path = video and video.absolute()
    against = values.against
    if against not in (None, "random"):
        against = str(local_path(against, "--against").absolute())
    with stdout_to_stderr(), sys_exit_refused():
        from distrl.tools.playback import opened

        changes = {"env": values.env, "eval_episodes": values.episodes, "seed": values.seed}
        with opened(root, values.policy, values.checkpoint, changes, films=bool(video)) as playback:
            results = playback.against(against, video_path) if against else playback.results(video_path)
    about = {"policy": playback.policy, "checkpoint": values.checkpoint, "seed": playback.run_spec.experiment.seed}
    if against:
        lines = [
            f"{playback.policy} as {seat}, against {values.against}: {_record(one)}" for seat, one in results.items()
        ]
        if against != "random":
            lines.append("The policy is greedy and its opponent draws its actions, so to compare two, swap them too.")
        whole = about | {"against": values.against, "seats": results, "video": video and str(video)}
        print(json.dumps(whole, indent=2) if values.json else "\n".join(lines))
        return 0
    if values.json:
        rest = {"lineup": playback.lineup, "policies": results, "video": video and str(video)}
        sys.stdout.write(json.dumps(about | results[playback.policy] | rest, indent=2) + "\n")
        return 0
    for name, result in results.items():
        print(_describe(name, result))
    team = results[playback.policy].get("team_return_mean")
    if team is not None:
        print(f"Team return: {team:,.2f}.")
    if video:
        print(f"Wrote {video}.")
    return 0


def _record(result: dict[str, Any]) -> str:
    shares = ", ".join(f"{result[kind]:.1%} {kind}" for kind in ("wins", "draws", "losses"))
    return f"{shares}, over {result['episodes']:,} game{'s' * (result['episodes'] > 1)}."


def _describe(name: str, result: dict[str, Any]) -> str:
    who = f"{name} (frozen)" if result["frozen"] else f"{name} at {result['env_steps']:,} steps"
    count = result["episodes"]
    if not count:
        return f"{who}: took part in no episode."
    shaped = f" Shaped for training: {result['shaped_return_mean']:,.2f}." if "shaped_return_mean" in result else ""
    cut = f" {result['cut_share']:.0%} were cut at {result['cut_at']:,.0f} steps." if "cut_at" in result else ""
    return (
        f"{who}: return {result['return_mean']:,.2f} ± {result['return_std']:,.2f} "
        f"({result['return_min']:,.2f} to {result['return_max']:,.2f}), length {result['length_mean']:,.1f}, "
        f"over {count:,} episode{'s' * (count > 1)}.{shaped}{cut}"
    )
