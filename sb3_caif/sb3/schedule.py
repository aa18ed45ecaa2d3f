"""What each training environment is doing: pursuing its goal, practising on a replayed one, or exploring."""

import numpy as np


class ExplorationSchedule:
    """Divides each environment's steps into periods that pursue a goal and then end with an exploration phase.

    An agent that holds its goal, or is stuck short of it, would otherwise fill replay with that one state, and never
    correct what its model believes about the rest of the world.
    """

    period_steps = 100

    def __init__(self, env_count: int, is_discrete: bool, rng: np.random.Generator) -> None:
        self.is_discrete, self.rng = is_discrete, rng
        self.step_counts = np.zeros(env_count, int)
        self.is_practising = np.zeros(env_count, bool)  # the period pursues a replayed frame
        self.policy_steps = np.zeros(env_count)  # with which the period begins

    def start_periods(self, fraction: float) -> np.ndarray:
        """Plan the periods that begin at this step, given ``detour_fraction``. Returns which environments have one."""
        self.policy_steps[:] = self.period_steps * (1 - fraction)
        return self.step_counts % self.period_steps == 0

    def advance(self, dones: np.ndarray, ended_at_goal: np.ndarray) -> None:
        """Count a step. With discrete actions, short episodes are left whole.

        :param ended_at_goal: Where an episode that had a goal reached a terminal state, which begins a new period.
        """
        self.step_counts = np.where(ended_at_goal & self.is_discrete, 0, self.step_counts + 1)

    def get_exploring(self, is_curious: bool) -> tuple[np.ndarray, np.ndarray]:
        """Which environments are exploring by curiosity, and which at random.

        With continuous actions the two alternate, since random actions show best what each action does.
        """
        periods, steps = np.divmod(self.step_counts, self.period_steps)
        is_exploring = steps >= self.policy_steps
        by_curiosity = is_exploring & is_curious & (self.is_discrete | (periods % 2 == 0))
        return by_curiosity, is_exploring & ~by_curiosity

    def get_pursuit_ends(self) -> np.ndarray:
        """Where this step is the last of a whole pursuit of the goal."""
        is_last = self.step_counts % self.period_steps + 1 == np.ceil(self.policy_steps)
        return is_last & ~self.is_practising


class PracticeSchedule(ExplorationSchedule):
    """Some periods follow curiosity, a replayed frame, or the goal for a random time, and then act at random."""

    period_steps = 60
    PRACTICE_STEPS = 40
    CURIOUS_SHARE = 0.5  # of the periods that do not pursue the goal
    CUT_FRACTION = 0.2  # of the periods, which pursue the goal for a random time
    REPEAT_PROBABILITY = 0.6  # that a period is like the last one of its episode, so that momentum can build up

    def __init__(self, env_count: int, is_discrete: bool, rng: np.random.Generator) -> None:
        super().__init__(env_count, is_discrete, rng)
        self.is_curious = np.zeros(env_count, bool)

    def start_periods(self, fraction: float) -> np.ndarray:
        starts = self.step_counts % self.period_steps == 0
        for index in np.flatnonzero(starts):
            if self.step_counts[index] and self.rng.random() < self.REPEAT_PROBABILITY:
                continue
            draw = self.rng.random()
            self.is_practising[index], self.is_curious[index] = draw < fraction, draw < fraction * self.CURIOUS_SHARE
            is_cut_short = draw < fraction + min(self.CUT_FRACTION, fraction)
            goal_steps = self.rng.integers(self.period_steps - 10) if is_cut_short else self.period_steps
            self.policy_steps[index] = self.PRACTICE_STEPS if draw < fraction else goal_steps
        return starts

    def advance(self, dones: np.ndarray, ended_at_goal: np.ndarray) -> None:
        self.step_counts = np.where(dones, 0, self.step_counts + 1)

    def get_exploring(self, is_curious: bool) -> tuple[np.ndarray, np.ndarray]:
        at_random = self.step_counts % self.period_steps >= self.policy_steps
        return self.is_curious & is_curious & ~at_random, at_random

    def get_pursuit_ends(self) -> np.ndarray:
        return super().get_pursuit_ends() & (self.policy_steps == self.period_steps)
