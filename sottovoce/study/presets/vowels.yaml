# For held vowels, which the speech gate would drop.
name: vowels
front_end: {gate: voice}
