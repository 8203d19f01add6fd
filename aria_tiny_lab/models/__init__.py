"""Checkpoints: finding, checking, loading and building them."""
