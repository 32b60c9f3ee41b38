# Every default. All four methods run on the public weights.
name: default
