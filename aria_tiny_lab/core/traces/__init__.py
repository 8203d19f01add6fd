"""What a trace holds, how an engine's ranks record one, and its file."""
