"""Stubs generated from protos/sliceway/v1 by `make protos`."""
