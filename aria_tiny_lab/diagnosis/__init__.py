"""Traces in, report out. Nothing here starts a process."""
