"""Finds and reads a checkpoint's tensors. No JAX."""
