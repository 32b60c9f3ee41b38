"""Building public weights from public speech, with no noise and no private data."""
