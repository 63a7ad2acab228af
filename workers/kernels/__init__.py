"""The heavy operations for each platform, each beside its plain-JAX reference."""
