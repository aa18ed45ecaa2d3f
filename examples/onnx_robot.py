"""Drive a task with an exported agent. Only `train_and_export` needs PyTorch; a robot would run the rest."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

GRAPH = Path("spot.onnx")
TARGET = np.array([12, 34])


def draw_spot(position):
    rows, columns = np.mgrid[:48, :48]
    return (255 * np.exp(-((rows - position[0]) ** 2 + (columns - position[1]) ** 2) / 18)).astype(np.uint8)


def move_spot(position, action):
    return np.clip(position + 2 * action, 4, 44)


def train_and_export():
    """From recordings of random play, with no environment and no goal."""
    from sb3_caif import ContrastiveAIF

    rng, episodes = np.random.default_rng(0), []
    for _ in range(60):
        positions, actions = [rng.uniform(4, 44, 2)], rng.uniform(-1, 1, (10, 2)).repeat(4, 0)
        for action in actions:
            positions.append(move_spot(positions[-1], action))
        episodes.append({"observations": np.stack([draw_spot(one) for one in positions]), "actions": actions})
    ContrastiveAIF.from_dataset("CnnPolicy", episodes, seed=0).learn_offline(700, progress_bar=True).export(GRAPH)


if not GRAPH.exists():
    train_and_export()

session = onnxruntime.InferenceSession(GRAPH)
position, goal = np.array([40.0, 8.0]), draw_spot(TARGET)
state = np.zeros(session.get_inputs()[-1].shape, np.float32)
for step in range(50):
    inputs = {"observation": draw_spot(position), "desired_goal": goal, "state": state}
    action, state, is_goal_reached, steps_to_goal = session.run(None, inputs)
    print(
        f"Step {step}: {np.linalg.norm(position - TARGET):.1f} pixels and about {steps_to_goal:.0f} steps from the goal"
    )
    if is_goal_reached:
        break
    position = move_spot(position, action)
else:
    sys.exit("The agent did not reach the goal.")
