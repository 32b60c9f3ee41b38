"""Invented transcripts. The synthetic voices only babble, so these stand for what was said."""

import numpy as np

from sottovoce.corpora.synthetic.voices import State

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


def sentence(state: State, rng: np.random.Generator) -> str:
    """Pick something to say, which reflects the speaker's state about half of the time."""
    weights = np.array([0.6, 0.2 * state.agitation, 0.8 * state.depression])
    choices = (_NEUTRAL, _AGITATED, _LOW)[rng.choice(3, p=weights / weights.sum())]
    return choices[rng.integers(len(choices))]
