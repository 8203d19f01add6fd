"""Number formats, casts, the rms_norm variants and their fingerprints."""
