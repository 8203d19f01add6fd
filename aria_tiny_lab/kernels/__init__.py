"""Casts, the arithmetic of a norm, and naming a kernel's arithmetic from its output."""
