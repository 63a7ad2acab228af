"""The stage runner and the process around it."""
