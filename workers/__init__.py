"""What runs on each host."""
