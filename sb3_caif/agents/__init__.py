"""The Stable-Baselines3 side: algorithms, their policy and their checkpoints."""
