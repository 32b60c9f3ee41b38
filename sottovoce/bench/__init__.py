"""``sottovoce bench``: each speed claim, measured beside its peer in one run."""
