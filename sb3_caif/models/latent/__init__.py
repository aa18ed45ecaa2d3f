"""The default world model: one contrastive embedding with deterministic dynamics."""
