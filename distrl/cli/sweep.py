"""`distrl sweep`."""

import shlex
import sys
from pathlib import Path
from typing import Any

from absl import flags as absl_flags

from distrl.cli import flags
from distrl.core.errors import Interrupted
from distrl.core.files import root_dir


def _define(values: Any) -> None:
    words = "A setting and its values: 'PPO.gamma=[0.9, 0.99]', or uniform(LOW, HIGH) or log(LOW, HIGH). Repeatable."
    absl_flags.DEFINE_multi_string("vary", [], words, values)
    flags.define_count(values, "seeds", 1, "Runs in each trial. Without --vary there is one trial.", least=1)
    flags.define_count(values, "trials", None, "How many to search through. Default: the whole grid, or 20.", least=1)
    flags.define_count(values, "jobs", None, "Runs at a time. Default: as the cores and the memory allow.", least=1)
    absl_flags.DEFINE_bool("prune", None, "End trials that fall below the median. Default: in a search only.", values)
    absl_flags.DEFINE_string("metric", "return_mean", "The field of the final eval's row to maximise.", values)
    absl_flags.DEFINE_string("storage", None, "The URL of an Optuna database that several machines share.", values)


def command(usage: str, arguments: list[str]) -> int:
    values, _ = flags.parse(
        usage, arguments, _define, flags.config_flags, flags.root_flag, flags.process_flags, flags.key_flag
    )
    from distrl.config.setup import Setup
    from distrl.launch import folders
    from distrl.launch.local import read_setup
    from distrl.sweeps.runner import Runner, Sweep
    from distrl.sweeps.space import Values, corners, read_flags

    def make_setup(varied: Values) -> Setup:
        return read_setup(values.gin_file, [*flags.bindings(values), *(f"{key} = {x!r}" for key, x in varied.items())])

    root, space, call = root_dir(values.root_dir, values.gin_file), read_flags(values.vary), None
    if not values.root_dir:
        first = make_setup(next(corners(space)))
        root, call = folders.default_folder(Path(f"{root}_sweep"), first, space), folders.call_of(first, space)
    sweep = Sweep(**{name: values[name].value for name in Sweep.__dataclass_fields__})
    try:
        Runner(sweep, space, make_setup, root, call).run()
    except Interrupted as error:
        print("Interrupted. The same command resumes the sweep.", file=sys.stderr)
        return error.exit_code
    print(f"Results are in {root / 'results.csv'} and {root / 'results.png'}.")
    print(f"  Train   {shlex.join(['distrl', 'run', f'--gin_file={root}/best.gin'])}")
    print(f"  Plot    {shlex.join(['distrl', 'plot', str(root)])}")
    if (root / "best").exists():
        print(f"  Play    {shlex.join(['distrl', 'play', f'--root_dir={root}/best'])}")
    return 0
