"""Structured output: a request's constraints become a grammar, and the grammar a mask per token."""
