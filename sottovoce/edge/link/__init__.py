"""The device's link to its hub. Everything it stores is under ``link/`` in the state folder."""
