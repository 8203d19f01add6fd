"""Real vLLM as an engine: the side that starts it, and what runs inside it."""
