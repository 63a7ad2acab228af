"""Turns checkpoint headers and hardware into a plan."""
