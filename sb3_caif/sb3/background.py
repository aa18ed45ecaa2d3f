"""Updates in a thread of their own, so that a control loop never waits for one."""

import copy
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from sb3_caif.models.agent import Agent

PUBLISH_INTERVAL_SECONDS = 0.25


class BackgroundTrainer:
    """Does the updates that are requested, one at a time, and publishes snapshots of the weights to act with.

    PyTorch releases the interpreter lock inside every operator, so a thread is enough, and it shares replay.

    :param update: Does one update of ``agent``, holding ``lock``, and returns what to log.
    """

    def __init__(self, agent: Agent, update: Callable[[], Any], lock: threading.RLock) -> None:
        self._agent, self._update, self._lock = agent, update, lock
        self.snapshot = self._copy_agent()
        self.results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._condition, self._requested_count = threading.Condition(), 0
        self._is_stopping = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="sb3_caif-learner", daemon=True)
        self._thread.start()

    def request_updates(self, count: int) -> None:
        """Add to the updates that are due."""
        with self._condition:
            self._requested_count += count
            self._condition.notify_all()

    def raise_error(self) -> None:
        """Raise, in the calling thread, the error that ended the updates, if one has."""
        if self._error is not None:
            raise self._error

    def wait_until_idle(self) -> None:
        """Return when no update is due."""
        with self._condition:
            self._condition.wait_for(lambda: not self._requested_count or self._error is not None)
        self.raise_error()

    def stop(self) -> int:
        """Finish the update in progress and end the thread. Returns the updates that are still due."""
        with self._condition:
            self._is_stopping = True
            self._condition.notify_all()
        self._thread.join()
        return self._requested_count

    def _copy_agent(self) -> Agent:
        """A new object each time, so that acting never sees weights from two updates."""
        world, exemplars = self._agent.world, self._agent.exemplars
        constants = [
            world.observations,
            self._agent.actions,
            exemplars and exemplars.sensors,
            exemplars and exemplars.frames,
        ]
        with self._lock:
            return copy.deepcopy(self._agent, {id(constant): constant for constant in constants})

    def _run(self) -> None:
        published_at = time.monotonic()
        try:
            while True:
                with self._condition:
                    self._condition.wait_for(lambda: self._requested_count or self._is_stopping)
                    if self._is_stopping:
                        return
                self.results.put(self._update())
                if self._requested_count == 1 or time.monotonic() - published_at > PUBLISH_INTERVAL_SECONDS:
                    self.snapshot, published_at = self._copy_agent(), time.monotonic()
                self.request_updates(-1)
                time.sleep(1e-4)  # locks are not fair, and a save or predict in a callback may be waiting for this one
        except BaseException as error:
            self._error = error
            self.request_updates(0)
