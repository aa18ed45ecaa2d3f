"""Questions to a world model. None draws from the agent's random generators or changes the agent.

Images are returned as (height, width, channels) uint8, and vectors as flat floats. With several sensors,
they are those of the first key that the goal covers.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_caif.agents.base import WorldModelAlgorithm
from sb3_caif.analysis.episodes import Episode
from sb3_caif.data.observations import Tensors, concatenate_frames, count_rows, select_rows, to_tensors
from sb3_caif.data.pictures import to_levels
from sb3_caif.data.sensors import ImageSensor
from sb3_caif.models.base import Preferences

CHUNK_SIZE = 512  # frames
SEARCH_LIMIT = 20_000  # distinct frames of replay


class Imagination(NamedTuple):
    """What followed a moment of an episode, one frame per step, and what the agent expected from the same actions."""

    real: np.ndarray
    imagined: np.ndarray


class Matches(NamedTuple):
    """The seen frames with the highest utility, best first, beside the goal and its own utility."""

    frames: np.ndarray
    utilities: np.ndarray
    goal: np.ndarray | None
    goal_utility: float | None


@th.inference_mode()
def utility_of_frames(model: WorldModelAlgorithm, frames: Iterable[Any], goal: Any = None) -> np.ndarray:
    """The utility of each frame, seen alone and with no history. For a reward agent it is the predicted reward.

    :param frames: Observations, or pictures in any form that a goal takes.
    :param goal: One more of those. Leave it out for an agent whose environment has no goal.
    """
    return _score_frames(model, _read_frames(model, frames), _read_goal(model, goal))


@th.inference_mode()
def utility_of_episode(model: WorldModelAlgorithm, episode: Episode, goal: Any = None) -> np.ndarray:
    """The utility of the agent's belief at each frame of an episode, against its own goal or ``goal``."""
    frames = _read_episode(model, episode)
    goal_frames = _read_goal(model, episode.goal if goal is None else goal)
    return _score_states(model, _infer_states(model, frames, _read_actions(model, episode)), goal_frames, frames)


@th.inference_mode()
def imagine(model: WorldModelAlgorithm, episode: Episode, start: int = 0, horizon: int = 10) -> Imagination:
    """Show the agent an episode up to frame ``start``, then only the actions. Both results begin with that frame.

    An agent with a decoder draws what it expects. A contrastive one picks the closest frame in its
    replay, or in the episode if replay is empty.
    """
    frames, actions, world = _read_episode(model, episode), _read_actions(model, episode), model.policy.agent.world
    if not 0 <= start < len(actions):
        raise ValueError(f"start must be from 0 to {len(actions) - 1}, the episode's last frame, but it is {start}.")
    states = [_infer_states(model, select_rows(frames, slice(start + 1)), actions)[-1:]]
    for action in actions[start + 1 : start + 1 + horizon]:
        states.append(world.imagine(states[-1], action[None], sample=False))
    real = _to_display(model, select_rows(frames, slice(start, start + len(states))))
    return Imagination(real, _depict_states(model, th.cat(states), frames))


@th.inference_mode()
def imagine_pursuit(
    model: WorldModelAlgorithm, start: Any, goal: Any, horizon: int = 40, mask: Any = None
) -> np.ndarray:
    """The frames that the agent expects while its actor pursues ``goal`` from the observation ``start``.

    They are depicted as in :func:`imagine`. ``goal`` and ``mask`` take the forms of a goal wrapper.
    """
    agent, frames = model.policy.agent, _read_frames(model, [start])
    model.replay_buffer.require_steps()
    world, actor_critic = agent.world, agent.actor_critic
    target = agent.embed_goals(agent.to_goal_tensors(world.observations.read_user_goal(goal, mask)), 1)[0]
    states = [_infer_states(model, frames, th.zeros(1, agent.actions.size, device=model.device))]
    for _ in range(horizon):
        output = actor_critic.actor(world.build_policy_input(states[-1], world.embed_state(states[-1]), target))
        states.append(world.imagine(states[-1], actor_critic.distribution.get_mode(output), sample=False))
    return _depict_states(model, th.cat(states), frames)


@th.inference_mode()
def best_matches(model: WorldModelAlgorithm, goal: Any = None, count: int = 8) -> Matches:
    """The frames in replay with the highest utility. If they do not show the goal, the agent will settle for them."""
    goal_frames = _read_goal(model, goal)
    model.replay_buffer.require_steps()
    frames = _sample_distinct_frames(model, SEARCH_LIMIT, goal_frames)
    utilities = _score_frames(model, frames, goal_frames)
    indices = np.argsort(-utilities)[:count]
    best = _to_display(model, select_rows(frames, indices)), utilities[indices]
    if goal is None:
        return Matches(*best, None, None)
    return Matches(*best, _to_display(model, goal_frames)[0], float(_score_frames(model, goal_frames, goal_frames)[0]))


def _read_frames(model: WorldModelAlgorithm, frames: Iterable[Any], is_goal: bool = False) -> Tensors:
    if not isinstance(model, WorldModelAlgorithm):
        raise TypeError(f"Only the four world-model agents can be inspected, not a {type(model).__name__}.")
    if isinstance(frames, str | os.PathLike | dict):
        raise ValueError("Expected several frames. Put a single frame in a list.")
    codec = model.policy.observations
    key, sensor = next(iter(codec.sensors.items()))

    def read_frame(frame: Any) -> Any:
        if isinstance(frame, Mapping) and not (is_goal and frame.keys() <= set(codec.goal_keys)):
            return codec.read_frames(frame)[0]
        if isinstance(frame, Mapping):
            return codec.fill_frames({key: codec.sensors[key].read_goal(part)[0] for key, part in frame.items()})
        if not isinstance(sensor, ImageSensor):
            return codec.fill_frames({key: sensor.read(np.asarray(frame), key)[0]})
        if isinstance(frame, np.ndarray) and frame.ndim < len(sensor.space.shape):
            raise ValueError(f"Expected frames like {sensor.space}, not {frame.shape}. Put a single frame in a list.")
        return codec.fill_frames({key: sensor.read_goal(frame)[0]})

    return to_tensors(concatenate_frames([read_frame(frame) for frame in frames]), model.device)


def _read_episode(model: WorldModelAlgorithm, episode: Episode) -> Tensors:
    return _read_frames(model, episode.frames if episode.observations is None else episode.observations)


def _read_goal(model: WorldModelAlgorithm, goal: Any) -> Tensors:
    if goal is not None:
        return _read_frames(model, [goal], is_goal=True)
    if model.policy.observations.goal_keys:
        raise ValueError("This agent's utility depends on the goal: pass `goal`.")
    return to_tensors(model.policy.observations.fill_frames({}, count=1), model.device)


def _read_actions(model: WorldModelAlgorithm, episode: Episode) -> th.Tensor:
    """The encoded action that led to each frame; zero for the first."""
    frame_count = len(episode.observations or episode.frames)
    if len(episode.actions) != frame_count - 1:
        raise ValueError(f"{frame_count} frames need one action fewer, not {len(episode.actions)}.")
    encoded = model.policy.actions.encode(np.asarray(episode.actions))
    return th.as_tensor(np.pad(encoded, ((1, 0), (0, 0))), device=model.device)


def _sample_distinct_frames(model: WorldModelAlgorithm, limit: int, fallback: Tensors) -> Tensors:
    with (replay := model.replay_buffer).lock:
        slots = np.random.default_rng(0).permutation(np.unique(replay.columns["frame"][replay.get_indices()]))
        return to_tensors(replay.pool.gather(slots[:limit]), model.device) if len(slots) else fallback


def _to_display(model: WorldModelAlgorithm, frames: Tensors) -> np.ndarray:
    key, sensor = next(iter(model.policy.observations.sensors.items()))
    if not isinstance(sensor, ImageSensor):
        return frames[key].cpu().numpy()
    return to_levels(frames[key].movedim(1, -1).cpu().numpy(), sensor.layout)


def _depict_states(model: WorldModelAlgorithm, states: th.Tensor, fallback: Tensors) -> np.ndarray:
    key, candidates = next(iter(fallback)), _sample_distinct_frames(model, SEARCH_LIMIT // 4, fallback)
    return _to_display(model, {key: model.policy.agent.world.depict(states, key, candidates)})


def _encode_frames(model: WorldModelAlgorithm, frames: Tensors) -> th.Tensor:
    world, starts = model.policy.agent.world, range(0, count_rows(frames), CHUNK_SIZE)
    chunks = (select_rows(frames, slice(start, start + CHUNK_SIZE)) for start in starts)
    return th.cat([world.encode(world.extract_features(chunk)) for chunk in chunks])


def _infer_states(model: WorldModelAlgorithm, frames: Tensors, actions: th.Tensor) -> th.Tensor:
    world = model.policy.agent.world
    states = [world.initial_state(1, model.device)]
    for encoded, action in zip(_encode_frames(model, frames), actions, strict=False):
        states.append(world.observe(states[-1], action[None], encoded[None], sample=False))
    return th.cat(states[1:])


def _score_frames(model: WorldModelAlgorithm, frames: Tensors, goal: Tensors) -> np.ndarray:
    world, count = model.policy.agent.world, count_rows(frames)
    actions = th.zeros(count, model.policy.actions.size, device=model.device)
    states = world.observe(world.initial_state(count, model.device), actions, _encode_frames(model, frames), False)
    return _score_states(model, states, goal, frames)


def _score_states(model: WorldModelAlgorithm, states: th.Tensor, goal: Tensors, frames: Tensors) -> np.ndarray:
    agent, utilities = model.policy.agent, []
    negatives = agent.embed_frames(_sample_distinct_frames(model, CHUNK_SIZE, select_rows(frames, slice(CHUNK_SIZE))))
    goal_embedding, goal_features = agent.embed_frames(goal), agent.world.extract_features(goal)
    for chunk in states.split(CHUNK_SIZE):
        indices = th.zeros(len(chunk), dtype=th.int64, device=model.device)
        preferences = Preferences(goal_embedding[indices], negatives, goal_features, indices)
        terms = agent.world.score(agent.world.embed_state(chunk)[None], preferences)
        utilities.append(th.stack(list(terms.values())).sum(0)[0])
    return th.cat(utilities).cpu().numpy()
