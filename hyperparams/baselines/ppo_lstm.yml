# What a sweep gives `ppo_lstm` on our tasks. It learns from the rewards, and is not shown the constant goal.
caif/MiniGrid-Empty-6x6-v0: &pixels
  policy: MultiInputLstmPolicy
  env_wrapper:
    - gymnasium.wrappers.FilterObservation:
        filter_keys: [observation]
  n_envs: 8
  n_steps: 128
  learning_rate: 2.5e-4
  n_timesteps: 50000
  policy_kwargs: "dict(enable_critic_lstm=False, lstm_hidden_size=128)"

caif/MiniGrid-Empty-8x8-v0: *pixels

caif/Reacher-Easy-v0: &reacher
  <<: *pixels
  n_timesteps: 500000

caif/Reacher-Hard-v0: *reacher
