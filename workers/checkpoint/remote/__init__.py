"""Checkpoints that are read by ranges from a bucket, a web server or the hub."""
