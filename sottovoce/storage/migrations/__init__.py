"""Upgrades of stored formats, one module a format, so that the rest of the code knows only the latest."""
