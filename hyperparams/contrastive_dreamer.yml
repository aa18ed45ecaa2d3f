# The constructor's defaults serve every task, so an entry holds little more than a budget.
default: &pixels
  policy: CnnPolicy
  n_timesteps: 50000

caif/MiniGrid-Empty-6x6-v0:
  <<: *pixels
  n_timesteps: 10000

caif/MiniGrid-Empty-8x8-v0:
  <<: *pixels
  n_timesteps: 16000

caif/Reacher-Easy-v0:
  <<: *pixels
  n_timesteps: 15000

caif/Reacher-Hard-v0:
  <<: *pixels
  n_timesteps: 20000

caif/Reacher-Distracting-v0:
  <<: *pixels
  n_timesteps: 16000
  policy_kwargs:
    encoder: controllable

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 10000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 15000
