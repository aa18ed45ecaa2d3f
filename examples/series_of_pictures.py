"""Let an arm explore with no goal, then show it one picture after another. Training takes a few minutes."""

import argparse
import sys
from pathlib import Path

import numpy as np

from sb3_caif import ContrastiveAIF, GoalImageWrapper
from sb3_caif.analysis import save_gif
from sb3_caif.envs.reacher import Reacher

POSES = [(0, 0), (90, 90), (180, -60), (-90, 120), (-30, -110), (60, 30)]  # shoulder and elbow, in degrees
TOLERANCE = 20  # degrees

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--agent", type=Path, default="explorer.zip", help="trained and saved here, unless it exists")
parser.add_argument("--steps", type=int, default=20_000)
args = parser.parse_args()

arm = Reacher("easy")
if not args.agent.exists():
    model = ContrastiveAIF("CnnPolicy", GoalImageWrapper(arm, None), seed=0)
    model.learn(args.steps, progress_bar=True).save(args.agent)

model = ContrastiveAIF.load(args.agent)
frame, _ = arm.reset(seed=0)
state, goals, frames, errors = None, [], [], []
for pose in POSES:
    picture = arm.picture_of(np.radians(pose))
    for _ in range(35):
        action, state = model.predict({"observation": frame, "desired_goal": picture}, state, deterministic=True)
        frame, *_ = arm.step(action)
        goals.append(picture)
        frames.append(frame)
    errors.append(abs((np.degrees(arm.physics.data.qpos) - pose + 180) % 360 - 180).max())
    print(f"Asked for {pose}, and stopped {errors[-1]:.0f} degrees from it")
save_gif("series.gif", goals, frames)
print("Saved series.gif (the picture it was shown, and the arm)")
if max(errors) > TOLERANCE:
    sys.exit(f"The arm missed a pose by more than {TOLERANCE} degrees.")
