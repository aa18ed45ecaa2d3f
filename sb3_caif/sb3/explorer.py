"""How the agent acts when it is not following its policy: in the warm-up and in random exploration phases."""

from collections import Counter, defaultdict

import numpy as np

from sb3_caif.data.actions import ActionCodec

CANDIDATE_COUNT = 24
COUNTED_FRAME_LIMIT = 20_000


class Explorer:
    """Random actions, shaped to cover more states than white noise.

    Continuous actions are held for ``hold_steps`` steps on average, since white noise barely moves a body.
    With ``counts_visits``, a discrete action is one not yet tried from this exact frame, or else the one that
    led to the frame seen least. Where frames never repeat, that is a uniform choice.
    """

    def __init__(self, actions: ActionCodec, hold_steps: float, counts_visits: bool, rng: np.random.Generator) -> None:
        self.actions, self.hold_steps, self.rng = actions, hold_steps, rng
        self.counts_visits = counts_visits and bool(actions.choices)
        self._visit_counts: Counter[int | None] = Counter()
        self._outcomes: dict[int, dict[bytes, int]] = {}
        self._same_outcome_count = self._other_outcome_count = 1  # of actions that were repeated from a frame

    def choose_actions(self, frames: list[bytes], last_actions: np.ndarray, is_first: np.ndarray) -> np.ndarray:
        """An encoded action for each environment's packed frame."""
        if self.counts_visits:
            return np.stack([self._choose_least_visited(frame) for frame in frames])
        changes = is_first | (self.rng.random(len(frames)) * (1 if self.actions.choices else self.hold_steps) < 1)
        return np.where(changes[:, None], self.actions.sample(len(frames), self.rng), last_actions)

    def record_outcome(self, env_index: int, frame: bytes, action: np.ndarray, next_frame: bytes) -> None:
        """Count where an action led."""
        if self.counts_visits:
            outcomes = self._outcomes.setdefault(hash(frame), {})
            if (earlier := outcomes.get(action.tobytes())) is not None:
                self._same_outcome_count += earlier == hash(next_frame)
                self._other_outcome_count += earlier != hash(next_frame)
            outcomes[action.tobytes()] = hash(next_frame)
            self._visit_counts[hash(next_frame)] += 1

    def limit_counts(self, frame_limit: int = 0) -> None:
        """Free the counts, once training has begun."""
        if len(self._visit_counts) > frame_limit:
            self._visit_counts.clear()
            self._outcomes.clear()

    def _choose_least_visited(self, frame: bytes) -> np.ndarray:
        outcomes = self._outcomes.get(hash(frame), {})
        candidates = self.actions.sample(CANDIDATE_COUNT, self.rng)
        return min(candidates, key=lambda action: self._visit_counts[outcomes.get(action.tobytes())])


class VariedExplorer(Explorer):
    """Holds either kind of action, gentle or strong. It counts visits only while a frame and an action fix the next.

    A discrete action that usually changes the frame, and does not, is either blocked or moving along a corridor whose
    frames look alike. It is then repeated until the frame changes, with the probability that this has worked so far.
    """

    GAINS = (0.3, 1.0)
    OVERSHOOT = 1.3  # so that some actions lie on their bounds
    MAX_REPEATS = 12
    MIN_CHANGE_RATE = 0.25  # the share of its steps in which an action must change the frame, to be repeated

    def __init__(self, actions: ActionCodec, hold_steps: float, counts_visits: bool, rng: np.random.Generator) -> None:
        super().__init__(actions, hold_steps, counts_visits, rng)
        self._change_scores: defaultdict[bytes, float] = defaultdict(float)  # above 0 where that rate is exceeded
        self._repeats_left: Counter[int] = Counter()  # for each environment
        self._repetition_count = self._successful_repetition_count = 1

    def choose_actions(self, frames: list[bytes], last_actions: np.ndarray, is_first: np.ndarray) -> np.ndarray:
        count = len(frames)
        if self.counts_visits and self._same_outcome_count > 2 * self._other_outcome_count:
            actions = super().choose_actions(frames, last_actions, is_first)
            for index in np.flatnonzero(is_first).tolist():
                del self._repeats_left[index]
            is_held = np.array([self._repeats_left[index] > 0 for index in range(count)])
        else:
            self._repeats_left.clear()
            actions = self.actions.sample(count, self.rng)
            if not self.actions.choices:
                gains = self.rng.choice(self.GAINS, (count, 1))
                actions = (gains * (self.OVERSHOOT * actions).clip(-1, 1)).astype(np.float32)
            is_held = self.rng.random(count) * self.hold_steps >= 1
        return np.where((is_held & ~is_first)[:, None], last_actions, actions)

    def record_outcome(self, env_index: int, frame: bytes, action: np.ndarray, next_frame: bytes) -> None:
        if not self.counts_visits:
            return
        has_changed, repeats_left = frame != next_frame, self._repeats_left[env_index]
        if repeats_left:
            self._successful_repetition_count += has_changed
            repeats_left = 0 if has_changed else repeats_left - 1
        else:
            self._change_scores[action.tobytes()] += has_changed - self.MIN_CHANGE_RATE
            may_repeat = not has_changed and self._change_scores[action.tobytes()] > 0
            if may_repeat and self.rng.random() * self._repetition_count < self._successful_repetition_count:
                self._repetition_count, repeats_left = self._repetition_count + 1, self.MAX_REPEATS
        self._repeats_left[env_index] = repeats_left
        if not repeats_left:
            super().record_outcome(env_index, frame, action, next_frame)

    def limit_counts(self, frame_limit: int = COUNTED_FRAME_LIMIT) -> None:
        super().limit_counts(frame_limit)
