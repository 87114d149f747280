"""Saves tensors, inside the training process."""
