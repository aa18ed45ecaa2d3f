# The networks, utility and schedule of Mazzaglia et al. (2021), with values from their released code.
default: &paper
  policy: CnnPolicy
  n_timesteps: 130000
  policy_kwargs:
    world_model: rssm
    image_size: null
    representation: contrast
    temporal_size: 16
    goal_size: 16
    rewards: scaled
    reward_head_width: 128
    encoder: paper
    width: 200
    activation: elu
    layer_norm: false
    recurrent_size: 200
    stochastic_size: 30
    posterior_sees_prior: true
    contrast_size: 200
    frame_head_width: 400
    utility: paper
    goal_conditioned: false
    behaviour_layers: 3
    continuous_actor: squashed
    continuous_action_gain: 1.0
  # Equation 8
  learning_rate: 6.0e-4
  contrast_weight: 1.0
  kl_prior_weight: 1.0
  kl_posterior_weight: 1.0
  free_nats: 3.0
  endings_shape_state: false
  merge_identical_frames: false
  # Equation 10
  behaviour_learning_rate: 8.0e-5
  gamma: 0.99
  neglect_weight: 0.0
  hindsight_fraction: 0.0
  curious_fraction: 0.0
  annealing_updates: 0
  invariance_weight: 0.0
  offset_rate: 0.0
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
  rare_fraction: 0.0
  buffer_size: 250000
  batch_size: 30
  sequence_length: 30
  horizon: 10
  terminal_fraction: 0.0
  # Not in the paper; stated so that no default can change this preset
  updates_per_step: 0.25
  max_action: null
  max_action_change: null
  future_steps: 3.0
  precision: auto

caif/MiniGrid-Empty-6x6-v0: &grid
  <<: *paper
  n_timesteps: 20000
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
