"""Finds what the training script has changed since a snapshot, and applies it to the run."""
