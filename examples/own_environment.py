"""Give a pixel environment of your own a goal from a picture file. This one has no reward at all."""

import sys

import gymnasium as gym
import numpy as np
from PIL import Image

from sb3_caif import ContrastiveAIF, GoalImageWrapper


def draw(position):
    rows, columns = np.mgrid[:48, :48]
    return (255 * np.exp(-((rows - position[0]) ** 2 + (columns - position[1]) ** 2) / 18)).astype(np.uint8)


class Spot(gym.Env):
    """A spot of light that the agent pushes around a 48x48 grey image."""

    observation_space = gym.spaces.Box(0, 255, (48, 48), np.uint8)
    action_space = gym.spaces.Box(-2, 2, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(4, 44, 2)
        return draw(self.position), {}

    def step(self, action):
        self.position = np.clip(self.position + action, 4, 44)
        return draw(self.position), 0.0, False, False, {}


target = np.array([12, 34])
Image.fromarray(draw(target)).save("goal.png")

env = GoalImageWrapper(gym.wrappers.TimeLimit(Spot(), 50), "goal.png")
ContrastiveAIF("CnnPolicy", env, seed=0).learn(3000, progress_bar=True).save("spot.zip")

model, distances = ContrastiveAIF.load("spot.zip"), []
for seed in range(10):
    obs, _ = env.reset(seed=seed)
    state = None
    for _ in range(50):
        action, state = model.predict(obs, state=state, deterministic=True)
        obs, *_ = env.step(action)
    distances.append(np.linalg.norm(env.unwrapped.position - target))
print(f"Pixels from the goal: {np.mean(distances):.1f}")
if np.mean(distances) > 3:
    sys.exit("The agent did not reach the goal.")
