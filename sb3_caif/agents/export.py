"""An agent as one ONNX graph: preprocessing, state, action and the arrival test."""

import copy
import logging
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_caif.data.goals import GOAL, GOAL_MASK, HAS_GOAL, OBSERVATION
from sb3_caif.data.observations import ObservationCodec
from sb3_caif.data.sensors import ImageSensor
from sb3_caif.models.agent import Agent, AgentState, GoalTensors
from sb3_caif.storage.archive import replace_atomically

STATE = "state"
RENAMED_STATE = "agent_state"  # if the observation has a key of that name


def make_example(codec: ObservationCodec, space: spaces.Space) -> dict[str, np.ndarray]:
    """An observation of ``space``, with cameras, their goals and masks as they are before a wrapper reduces them."""
    example = {key: np.asarray(part.sample()) for key, part in getattr(space, "spaces", {OBSERVATION: space}).items()}
    for key, sensor in codec.sensors.items():
        if isinstance(sensor, ImageSensor) and sensor.view:
            goal_names = [names[key] for names in codec.find_goal_names(example) if key in names]
            example |= {name: sensor.source.space.sample() for name in (key, *goal_names)}
            if goal_names and (mask_name := goal_names[0].replace(GOAL, GOAL_MASK, 1)) in example:
                example[mask_name] = np.ones(sensor.source.shape[1:], np.int8)
    return example


class ExportedAgent(nn.Module):
    """One deterministic step of one environment, on tensors in the order of ``input_names``."""

    def __init__(self, agent: Agent, example: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.agent, self.codec = agent, agent.world.observations
        self.codec.read_frames(example)
        self.frame_names = {key: str(self.codec.find_source_key(key, example)) for key in self.codec.sensors}
        self.goal_names, self.mask_names = self.codec.find_goal_names(example), {}
        if self.codec.goal_keys and not self.goal_names:
            raise ValueError(f"The observation needs the key '{GOAL}'. Its keys are {list(example)}.")
        if self.goal_names:
            mask_names = {key: name.replace(GOAL, GOAL_MASK, 1) for key, name in self.goal_names[0].items()}
            self.mask_names = {key: name for key, name in mask_names.items() if name in example}
        groups = (self.frame_names, *self.goal_names, self.mask_names)
        self.input_names = [name for group in groups for name in group.values()] + [HAS_GOAL] * (HAS_GOAL in example)
        self.input_names.append(RENAMED_STATE if STATE in self.input_names else STATE)
        self.output_names = ["action", "next_state"] + ["is_goal_reached", "steps_to_goal"] * bool(self.goal_names)

    def forward(self, *tensors: th.Tensor) -> tuple[th.Tensor, ...]:
        inputs, agent, sensors = dict(zip(self.input_names, tensors, strict=True)), self.agent, self.codec.sensors
        frames, *alternatives = (
            {key: sensors[key].preprocess(inputs[name][None]) for key, name in names.items()}
            for names in (self.frame_names, *self.goal_names)
        )
        masks = None
        if self.mask_names or (alternatives and len(alternatives[0]) < len(self.codec.goal_keys)):
            masks = {
                key: th.full((1, *sensors[key].mask_shape), key in alternatives[0]) for key in self.codec.goal_keys
            }
            masks |= {key: sensors[key].reduce_masks(inputs[name][None] > 0) for key, name in self.mask_names.items()}
            alternatives = [{key: goal.get(key, th.zeros_like(frames[key])) for key in masks} for goal in alternatives]
        goals = GoalTensors(alternatives, masks, inputs[HAS_GOAL].reshape(1, 1) > 0 if HAS_GOAL in inputs else None)
        state = agent.act(frames, goals, AgentState(*tensors[-1][None].split(list(agent.get_state_sizes()), 1)), False)
        outputs = self._decode_action(state.action[0]), th.cat(state, 1)[0]
        return (*outputs, *(part[0] for part in agent.assess_arrival(frames, goals)[:2])) if alternatives else outputs

    def _decode_action(self, encoded: th.Tensor) -> th.Tensor:
        codec: Any = self.agent.actions
        if self.agent.is_discrete:
            return encoded.reshape(*codec.shape, -1).argmax(-1) + th.tensor(codec.start.astype(np.int64))
        low, high = th.tensor(codec.space.low), th.tensor(codec.space.high)
        return (low + (encoded.reshape(low.shape) + 1) / 2 * (high - low)).clamp(low, high)


def export_agent(agent: Agent, example: Mapping[str, np.ndarray], path: str | os.PathLike) -> None:
    """Write ``agent`` to ``path``, for observations with the keys, shapes and dtypes of ``example``."""
    try:
        import onnxscript  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'Export needs sb3_caif\'s extra [onnx]. In a clone, run: pip install ".[onnx]"'
        ) from error
    module = ExportedAgent(copy.deepcopy(agent).cpu().requires_grad_(False), example).eval()
    tensors = [th.tensor(np.array(example[name])) for name in module.input_names[:-1]]
    tensors.append(th.zeros(sum(agent.get_state_sizes())))
    module(*tensors)  # fills the caches of constants with real tensors, before tracing would fill them with fake ones
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it reports the absence of torchvision
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = th.onnx.export(
            module, tuple(tensors), input_names=module.input_names, output_names=module.output_names, verbose=False
        )
    assert program is not None
    with replace_atomically(Path(path).expanduser(), ".onnx", "ONNX graph") as stream:
        stream.write(program.model_proto.SerializeToString())
