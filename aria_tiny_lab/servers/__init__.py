"""Servers, their replies, and judging two runs by their logprobs. None of it imports torch."""
