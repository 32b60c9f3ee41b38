"""``sottovoce enroll``."""


def enroll() -> None:
    """Not built yet."""
    raise NotImplementedError
