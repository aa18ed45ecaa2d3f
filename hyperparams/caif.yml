# An entry holds little more than a budget. Only the distracted Reacher needs another world model than the default.
default: &pixels
  policy: MultiInputPolicy
  n_timesteps: 50000

caif/MiniGrid-Empty-6x6-v0:
  <<: *pixels
  n_timesteps: 10000

caif/MiniGrid-Empty-8x8-v0:
  <<: *pixels
  n_timesteps: 16000

caif/MiniGrid-Empty-16x16-v0: &hard_grid
  <<: *pixels
  n_timesteps: 20000

caif/MiniGrid-LavaGapS5-v0: *hard_grid

caif/MiniGrid-DoorKey-5x5-v0: *hard_grid

caif/Reacher-Pose-v0:
  <<: *pixels
  n_timesteps: 40000

caif/Push-v0:
  <<: *pixels
  n_timesteps: 40000

caif/Reacher-Easy-v0:
  <<: *pixels
  n_timesteps: 15000

caif/Reacher-Hard-v0:
  <<: *pixels
  n_timesteps: 20000

caif/Reacher-Distracting-v0:
  <<: *pixels
  n_timesteps: 32000
  policy_kwargs:
    encoder: controllable

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 10000
  env_wrapper:
    - sb3_caif.GoalVectorWrapper:
        goal: [0, 0, 0, 0]  # the cart in the middle and the pole upright, both at rest
