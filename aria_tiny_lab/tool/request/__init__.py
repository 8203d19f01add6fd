"""Follow a user's own request through its five stages. Start with stages.py."""
