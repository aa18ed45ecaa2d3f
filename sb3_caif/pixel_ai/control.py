"""Reaching a pictured pose by Newton steps on the free energy."""

import zlib
from abc import ABC, abstractmethod

import torch as th

from sb3_caif.pixel_ai.body import Body
from sb3_caif.pixel_ai.free_energy import fit, noise_variance
from sb3_caif.pixel_ai.perception import Perception

Memory = list[th.Tensor]  # (N, size) each, and all zero at the start of an episode; the first is the pose


class Controller(ABC):
    """One step of perception and action."""

    sizes: list[int]  # of the memory's parts

    def __init__(self, perception: Perception, body: Body) -> None:
        self.perception, self.body = perception, body

    @abstractmethod
    def step(self, frames: th.Tensor, goals: th.Tensor, memory: Memory, first: th.Tensor) -> tuple[th.Tensor, Memory]:
        """Encoded actions and the new memory, from uint8 pictures. A ``first`` row's pose is the joints' reading."""


class NewtonController(Controller):
    """The belief follows the camera, the goal picture is perceived as a pose, and the action closes the gap.

    The belief minimises the picture's prediction error plus its distance from where the last action should have
    led, each weighted by its precision. The action minimises the next pose's distance from the goal's.
    """

    GAIN = 0.7  # the share of the gap that one action aims to close, which leaves room for a motor that is too fast
    SURPRISE = 1.5  # when the error jumps by this factor, the body is looked for everywhere
    DOUBT = 1e-3  # the variance of a first reading of the joints

    def __init__(self, perception: Perception, body: Body) -> None:
        super().__init__(perception, body)
        actions, joints = body.effect.shape
        # The pose, its covariance, its energy, the last action, the goal's pose, and a checksum of the goal picture.
        self.sizes = [joints, joints * joints, 1, actions, joints, 2]

    def step(self, frames: th.Tensor, goals: th.Tensor, memory: Memory, first: th.Tensor) -> tuple[th.Tensor, Memory]:
        pose, covariance, last_energy, action, goal_pose, last_checksum = memory
        checksum = pose.new_tensor([divmod(zlib.crc32(goal.tobytes()), 2**16) for goal in goals.cpu().numpy()]) + 1
        if (changed := (checksum != last_checksum).any(1)).any():
            goal_pose = goal_pose.index_put((changed,), self.perception.infer(goals[changed] / 255, None)[0][-1])

        pictures, joints = frames / 255, pose.shape[1]
        pose = (pose + action @ self.body.effect).clamp(-1, 1)
        covariance = covariance.view(-1, joints, joints) + th.diag_embed(self.body.noise + self.DOUBT * first[:, None])
        seen = fit(self.perception.decode, pose, pictures, noise_variance(pictures), self.perception.outlier)
        covariance = th.linalg.inv(th.linalg.inv(covariance) + seen.curvature / seen.variance[:, None, None])
        pose = (pose + (covariance @ (seen.pull / seen.variance[:, None])[..., None])[..., 0]).clamp(-1, 1)
        energy = seen.energy[:, None]
        if (lost := ~first & (energy > self.SURPRISE * last_energy + 1)[:, 0]).any():
            path, covariance[lost], energy[lost, 0] = self.perception.infer(pictures[lost], pose[lost])
            pose[lost] = path[-1]

        action = self.body.command(self.GAIN * (goal_pose - pose))
        return action, [pose, covariance.flatten(1), energy, action, goal_pose, checksum]
