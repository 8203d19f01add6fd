"""`check`: run a model in real vLLM, and diagnose it. Start with check.py."""
