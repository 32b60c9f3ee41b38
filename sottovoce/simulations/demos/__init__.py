"""The names by which the first release started the demos, which are in ``sottovoce.demos``."""
