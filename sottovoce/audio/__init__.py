"""Decoding, the front end, the VAD and the feature cache. Nothing here imports torch."""
