"""Tell a bug from rounding in LLM inference."""
