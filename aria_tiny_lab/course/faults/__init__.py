"""Faults and harmless changes to inject into a model."""
