"""Choosing the best model by how near it gets to its goal, where rewards cannot choose."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback, EventCallback

from sb3_caif.data.observations import ObservationCodec, select_rows
from sb3_caif.data.sensors import ImageSensor

TRIAL_SCORE_WEIGHT = 1e-3  # of the goal score in an Optuna trial's value, so that it ranks only trials that tie
DISTANCE_WEIGHT = 0.1
FINAL_STEP_WEIGHT = 0.8


def measure_goal_distance(codec: ObservationCodec, observation: Any) -> float:
    """The root mean square difference between one observation and its nearest goal, which needs no model."""
    frames = codec.read_frames(observation)[0]
    goals = codec.read_goals(observation, 1)
    distances = np.zeros(len(goals.alternatives))
    for key in codec.goal_keys:
        sensor = codec.sensors[key]
        weights = sensor.to_weights(goals.masks[key]) if goals.masks else 1
        scale = sensor.layout.span if isinstance(sensor, ImageSensor) else 1
        errors = [(frames[key].astype(float) - goal[key]) / scale for goal in goals.alternatives]
        distances += [np.mean(weights * error**2) for error in errors]
    return math.sqrt(distances.min()) if goals.is_given.all() else 0.0


class GoalEvalCallback(EvalCallback):
    """An ``EvalCallback`` that also scores each evaluation from 0 to 1 by its goals, and breaks ties with that.

    The score is mostly the share of episodes that end at the goal, and for the rest their distance from it.
    While every reward has been the same, returns measure only the length of episodes, and the score alone decides.
    """

    _best = (-math.inf, -math.inf)  # the return and the goal score
    _rewards: frozenset[float] = frozenset()

    def _on_step(self) -> bool:
        if not (self.eval_freq > 0 and self.n_calls % self.eval_freq == 0):
            return True
        self._distances: dict[int, list[float]] = defaultdict(list)
        self._scores: list[float] = []
        self._best = (self.best_mean_reward, self._best[1])
        try:
            return super()._on_step()
        finally:
            if self.best_mean_reward == self.last_mean_reward and self._is_better():
                self._best = (self.last_mean_reward, self._get_score())
            self.best_mean_reward = self._best[0]
            if hasattr(self, "trial"):  # RL Zoo's TrialEvalCallback reports this next
                self.last_mean_reward += TRIAL_SCORE_WEIGHT * self._get_score()

    def _get_score(self) -> float:
        return float(np.mean(self._scores)) if self._scores else 0.0

    def _is_better(self) -> bool:
        if len(self._rewards) == 1:
            return self._get_score() > self._best[1]
        return (self.last_mean_reward, self._get_score()) > self._best

    def _log_success_callback(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        """``evaluate_policy`` calls this after each step of each environment."""
        super()._log_success_callback(locals_, globals_)
        index, info, policy = locals_["i"], locals_["info"], self.model.policy
        if len(self._rewards) < 2:
            self._rewards |= {float(locals_["reward"])}
        observation = (
            info["terminal_observation"] if locals_["done"] else select_rows(locals_["new_observations"], index)
        )
        distances = self._distances[index]
        distances.append(measure_goal_distance(policy.observations, observation))  # type: ignore[arg-type]
        if not locals_["done"]:
            return
        distance = FINAL_STEP_WEIGHT * distances[-1] + (1 - FINAL_STEP_WEIGHT) * np.mean(self._distances.pop(index))
        has_arrived = getattr(policy, "can_detect_arrival", False) and policy.assess_arrival(observation).is_reached  # type: ignore[operator]
        self._scores.append((1 - DISTANCE_WEIGHT) * has_arrived + DISTANCE_WEIGHT / (1 + distance))
        self.logger.record("eval/goal_score", self._get_score())
        # EvalCallback saves the model if its return is above best_mean_reward.
        if len(self._rewards) == 1:
            self.best_mean_reward = -math.inf if self._is_better() else math.inf
        else:
            is_nearer = self._get_score() > self._best[1]
            self.best_mean_reward = math.nextafter(self._best[0], -math.inf) if is_nearer else self._best[0]


def iterate_callbacks(callback: BaseCallback | None) -> Iterator[BaseCallback]:
    """``callback`` and every one nested in it."""
    if callback is not None:
        yield callback
        nested = [callback.callback] if isinstance(callback, EventCallback) else []
        for child in callback.callbacks if isinstance(callback, CallbackList) else nested:
            yield from iterate_callbacks(child)


def add_goal_scoring(callback: BaseCallback) -> None:
    """Make every ``EvalCallback`` in ``callback`` a ``GoalEvalCallback``, below whatever subclass it has."""
    for one in iterate_callbacks(callback):
        if isinstance(one, EvalCallback) and not isinstance(one, GoalEvalCallback):
            cls = type(one)
            one.__class__ = GoalEvalCallback if cls is EvalCallback else type(cls.__name__, (cls, GoalEvalCallback), {})
