"""`distrl.Client`."""

import weakref
from typing import Any

from distrl.core import nests
from distrl.envs.spaces import REWARD, EnvError, conform, stack, unstack
from distrl.outside.protocol import START, STEP, TERMINATED, TRUNCATED, Request
from distrl.outside.session import Finished, Session


class Client:
    """For a simulator that owns the loop. Each client plays one episode at a time, from one thread at a time.

    It connects on first use, and again if the collector restarts. A call raises `ValueError` for a bad observation,
    after which the episode can go on, `TimeoutError` with the reason, or `Client.Finished` once training is over.
    For a run on another host, or of another user, set `DISTRL_KEY` to its key.

    Args:
        address: `"HOST:PORT"` of a collector, at `Runtime.client_port` for the first.
        greedy: Take the best actions in place of sampled ones. Such episodes are the run's eval, and are not stored.
        timeout: Seconds that one call may wait.
    """

    Finished = Finished

    def __init__(self, address: str, *, greedy: bool = False, timeout: float = 600.0) -> None:
        self._session = Session(address, {"num_envs": 1, "greedy": bool(greedy)}, timeout)
        self._is_playing = False
        weakref.finalize(self, self._session.close)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, observation: Any) -> Any:
        """Begins an episode, and returns the first action. An unfinished episode is stored as truncated."""
        return self._ask(START, observation, 0.0)

    def step(self, observation: Any, reward: float) -> Any:
        """Takes what followed the last action, and returns the next."""
        return self._ask(STEP, observation, reward)

    def end(self, observation: Any, reward: float, terminated: bool = True) -> None:
        """Takes what followed the last action. With `terminated=False`, the episode was only cut short."""
        self._ask(TERMINATED if terminated else TRUNCATED, observation, reward)

    def close(self) -> None:
        """Leaves the run. An unfinished episode is stored as truncated."""
        self._is_playing = False
        self._session.close()

    def _ask(self, kind: int, observation: Any, reward: Any) -> Any:
        if kind != START and not self._is_playing:
            raise ValueError("No episode is under way. Call start(observation) first.")
        session, actions = self._session, None
        session.begin_waiting()
        while actions is None:
            session.connect()
            try:
                arrays = nests.leaves(stack(session.observation.spec, [observation], "observation"))
                rewards = conform(REWARD, [reward], 1, "reward").tolist()
            except EnvError as error:
                raise ValueError(error.about("The")) from None
            actions = session.ask(
                Request(kinds=[kind], rewards=rewards, observation=session.observation.encode(arrays))
            )
        self._is_playing = kind in (START, STEP)
        return unstack(actions)[0]
