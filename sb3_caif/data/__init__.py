"""Spaces, images, episodes and replay."""
