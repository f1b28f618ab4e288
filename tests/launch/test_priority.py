"""How many collectors on a few cores make way for the other roles."""

import os
import time

import pytest

from distrl.launch.children import Child
from distrl.launch.local.watchdog import Priorities


@pytest.mark.parametrize(("cores", "nice"), [(8, 0), (2, 3)])
def test_collectors_together_weigh_one_process_for_each_core_also_after_a_restart(cores, nice):
    children = [Child(role, role, ["sleep", "60"]) for role in ["train", "eval", *["collect"] * 4]]

    def lowered_by():
        for _ in children:  # Without root, each call may get to only one.
            priorities.apply()
            time.sleep(0.11)
        return [os.getpriority(os.PRIO_PROCESS, child.process.pid) - os.nice(0) for child in children]

    try:
        known = children[:3]
        priorities = Priorities(known, cores)
        priorities.apply()
        known += children[3:]  # As with --num_collectors=auto.
        assert lowered_by() == [0, 0, *[nice] * 4]
        children[-1].close()
        children[-1].start()
        assert lowered_by() == [0, 0, *[nice] * 4]
    finally:
        [child.close() for child in children]
