"""Fast replacements for checkpoint helpers that projects carry their own copies of."""
