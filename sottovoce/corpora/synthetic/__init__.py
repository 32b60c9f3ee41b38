"""Synthetic voices, and synthetic corpora made of them. No real person is heard here."""
