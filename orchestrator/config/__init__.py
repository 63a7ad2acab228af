"""The settings, and the parsers of those that have a syntax of their own."""
