"""Whole deployments on one machine, as real processes."""
