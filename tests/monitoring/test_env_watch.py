import time

from distrl.envs.batch import PlainEnvs
from distrl.system import env_progress
from tests.envs.toys import Altered, Counter, roll
from tests.replay.helpers import eventually


def test_the_timeout_is_for_one_env_and_not_for_the_batch(monkeypatch):
    monkeypatch.setattr(env_progress, "_TICK_SECONDS", 0.02)
    envs, hung = PlainEnvs([Altered(Counter(9), lambda *result: time.sleep(0.02) or result) for _ in range(60)]), []
    with env_progress.EnvWatch(0.8, hung.append).running(), env_progress.during(env_progress.STEP):
        roll(envs, 1)
        assert not hung
        assert "in one step for 0.8 s" in str(eventually(lambda: hung)[0])
