"""Describes architectures and how their weights are laid out on devices. No JAX."""
