"""Tool calls: how models write them, how they are told of tools, and how calls are read back."""
