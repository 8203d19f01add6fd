"""Exercise checkers and mystery cases."""
