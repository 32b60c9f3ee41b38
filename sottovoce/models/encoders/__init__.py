"""The encoders that a study can choose from."""
