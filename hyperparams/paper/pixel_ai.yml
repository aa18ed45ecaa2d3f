# The decoder, update rule and gains of Sancaktar et al. (2020), with values from their released code.
default:
  policy: CnnPolicy
  n_timesteps: 20000
  batch_size: 32
  buffer_size: 200000
  learning_starts: 2000
  train_freq: 16
  updates_per_step: 0.5
  policy_kwargs:
    decoder: paper
    rule: paper
    paper_level: 3  # the gains were set by hand for each level: match this to the task's
