"""Where a site's noise and sampling come from."""

import hashlib
import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray

# One floating-point Gaussian leaves gaps that give away what it was added to; a sum of several blunts
# that attack (Holohan and Braghin, 2021).
_DRAWS_SUMMED = 4
_VALUES_AT_ONCE = 16_000  # so that they stay in the processor's cache
_TWO = np.float64(2).view(np.uint64)


class Randomness:
    """ChaCha20, keyed by the operating system. The guarantee rests on nobody being able to predict it."""

    def take(self, count: int) -> bytes:
        """Return fresh random bytes. Each call has its own key, so threads and forks share no stream."""
        return Cipher(algorithms.ChaCha20(os.urandom(32), bytes(16)), None).encryptor().update(bytes(count))

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Return numbers strictly between 0 and 1."""
        return (self._symmetric(count) + 1) / 2

    def sample(self, count: int, rate: float) -> NDArray[np.intp]:
        """Return a Poisson sample of ``range(count)``: each independently at this rate, and perhaps none."""
        return np.flatnonzero(self.uniform(count) < rate)

    def normal(self, count: int) -> NDArray[np.float64]:
        """Return standard normal numbers, by the inverse of their distribution in double precision."""
        total = torch.zeros(count, dtype=torch.float64, device="cpu")
        for _ in range(_DRAWS_SUMMED):
            for part in total.split(_VALUES_AT_ONCE):
                part += torch.from_numpy(self._symmetric(len(part))).erfinv_()
        return total.mul_((2 / _DRAWS_SUMMED) ** 0.5).numpy()

    def _symmetric(self, count: int) -> NDArray[np.float64]:
        """Return odd multiples of 2^-52 between -1 and 1, all equally likely. Every step is exact."""
        bits = np.frombuffer(self.take(8 * count), dtype="<u8") >> np.uint64(12)
        bits |= _TWO  # they become the fraction of a number from 2 to 4
        values = bits.view(np.float64)
        values -= 3
        values += 2.0**-52
        return values


class SeededRandomness(Randomness):
    """Repeatable, and so **not private**: whoever knows the seed can subtract the noise."""

    def __init__(self, seed: int, site: str) -> None:
        self._generator = generator_for(str(seed).encode(), site)

    def take(self, count: int) -> bytes:
        """Return the next bytes of the seeded stream."""
        return self._generator.bytes(count)


def randomness_for(seed: int | None, name: str) -> Randomness:
    """Return the operating system's randomness or, for a study with a seed, the stream of this name."""
    return Randomness() if seed is None else SeededRandomness(seed, name)


def generator_for(key: bytes, name: str) -> np.random.Generator:
    """Return a stream of one's own, so that what one person draws does not depend on who else is there.

    It picks windows and masks. It is never used for the noise or for sampling people.
    """
    digest = hashlib.sha256(key + b"\0" + name.encode(errors="surrogatepass")).digest()
    return np.random.default_rng(int.from_bytes(digest))
