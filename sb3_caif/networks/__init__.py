"""Encoders, decoders, the actor-critic and the loss functions, on tensors only."""
