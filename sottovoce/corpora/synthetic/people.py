"""What the synthetic corpora share: questionnaires and words that follow the voice, and sites' sounds."""

import numpy as np

from sottovoce.audio.frontend import Floats
from sottovoce.corpora.synthetic.voices import State, random_voice, room_noise, speak

_FEWEST_PEOPLE = 4
_BRIGHTNESS = (0.0, 0.08, -0.08, 0.15, -0.15, 0.05, -0.05)
_NEUTRAL = (
    "i took the bus into town on tuesday",
    "we usually eat at about seven",
    "my sister lives two streets away",
    "work has been much the same as ever",
    "it rained for most of the weekend",
    "i have been reading in the evenings",
)
_AGITATED = (
    "i cannot sit still for a minute",
    "everyone keeps getting in my way",
    "my thoughts will not slow down",
    "i snapped at somebody again this morning",
)
_LOW = (
    "i stayed in bed for most of the day",
    "nothing seems worth the effort lately",
    "i have stopped seeing my friends",
    "i am tired however long i sleep",
)


def scaled(people: int, scale: float) -> int:
    """Return the size of a site in a smaller or larger federation."""
    return max(_FEWEST_PEOPLE, round(people * scale))


def phq8_items(depressed: bool, rng: np.random.Generator) -> tuple[int, ...]:
    """Draw eight answers of 0 to 3, whose total is 10 or more just when the person is depressed."""
    total = 10 + rng.binomial(14, 0.4) if depressed else rng.binomial(9, 0.35)
    return tuple(np.bincount(rng.permutation(24)[:total] // 3, minlength=8).tolist())


def severity(phq8: int, rng: np.random.Generator) -> float:
    """Return how depressed a voice sounds, from 0 to 1. It follows the score only loosely."""
    return float(np.clip((phq8 - 2) / 16 + rng.normal(0, 0.12), 0, 1))


def microphone(samples: Floats, site: int) -> Floats:
    """Make a site's recordings a little brighter or duller than the next site's."""
    return samples - np.float32(_BRIGHTNESS[site]) * np.roll(samples, 1)


def interviewer(seconds: float, rng: np.random.Generator) -> Floats:
    """Return speech from the one interviewer, whom the readers must leave out."""
    voice = random_voice(np.random.default_rng(0), sex="female", age=35)
    return 0.5 * speak(voice, State(agitation=1), seconds, rng)


class Tape:
    """A recording that is built up a sound at a time."""

    def __init__(self, rng: np.random.Generator, rate: int) -> None:
        self._rng, self._rate = rng, rate
        self._sounds: list[Floats] = []
        self.seconds = 0.0

    def add(self, sound: Floats) -> tuple[float, float]:
        """Append a sound, and return when it starts and ends."""
        start = self.seconds
        self._sounds.append(sound)
        self.seconds += len(sound) / self._rate
        return start, self.seconds

    def wait(self, seconds: float) -> None:
        """Append the sound of the empty room."""
        self.add(0.3 * room_noise(round(seconds * self._rate), self._rng))

    def samples(self) -> Floats:
        """Return everything so far."""
        return np.concatenate(self._sounds)


def sentence(state: State, rng: np.random.Generator) -> str:
    """Pick something to say, which reflects the speaker's state about half of the time."""
    weights = np.array([0.6, 0.2 * state.agitation, 0.8 * state.depression])
    choices = (_NEUTRAL, _AGITATED, _LOW)[rng.choice(3, p=weights / weights.sum())]
    return choices[rng.integers(len(choices))]
