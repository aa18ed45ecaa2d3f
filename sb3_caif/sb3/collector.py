"""Acting in the training environments and writing what happens to replay."""

from collections import deque
from typing import Any

import numpy as np
import torch as th

from sb3_caif.data.observations import Frames, Goals, count_rows, select_rows, to_tensors
from sb3_caif.data.replay import SequenceReplay
from sb3_caif.data.sampling import sample_surprising_rows
from sb3_caif.models.agent import Agent
from sb3_caif.models.config import Settings
from sb3_caif.networks.noise import use_generator
from sb3_caif.sb3.explorer import Explorer, VariedExplorer
from sb3_caif.sb3.schedule import ExplorationSchedule, PracticeSchedule

CANDIDATE_COUNT = 384  # rows among which a practice goal is chosen
ARRIVAL_WINDOW = 20  # pursuits


class Collector:
    """Holds each environment's recurrent state between steps, and the random generators of acting.

    Whenever the stream of observations is broken (a reset, a new environment, an interrupted step,
    a reloaded replay), the next frame begins a new episode, so that replay never splices two.
    """

    goals: Goals  # that the environments show
    _schedule: ExplorationSchedule
    _practice_goals: Frames
    _state: tuple[np.ndarray, ...]
    _asked_actions: np.ndarray  # the explorer's last ones, before any limits

    def __init__(self, agent: Agent, replay: SequenceReplay, settings: Settings) -> None:
        self.agent, self.codec, self.replay = agent, agent.world.observations, replay
        self.rng, self.generator = np.random.default_rng(), th.Generator(agent.updates.device)
        explorer_class = VariedExplorer if agent.world.uses_practice_goals else Explorer
        self.explorer = explorer_class(agent.actions, settings["action_hold"], settings["curious_warmup"], self.rng)
        # For each recent pursuit of the goal, whether it arrived, and the estimate of the steps left.
        self.arrivals: deque[tuple[float, float]] = deque(maxlen=ARRIVAL_WINDOW)
        self._is_first = np.ones(0, bool)
        self._observation: Any = None  # the very object that the last recorded step ended on

    def seed(self, seed: int | None) -> None:
        """Seed both generators, apart from those of the updates."""
        self.rng.bit_generator.state = np.random.PCG64(None if seed is None else [seed, 1]).state
        self.generator.manual_seed(int(self.rng.integers(2**63)))

    def set_replay(self, replay: SequenceReplay) -> None:
        """Write to another replay from now on, beginning a new sequence even in the middle of a step."""
        self.replay = replay
        self._is_first = np.ones_like(self._is_first)

    def is_at(self, observation: Any) -> bool:
        """Whether the last step was recorded in full and ended on ``observation``."""
        return observation is self._observation

    def choose_actions(self, observation: Any, settings: Settings) -> np.ndarray:
        """Encoded actions: the explorer's until the agent has had an update, and then as the schedule says."""
        agent, is_trained = self.agent, bool(self.agent.updates)
        if not self.is_at(observation):
            self._start_stream(observation)
        self._observation = None
        for index in np.flatnonzero(self._schedule.start_periods(settings["detour_fraction"])):
            if self.replay.steps and (self._schedule.is_practising[index] or not self.goals.is_given[index]):
                frames = self._sample_practice_goal(is_trained and bool(self._schedule.is_practising[index]))
                for key, part in self._practice_goals.items():
                    part[index] = frames[key][0]
        is_curious = settings["curious_fraction"] > 0 and agent.world.has_curiosity
        by_curiosity, at_random = self._schedule.get_exploring(is_curious)
        self._is_random, last_actions = at_random | (not is_trained), self._state[1]
        is_missing = ~self.goals.is_given & (not agent.world.reads_rewards)
        self._stored_goals = self._substitute_practice_goals(agent.complete_goals(self.goals), is_missing)
        if is_trained:  # its belief may begin empty in mid-episode, as in every training sequence
            goals = Goals(
                self._substitute_practice_goals(self._stored_goals, self._schedule.is_practising), ~by_curiosity
            )
            with use_generator(self.generator):
                self._state = agent.act_on_arrays(self._frames, goals, self._state, sample=True)
        if self._is_random.any():
            actions = self._asked_actions = self.explorer.choose_actions(
                self._packed, self._asked_actions if agent.limits else last_actions, self._is_first
            )
            if agent.limits:
                actions = agent.limits.apply(th.from_numpy(actions), th.from_numpy(last_actions)).numpy()
            self._state = self._state[0], np.where(self._is_random[:, None], actions, self._state[1]), self._state[2]
        return self._state[1]

    def record_step(
        self, observation: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        """Store the step that followed ``choose_actions``. Only the vector environment's own ``infos`` are read."""
        if not np.isfinite(rewards).all():
            raise ValueError(f"The environment returned a reward that is not finite: {rewards}.")
        previous_frames, previous_goals, pool, schedule = self._packed, self.goals, self.replay.pool, self._schedule
        self._read_observation(observation)
        terminated, ends_pursuit = np.zeros(len(dones), bool), schedule.get_pursuit_ends()
        for index, action in enumerate(self._state[1]):
            frames, packed, info = select_rows(self._frames, slice(index, index + 1)), self._packed[index], infos[index]
            if dones[index]:
                if info.get("is_last_frame_lost"):
                    continue
                frames = self.codec.read_frames(info["terminal_observation"])[0]
                packed, terminated[index] = pool.pack(frames, 0), not info.get("TimeLimit.truncated", False)
            # A row holds one goal, so those that all count as success take turns.
            alternatives = self._stored_goals or [{}]
            goal_frames = select_rows(alternatives[self.replay.rows_added // len(dones) % len(alternatives)], [index])
            goal = pool.pack(self.codec.fill_frames(goal_frames, count=1), 0)
            if self._is_first[index]:
                self.replay.add(index, previous_frames[index], goal)
            self.replay.add(index, packed, goal, action, bool(terminated[index]), reward=rewards[index])
            if self._is_random[index]:
                self.explorer.record_outcome(index, previous_frames[index], action, packed)
            elif ends_pursuit[index] or (dones[index] and not schedule.is_practising[index]):
                self._record_arrival(frames, previous_goals, index)
        self._is_first = np.array(dones, bool)
        schedule.advance(self._is_first, terminated & previous_goals.is_given)
        if self._is_first.any():
            self._state = tuple(part * ~self._is_first[:, None] for part in self._state)
        self._observation = observation

    def _start_stream(self, observation: Any) -> None:
        self._read_observation(observation)
        count, agent = len(self._packed), self.agent
        self._state = tuple(np.zeros((count, size), np.float32) for size in agent.get_state_sizes())
        self._is_first, self._asked_actions = np.ones(count, bool), self._state[1]
        schedule_class = PracticeSchedule if agent.world.uses_practice_goals else ExplorationSchedule
        self._schedule = schedule_class(count, agent.is_discrete, self.rng)
        self._practice_goals = {key: self._frames[key].copy() for key in self.codec.goal_keys}

    def _read_observation(self, observation: Any) -> None:
        frames = self.codec.read_frames(observation)[0]
        self._frames, self.goals = frames, self.codec.read_goals(observation, count_rows(frames))
        self._packed = [self.replay.pool.pack(frames, index) for index in range(count_rows(frames))]

    def _record_arrival(self, frames: Frames, goals: Goals, index: int) -> None:
        agent, rows = self.agent, slice(index, index + 1)
        if agent.exemplars is not None and agent.exemplars.radius > 0 and goals.is_given[index]:
            alternatives = [select_rows(goal, rows) for goal in goals.alternatives]
            own_goals = Goals(alternatives, goals.is_given[rows], goals.masks and select_rows(goals.masks, rows))
            with th.inference_mode():
                arrival = agent.assess_arrival(
                    to_tensors(frames, agent.updates.device), agent.to_goal_tensors(own_goals)
                )
            self.arrivals.append((float(arrival.is_reached), float(arrival.step_count)))

    def _substitute_practice_goals(self, alternatives: list[Frames], where: np.ndarray) -> list[Frames]:
        if where.all():
            return [self._practice_goals]
        if where.any():
            alternatives = [{key: part.copy() for key, part in goal.items()} for goal in alternatives]
            for goal in alternatives:
                for key, part in goal.items():
                    part[where] = self._practice_goals[key][where]
        return alternatives

    def _sample_practice_goal(self, is_surprising: bool) -> Frames:
        """A frame that surprised the model, or else any distinct frame."""
        replay, rng = self.replay, self.rng
        with replay.lock:
            if is_surprising:
                rows = sample_surprising_rows(replay, 1, rng, exponent=3)
            else:
                rows = rng.integers(replay.oldest, replay.rows_added, CANDIDATE_COUNT)
            return replay.pool.gather(rng.choice(np.unique(replay.columns["frame"][rows % replay.capacity]), 1))
