default:
  policy: CnnPolicy
  n_timesteps: 20000
