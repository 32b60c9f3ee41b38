"""Where a site's noise and sampling come from."""

import hashlib
import os

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from sottovoce.privacy.threads import thread_pool

# One floating-point Gaussian leaves gaps that give away what it was added to; a sum of several blunts
# that attack (Holohan and Braghin, 2021).
_DRAWS_SUMMED = 4
_WORTH_THREADS = 50_000


class Randomness:
    """The operating system's generator. The privacy guarantee rests on nobody being able to predict it."""

    _draws_at_once = _DRAWS_SUMMED

    def take(self, count: int) -> bytes:
        """Return fresh random bytes."""
        return os.urandom(count)

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Return numbers strictly between 0 and 1."""
        bits = np.frombuffer(self.take(8 * count), dtype="<u8") >> np.uint64(12)
        return (bits + 0.5) / 2.0**52

    def normal(self, count: int) -> NDArray[np.float64]:
        """Return standard normal numbers."""
        with thread_pool(self._draws_at_once if count >= _WORTH_THREADS else 1) as spread:
            draws = spread(lambda size: ndtri(self.uniform(size)), [count] * _DRAWS_SUMMED)
            return sum(draws, np.zeros(count)) / _DRAWS_SUMMED**0.5


class SeededRandomness(Randomness):
    """Repeatable, and so **not private**: whoever knows the seed can subtract the noise."""

    _draws_at_once = 1  # a stream must be read in order

    def __init__(self, seed: int, site: str) -> None:
        self._generator = generator_for(str(seed).encode(), site)

    def take(self, count: int) -> bytes:
        """Return the next bytes of the seeded stream."""
        return self._generator.bytes(count)


def generator_for(key: bytes, name: str) -> np.random.Generator:
    """Return a stream of one's own, so that what one person draws does not depend on who else is there.

    It picks windows and masks. It is never used for the noise or for sampling people.
    """
    digest = hashlib.sha256(key + b"\0" + name.encode(errors="surrogatepass")).digest()
    return np.random.default_rng(int.from_bytes(digest))
