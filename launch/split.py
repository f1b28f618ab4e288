#!/usr/bin/env python3
"""Train with the server and the learner in Docker, and with collectors and eval on this machine.

It is `distrl run` for machines that Reverb has no build for. Start it with the Python that has distrl and your env.
A learner on torch stays on this machine too.
"""

import shlex
import sys
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path[0] = str(CHECKOUT)  # The containers get this copy of distrl too, so both sides run the same code.

try:
    from distrl.cli import flags
    from distrl.cli.main import run_and_exit
    from distrl.config.earlier_defaults import with_earlier_defaults
    from distrl.config.gin.resolve import read_config
    from distrl.config.run_settings import bind
    from distrl.core.errors import Interrupted
    from distrl.launch.compose.split import Project
    from distrl.launch.folders import default_folder
    from distrl.launch.local.display import closing_words
    from distrl.launch.local.run import run_processes
    from distrl.system.files import root_dir
except ImportError as error:
    print(f"distrl: {sys.executable} lacks {error.name}. Run: python -m pip install {CHECKOUT}", file=sys.stderr)
    sys.exit(2)


def define_flags(values: Any) -> None:
    flags.define_count(values, "num_collectors", 1, "Collector processes on this machine.", least=1)
    flags.define_count(values, "num_learners", 1, "Learners, which divide the policies.", least=1)


def main(arguments: list[str]) -> int:
    command = shlex.join(["python", sys.argv[0]])
    usage = f"Usage: {command} [flags]\n\n{__doc__}"
    values, _ = flags.parse(usage, arguments, flags.config_flags, flags.root_flag, flags.key_flag, define_flags)
    root = root_dir(values.root_dir, values.gin_file)
    setup = bind(read_config(values.gin_file, flags.bindings(values)))
    root = root if values.root_dir else default_folder(root, setup)
    setup = with_earlier_defaults(setup, root)
    code = 0
    try:
        run_processes(setup, root, values.num_collectors, values.num_learners, Project(CHECKOUT, root))
    except Interrupted as error:
        code = error.exit_code
    print(closing_words(root, arguments).replace("distrl run", command, 1), file=sys.stderr if code else sys.stdout)
    return code


if __name__ == "__main__":
    run_and_exit(main)
