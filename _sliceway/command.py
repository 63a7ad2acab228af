"""The entry point of the `sliceway` command."""

from orchestrator.cli.app import main

__all__ = ["main"]
