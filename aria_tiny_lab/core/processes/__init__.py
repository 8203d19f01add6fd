"""Start ranks, keep them together, and end them all."""
