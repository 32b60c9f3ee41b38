"""The public sentences that TimeAwareMINE's critic chooses among."""

from collections.abc import Sequence

import numpy as np

from sottovoce.corpora.cohort import Participant
from sottovoce.tasks import Attribute

_SEXES = {"female": "a woman", "male": "a man"}
_AGES = ("aged thirty or under", "aged from thirty-one to forty-five", "aged forty-six or over")

ATTRIBUTE_SENTENCES = tuple(f"The speaker is {sex} {age}." for sex in _SEXES.values() for age in _AGES)

# A transcript stands for the nearest of these, so the critic never holds a patient's words.
TOPIC_SENTENCES = (
    "My husband and I have been married for years.",
    "My wife and I live together.",
    "I look after my children at home.",
    "My grandchildren came to visit.",
    "I still live with my parents.",
    "I am a student and have exams soon.",
    "I have retired from my job.",
    "Work keeps me busy at the office.",
    "I lost my job and money is short.",
    "I served in the army.",
    "I have an appointment at the hospital.",
    "I cannot sleep and I am tired.",
    "I feel sad and alone.",
    "That makes me so angry.",
    "Things are good and I am happy.",
    "I went out with my friends.",
    "We travelled somewhere on holiday.",
    "I grew up in another town.",
    "I play sport to keep fit.",
    "I cooked a meal and did the shopping.",
    "The weather changed this morning.",
    "Once upon a time there was a story.",
    "Tell me when we have to leave.",
    "Yes, no, I don't know.",
)


def fitting_sentences(participant: Participant) -> np.ndarray:
    """Mark each attribute sentence that may be true of this person. The less is known, the more may be."""
    sexes = [participant.sex in (sex, None) for sex in _SEXES]
    band = None if participant.age is None else int(participant.age >= 31) + int(participant.age >= 46)
    ages = [band in (index, None) for index in range(len(_AGES))]
    return np.outer(sexes, ages).ravel()


def fitting_classes(participant: Participant, attributes: Sequence[Attribute]) -> np.ndarray:
    """Mark each class of a study's own attributes that may be true of this person."""
    fitting = []
    for attribute in attributes:
        own_class = participant.attribute(attribute.name)
        fitting += [own_class in (index, None) for index in range(len(attribute.classes))]
    return np.array(fitting, bool)
