"""Brings a stage's weights from the checkpoint to its devices."""
