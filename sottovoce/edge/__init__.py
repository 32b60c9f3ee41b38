"""The device: it listens, scores and keeps a local history."""
