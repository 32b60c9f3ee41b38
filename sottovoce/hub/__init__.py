"""The hub: it enrols devices, signs models for them, and shows staff their health and flags."""
