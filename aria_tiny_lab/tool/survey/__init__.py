"""A check of a tiny model of each of vLLM's architectures, with the causes that we know."""
