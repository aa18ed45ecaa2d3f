"""What every algorithm shares with Stable-Baselines3: the base classes, checkpoints and collection."""
