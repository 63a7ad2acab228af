"""Speculative decoding on the last stage: after the target has sampled, a draft proposes tokens.

A draft has pages of its own, under the same ids as the target's. Whatever they hold, only the
number of accepted tokens depends on it. Each pass takes the tokens of the one before it on the
device, so the host waits only for the last.
"""
