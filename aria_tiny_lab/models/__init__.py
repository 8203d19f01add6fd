"""Finding, fetching, loading and shrinking checkpoints."""
