"""Failures that an operator can act on. They are shown as a message, without a traceback."""


class ServingError(Exception):
    """The server cannot start or go on. The message names the cause."""


class CheckpointError(ServingError):
    """The model's files are missing, damaged or of a kind that we cannot serve."""


class LayoutError(ServingError):
    """The settings cannot work with this model or this hardware."""
