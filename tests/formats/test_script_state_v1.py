"""`v1_script_state/` holds a config that lists a script's changes to a module, and an array. Never write it again."""

import subprocess
import sys
from pathlib import Path

SAMPLE = Path(__file__).parent / "v1_script_state"
ROLE = """
from distrl.config.gin.resolve import checked
from distrl.config.gin.statements import read_statements
from distrl.config.python import changes
from distrl.config.run_settings import bind
statements = read_statements(["config.gin"], [])
changes.install(changes.recorded(statements))
experiment = bind(checked(statements)).experiment
print(experiment.env(**experiment.env_arguments).step(1)[1])
"""


def test_the_env_gets_the_scripts_values_and_its_array():
    done = subprocess.run([sys.executable, "-B", "-c", ROLE], cwd=SAMPLE, capture_output=True, text=True, check=True)
    assert float(done.stdout) == 3 * 2.0 + 0.25
