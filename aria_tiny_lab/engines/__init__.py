"""Ways to run a model behind one small interface. vLLM imports this package, so it imports nothing."""
