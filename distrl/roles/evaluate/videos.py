"""Eval's videos for TensorBoard. The first eval is filmed, so an env that cannot render stops the run at once."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from distrl.acting.driver import Driver
from distrl.acting.evaluation import ActorCache, eval_seeds, greedy_seats
from distrl.config.run_spec import RunSpec
from distrl.core.errors import ConfigError
from distrl.envs.camera import Camera
from distrl.envs.slots import num_eval_envs
from distrl.monitoring.clip import Clip
from distrl.monitoring.metrics import Metrics
from distrl.population.policies import Lineup
from distrl.replay.messages import Publication
from distrl.system.stop import Stop

_MOST_DEATHS = 2  # While filming, in a row. One may have another cause.
_FIX = "To train without videos, set Runtime.video_period to None."


class EvalVideos:
    """Films an episode of each lineup, under the name of its first trained policy. Past versions are not filmed."""

    def __init__(self, run_spec: RunSpec, metrics: Metrics, folder: Path, stop: Stop) -> None:
        self.env_steps = 0
        self._run_spec = run_spec
        self._metrics = metrics
        self._stop = stop
        self._period = run_spec.runtime.video_period
        self._camera: Camera | None = None
        self._filmed: dict[str, tuple[int, bool]] = {}  # The period of each latest video, and whether it was final.
        self._actors = ActorCache()
        self._lineups: dict[str, Lineup] = {}  # By their first trained policy.
        for lineup in run_spec.lineups:
            if all(run_spec.policies[name].entry.kind != "past" for name in lineup.values()):
                self._lineups[next(name for name in lineup.values() if name in run_spec.trained)] = lineup
        # A graphics driver can abort or hang the process. This file has a byte for each attempt that has not returned.
        self._marker = folder / ".filming"
        if self._period and self._marker.exists() and self._marker.stat().st_size >= _MOST_DEATHS:
            self._marker.unlink()
            raise ConfigError(f"Eval has died while it was filming, twice. Try `distrl play --video`. {_FIX}")

    def film_due(self, judged: Sequence[str], newest: Mapping[str, Publication], limit: int | None = None) -> None:
        """Films the lineups whose period has come. An episode is cut after `limit` steps."""
        for lead, lineup in self._lineups.items():
            if not self._period or set(judged).isdisjoint(lineup.values()):
                continue
            period = newest[lead].clock.env_steps // self._period
            final = all(newest[name].final for name in lineup.values() if name in self._run_spec.trained)
            if self._filmed.get(lead) == (period, final):
                continue
            self._filmed[lead] = (period, final)
            try:
                with self._marker.open("ab") as marker:
                    marker.write(b".")
                self._film(lead, lineup, newest, limit)
            except ConfigError as error:
                raise ConfigError(f"{error} {_FIX}") from error.__cause__
            finally:
                self._marker.unlink(missing_ok=True)

    def close(self) -> None:
        """Closes the env that is filmed."""
        if self._camera:
            self._camera.close()
        self._camera = None

    def _film(self, lead: str, lineup: Lineup, newest: Mapping[str, Publication], limit: int | None) -> None:
        clip = Clip()
        experiment = self._run_spec.experiment
        envs = list(experiment.eval_envs().values())
        camera = self._camera = self._camera or Camera(envs[0], len(envs) * num_eval_envs(experiment))

        def take_frame() -> object:
            self.env_steps += 1
            clip.offer(camera.frame)
            return self._stop.reason

        seats = greedy_seats(self._run_spec, lineup, newest, self._actors)
        driver = Driver(camera.envs, seats, eval_seeds(experiment)[:1])
        driver.limit = limit
        if driver.run(max_episodes=1, until=take_frame):
            height, width, _ = clip.frames[0].shape
            self._metrics.write_gif(lead, "video", clip.gif(camera.fps), width, height, newest[lead].clock.env_steps)
