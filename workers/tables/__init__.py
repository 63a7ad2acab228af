"""Embedding tables of which a token reads a few rows, and which may stay on disk. No JAX."""
