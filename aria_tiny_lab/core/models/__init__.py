"""Find, fetch and load a model, and read what its config says."""
