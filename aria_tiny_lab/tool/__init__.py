"""The tool for your own model: record it, judge it, and report one verdict."""
