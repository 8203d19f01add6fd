"""Quantised weights: their grids, what a config declares of them, and the formats that store them."""
