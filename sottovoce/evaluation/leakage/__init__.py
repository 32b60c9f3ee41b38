"""Attackers, trained afresh on what a model shows and tried on people whom they never saw."""
