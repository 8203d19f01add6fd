"""Figures and their display in notebooks. Plots draw; they never compute results."""
