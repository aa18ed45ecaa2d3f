"""Pixel-AI's policy: a decoder, what is known of the body, and a rule for inference."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypedDict

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_caif.data.actions import ActionLimits, BoxActions
from sb3_caif.data.goals import GOAL, GOAL_MASK, HAS_GOAL, JOINTS, OBSERVATION, require_goal
from sb3_caif.data.observations import Frames, ObservationCodec, to_tensors
from sb3_caif.networks.layers import Layers
from sb3_caif.pixel_ai.body import Body
from sb3_caif.pixel_ai.control import Controller, NewtonController
from sb3_caif.pixel_ai.decoders import BlobDecoder, PaperPoseDecoder, PoseDecoder
from sb3_caif.pixel_ai.perception import Perception
from sb3_caif.pixel_ai.published import PublishedController
from sb3_caif.sb3.policy import RecurrentPolicy, RecurrentState
from sb3_caif.settings import Default, Size, check_names, check_settings, get_defaults, get_keywords


class PixelAIArchitecture(TypedDict, total=False):
    """The keys of ``policy_kwargs``."""

    decoder: Annotated[Literal["blobs", "paper"], Default("blobs")]
    """Coloured ellipses over a still background, or the paper's transposed convolutions."""
    blobs: Annotated[Size, Default(24)]
    """The number of ellipses."""
    width: Annotated[Size, Default(128)]
    """The hidden size of the network that positions them."""
    rule: Annotated[Literal["newton", "paper"], Default("newton")]
    """Newton steps on the free energy, or the published gradient descent."""
    paper_level: Annotated[Literal[1, 2, 3], Default(3)]
    """The level whose gains the published rule uses."""


class PixelPolicy(RecurrentPolicy):
    """Carries a belief about the pose, and acts to bring it to the pose in the goal picture.

    :param observation_space: A Dict with the images ``observation`` and ``desired_goal``, and the vector ``joints``.
    :param action_space: A Box of joint velocities.
    :param lr_schedule: Gives the optimiser's first learning rate.
    :param views: See :class:`~sb3_caif.data.observations.ObservationCodec`.
    :param architecture: The keys of :class:`PixelAIArchitecture`.
    """

    architecture: PixelAIArchitecture
    updates: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        views: Mapping[str, Any] | None = None,
        **architecture: Any,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.architecture = arch = self.resolve_architecture(architecture)
        self.joint_space = self._find_joint_space(observation_space)
        if not isinstance(action_space, spaces.Box):
            raise ValueError(f"PixelAI's actions are joint velocities in a Box, but the space is {action_space}.")
        camera_space = spaces.Dict({key: getattr(observation_space, "spaces", {})[key] for key in (OBSERVATION, GOAL)})
        self.observations = ObservationCodec(camera_space, "images", views=views)
        self.actions = BoxActions(action_space)
        if not np.allclose(action_space.low, -action_space.high):
            raise ValueError(f"Joint velocities need bounds that are symmetric about 0, not {action_space}.")
        joints, shape = len(self.joint_space.low), self.observations.sensors[OBSERVATION].shape
        self.decoder: PoseDecoder = (
            PaperPoseDecoder(joints, shape)
            if arch["decoder"] == "paper"
            else BlobDecoder(joints, shape, arch["blobs"], Layers(arch["width"], "silu", layer_norm=True))
        )
        self.body = Body(self.actions.size, joints)
        self.register_buffer("updates", th.zeros((), dtype=th.int64))
        self.optimizer = th.optim.Adam(self.decoder.parameters(), lr_schedule(1.0), (0.9, 0.99), 1e-12, fused=True)
        self._controller: Controller | None = None
        self.restore_acting({})

    def describe_acting(self) -> dict[str, Any]:
        return self._limit_settings

    def restore_acting(self, description: Mapping[str, Any]) -> None:
        self._limit_settings = {name: description.get(name) for name in ("max_action", "max_action_change")}
        is_limited = any(limit is not None for limit in self._limit_settings.values())
        self.limits = ActionLimits(self.actions, *self._limit_settings.values()) if is_limited else None

    @classmethod
    def resolve_architecture(cls, given: Mapping[str, Any], is_saved: bool = False) -> Any:
        check_names(given, get_keywords(PixelAIArchitecture), ())
        return check_settings(PixelAIArchitecture, get_defaults(PixelAIArchitecture) | dict(given))

    def get_used_space(self) -> spaces.Space:
        return spaces.Dict({**getattr(self.observations.space, "spaces", {}), JOINTS: self.joint_space})

    def check_observation_space(self, space: spaces.Space) -> list[str]:
        if (joint_space := self._find_joint_space(space)) != self.joint_space:
            raise ValueError(f"Observation spaces do not match: '{JOINTS}' is {joint_space}, not {self.joint_space}.")
        return [key for key in super().check_observation_space(space) if key != JOINTS]

    @staticmethod
    def _find_joint_space(space: spaces.Space) -> spaces.Box:
        require_goal(space)
        parts = getattr(space, "spaces", {})
        if HAS_GOAL in parts:
            raise ValueError("PixelAI needs a goal picture: build the wrapper with one, and not with None.")
        if GOAL not in parts or GOAL_MASK in parts:
            raise ValueError("PixelAI needs a whole goal picture for one camera, without a mask.")
        joints = parts.get(JOINTS)
        if not (isinstance(joints, spaces.Box) and len(joints.shape) == 1 and joints.is_bounded()):
            raise ValueError(
                f"PixelAI needs the key '{JOINTS}': a vector of angles in a Box whose bounds are the joints' limits. "
                f"The space is {space}."
            )
        return joints

    @property
    def controller(self) -> Controller:
        """The rule of inference, on the device that the weights are on now."""
        device, arch = self.body.effect.device, self.architecture
        if self._controller is None or self._controller.perception.centre.device != device:
            perception = Perception(self.draw, self.joint_space.low, self.joint_space.high, device)
            self._controller = (
                PublishedController(perception, self.body, arch["paper_level"])
                if arch["rule"] == "paper"
                else NewtonController(perception, self.body)
            )
        return self._controller

    def draw(self, joints: th.Tensor) -> th.Tensor:
        """The decoder's (N, channels, height, width) pictures, from 0 to 1, of (N, J) joint angles."""
        perception = self.controller.perception
        return self.decoder((joints - perception.centre) / perception.reach)

    def read_poses(self, observation: Any, rows: Any = slice(None)) -> th.Tensor:
        """The joint readings in some rows of an observation, scaled to [-1, 1]."""
        joints = np.atleast_2d(observation[JOINTS]) if JOINTS in observation else np.empty(0)
        if joints.shape[1:] != self.joint_space.shape or not np.isfinite(joints[rows]).all():
            raise ValueError(f"'{JOINTS}' must be a finite element of {self.joint_space}, not {joints}.")
        margin = (self.joint_space.high - self.joint_space.low) / 10
        if ((joints[rows] < self.joint_space.low - margin) | (joints[rows] > self.joint_space.high + margin)).any():
            raise ValueError(f"'{JOINTS}' is {joints[rows]}, far outside its space {self.joint_space}.")
        return self.controller.perception.scale(joints[rows])

    def count_updates(self) -> int:
        return int(self.updates)

    def get_state_sizes(self) -> tuple[int, ...]:
        return (*self.controller.sizes, self.actions.size, 1)

    def to_levels(self, frames: Frames) -> th.Tensor:
        """Stored frames on the decoder's device, with levels from 0 to 255."""
        return self.observations.to_inputs(to_tensors(frames, self.body.effect.device))[OBSERVATION].contiguous()

    @th.no_grad()
    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: RecurrentState | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, RecurrentState]:
        """Choose an action for one observation or a batch, and return it with the next ``state``. Nothing is sampled.

        The state's first array is the believed pose, scaled to [-1, 1]. ``joints`` is read only to set the first one.
        """
        frames, is_batch = self.observations.read_frames(observation)
        count = len(frames[OBSERVATION])
        goals = self.observations.read_goals(observation, count).alternatives[0]
        *remembered, last_action, begun = self._read_state(count, state, episode_start)
        device, first = self.body.effect.device, begun[:, 0] == 0
        memory = [th.tensor(part, dtype=th.float32, device=device) for part in remembered]
        if first.any():
            memory[0][th.as_tensor(first, device=device)] = self.read_poses(observation, first)
        is_first = th.as_tensor(first, device=device)
        action, memory = self.controller.step(self.to_levels(frames), self.to_levels(goals), memory, is_first)
        if self.limits:  # in place, since a controller's memory holds the action whose effect it expects
            action.copy_(self.limits.apply(action, th.tensor(last_action, device=device)))
        if not action.isfinite().all():
            raise ValueError("The action is not finite: the weights or the recurrent state hold a NaN.")
        actions = self.actions.decode(action.cpu().numpy())
        return actions if is_batch else actions[0], (
            *(part.cpu().numpy() for part in (*memory, action)),
            np.ones_like(begun),
        )
