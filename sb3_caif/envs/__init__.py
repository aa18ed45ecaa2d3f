"""Goal wrappers and the ``caif/`` tasks. A simulator is imported when its task is first made."""

import gymnasium as gym

from sb3_caif.envs.renderer_patches import install_renderer_patches

install_renderer_patches()

# RL Zoo evaluates with sampled actions if an entry point's name contains "minigrid", so none does.
for _name in ("Empty-6x6", "Empty-8x8", "Empty-16x16", "LavaGapS5", "DoorKey-5x5"):
    gym.register(f"caif/MiniGrid-{_name}-v0", "sb3_caif.envs.grid:make_grid", kwargs={"name": _name})

for _name in ("Easy", "Hard"):
    gym.register(f"caif/Reacher-{_name}-v0", "sb3_caif.envs.reacher:make_reacher", kwargs={"level": _name.lower()})

gym.register("caif/Reacher-Pose-v0", "sb3_caif.envs.reacher:make_pose")
gym.register("caif/Reacher-Distracting-v0", "sb3_caif.envs.reacher:make_distracting")
gym.register("caif/Arm-Pose-v0", "sb3_caif.envs.arm:make_arm")
gym.register("caif/Push-v0", "sb3_caif.envs.push:make_push")
