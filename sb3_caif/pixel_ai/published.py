"""The published update rule and gains (Sancaktar, van Gerven and Lanillos, 2020), for joints in radians.

As in the authors' code, gradients are taken with respect to the scaled pose and applied to the angles.
Their pictures are grey, so errors here are averaged over the channels.
"""

import math
from collections.abc import Iterator

import torch as th

from sb3_caif.pixel_ai.body import Body
from sb3_caif.pixel_ai.control import Controller, Memory
from sb3_caif.pixel_ai.perception import Perception

PERCEPTION_STEP, REACHING_STEP = 0.1, 0.065
PERCEPTION_VARIANCE = {1: 2e4, 2: 2e4, 3: 2e3}  # by level
CLOSE = 0.01  # the mean squared error at which level 3 multiplies its variance by 10
REACHING_GAINS = {1: (600, 2e-5), 2: (200, 5e-5), 3: (20, 5e-4)}  # the variance, and the goal's pull
SENSORY_GAIN = 1e-3
LARGEST_TURN = math.radians(2)


def _pulls(perception: Perception, pose: th.Tensor, *pictures: th.Tensor) -> tuple[list[th.Tensor], th.Tensor]:
    """J'(picture - g(pose)) for each of ``pictures``, and g(pose)."""
    with th.enable_grad():
        pose = pose.detach().requires_grad_()
        drawn = perception.decode(pose)
    errors = [(picture - drawn.detach()) / drawn.shape[1] for picture in pictures]
    return [th.autograd.grad(drawn, pose, error, retain_graph=True)[0] for error in errors], drawn.detach()


def perceive(perception: Perception, pictures: th.Tensor, pose: th.Tensor, level: int) -> Iterator[th.Tensor]:
    """The scaled belief after each step of gradient descent, without end. The authors take 5,000."""
    variance = pose.new_full((len(pose), 1), PERCEPTION_VARIANCE[level])
    while True:
        (pull,), drawn = _pulls(perception, pose, pictures)
        pose = pose + PERCEPTION_STEP * pull / variance / perception.reach
        if level == 3:
            variance[(pictures - drawn).square().mean((1, 2, 3)) <= CLOSE] = 10 * PERCEPTION_VARIANCE[level]
        yield pose


class PublishedController(Controller):
    """The goal picture pulls the belief, and the arm moves to make the camera agree with the belief."""

    def __init__(self, perception: Perception, body: Body, level: int) -> None:
        super().__init__(perception, body)
        self.variance, self.goal_pull = REACHING_GAINS[level]
        self.sizes = [len(perception.reach)] * 2  # the belief and the joints' velocity

    def step(self, frames: th.Tensor, goals: th.Tensor, memory: Memory, first: th.Tensor) -> tuple[th.Tensor, Memory]:
        (pose, velocity), reach, dt = memory, self.perception.reach, REACHING_STEP
        (seen, goal_error), _ = _pulls(self.perception, pose, frames / 255, goals / 255)
        pose = pose + dt * (SENSORY_GAIN * seen / self.variance + self.goal_pull * goal_error) / reach
        velocity = (velocity - dt**2 * seen / self.variance).clamp(-LARGEST_TURN / dt, LARGEST_TURN / dt)
        return ((dt * velocity / reach) @ self.body.inverse).clamp(-1, 1), [pose, velocity]
