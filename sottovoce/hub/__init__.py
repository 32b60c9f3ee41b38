"""The device service: it enrols devices, signs models for them and shows their health."""
