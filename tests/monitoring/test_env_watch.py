import types

from distrl.envs.batch import PlainEnvs
from distrl.system import env_progress
from tests.envs.toys import Altered, Counter, roll
from tests.replay.helpers import eventually


def test_the_timeout_is_for_one_env_and_not_for_the_batch(monkeypatch):
    """The watch's clock moves only inside the envs' steps, each of which lasts until the watch has looked."""
    clock = types.SimpleNamespace(now=0.0, readings=0)

    def read_clock():
        clock.readings += 1
        return clock.now

    def take(seconds):
        readings = clock.readings
        eventually(lambda: clock.readings > readings + 2)
        clock.now += seconds

    monkeypatch.setattr(env_progress, "_TICK_SECONDS", 0.001)
    monkeypatch.setattr(env_progress, "AwakeClock", lambda: read_clock)
    envs = PlainEnvs([Altered(Counter(9), lambda *result: take(0.5) or result) for _ in range(10)])
    hung = []
    with env_progress.EnvWatch(0.8, hung.append).running():
        roll(envs, 1)
        assert clock.now >= 5
        assert not hung
        with env_progress.during(env_progress.STEP):
            take(1.0)
            assert "in one step for 0.8 s" in str(eventually(lambda: hung)[0])
