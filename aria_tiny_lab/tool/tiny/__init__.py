"""Shrink a model's config, and give it random weights."""
