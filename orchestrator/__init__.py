"""The controller process."""

import _sliceway  # noqa: F401  (keeps a user's `workers` from taking the place of ours)
