# The networks, utility and schedule of Mazzaglia et al. (2021), with values from their released code.
default: &paper
  policy: CnnPolicy
  n_timesteps: 130000
  policy_kwargs: &networks
    world_model: rssm
    image_size: null
    representation: reconstruction
    utility: reward
    contrast_size: 64
    frame_head_width: 128
    temporal_size: 16
    goal_size: 16
    encoder: paper
    width: 200
    activation: elu
    layer_norm: false
    recurrent_size: 200
    stochastic_size: 30
    posterior_sees_prior: true
    reward_head_width: 300
    rewards: raw
    goal_conditioned: false
    behaviour_layers: 3
    continuous_actor: squashed
    continuous_action_gain: 1.0
  # Equation 2
  learning_rate: 6.0e-4
  reconstruction_weight: 1.0
  kl_prior_weight: 1.0
  kl_posterior_weight: 1.0
  free_nats: 3.0
  endings_shape_state: false
  reward_weight: 1.0
  # Behaviour
  behaviour_learning_rate: 8.0e-5
  gamma: 0.99
  gae_lambda: 0.95
  ent_coef: 1.0e-4
  normalize_returns: false
  imagination_starts: 0  # every replayed state
  tau: 1.0
  target_update_interval: 100
  max_grad_norm: 100.0
  # 50 episodes of white noise, then 100 updates after each episode
  learning_starts: 0
  warmup_episodes: 50
  action_hold: 1
  detour_fraction: 0.0
  curious_warmup: false
  train_freq: [1, episode]
  world_head_start: 0
  gradient_steps: 100
  buffer_size: 250000
  batch_size: 30
  sequence_length: 30
  horizon: 10
  terminal_fraction: 0.0
  # Not in the paper; stated so that no default can change this preset
  updates_per_step: 0.25
  hindsight_fraction: 0
  max_action: null
  max_action_change: null
  rare_fraction: 0.0
  future_steps: 3.0
  annealing_updates: 0
  curious_fraction: 0.0
  offset_rate: 0.0
  neglect_weight: 0.0
  precision: auto
  invariance_weight: 0

caif/MiniGrid-Empty-6x6-v0: &grid
  <<: *paper
  n_timesteps: 20000
  policy_kwargs:
    <<: *networks
    rewards: sign
  batch_size: 50
  sequence_length: 7
  horizon: 6
  terminal_fraction: 0.25

caif/MiniGrid-Empty-8x8-v0:
  <<: *grid
  n_timesteps: 60000
  sequence_length: 11
  horizon: 10

caif/Reacher-Easy-v0: *paper

caif/Reacher-Hard-v0: *paper
