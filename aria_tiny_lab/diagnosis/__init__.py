"""Is it a bug or rounding? Replay, causes and reports; comparing logprobs."""
