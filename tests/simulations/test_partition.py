"""In a simulation too, one person changes nothing about how anyone else is treated."""

from dataclasses import replace

import numpy as np
import pytest

from sottovoce.corpora.speech import Speaker
from sottovoce.resolver import load_study
from sottovoce.simulations import partition as partitioning
from sottovoce.simulations.declarations import declared_cards
from sottovoce.simulations.partition import Enrolled, partition
from sottovoce.strategies.federation import for_sites
from sottovoce.strategies.plan import plan_of
from sottovoce.tasks import TASKS

STUDY = for_sites(load_study(None), 5)


@pytest.fixture
def people(small_cohort):
    return [replace(small_cohort.participants[0], id=f"{number:04}") for number in range(91)]


def places(cohort, people):
    silos = partition([replace(cohort, participants=tuple(people))], STUDY)
    return {
        int(person.id): (silo.name, group)
        for silo in silos
        for group in ("training", "held_out")
        for person in getattr(silo, group)
    }


def test_removing_anyone_or_respelling_everyone_moves_nobody(small_cohort, people):
    everyone = places(small_cohort, people)
    assert len(set(everyone.values())) == 10
    for gone in range(len(people)):
        assert places(small_cohort, people[:gone] + people[gone + 1 :]).items() < everyone.items()
    assert places(small_cohort, [replace(one, id=str(int(one.id))) for one in people]) == everyone


def test_dealing_by_rank_would_move_others(small_cohort, people, monkeypatch):
    def by_rank(present):
        monkeypatch.setattr(partitioning, "draw", lambda person, *_: present.index(person) / len(present))
        return places(small_cohort, present)

    assert not by_rank(people[:-1]).items() < by_rank(people).items()


def test_a_sites_size_has_the_noise_that_is_charged_and_one_label_does_not_decide_its_tasks(people):
    unlabelled = tuple(recording.with_labels({"depression": None}) for recording in people[0].recordings)
    crowd = [replace(people[0], recordings=unlabelled)] * 399 + [people[0]]
    site = Enrolled(name="a", tasks=TASKS, training=[Speaker(one, ()) for one in crowd], held_out=[])
    plan = plan_of(STUDY)
    (charge,) = next(part for part in plan if part.release.name == "site counts").charges
    cards = declared_cards(STUDY, plan, [site] * 200)
    noise = charge.noise_multiplier * 3**0.5  # a person adds 1 to each of three counts
    assert np.std([card.size for card in cards]) == pytest.approx(noise, rel=0.3)  # six deviations
    assert np.mean([card.tasks == ("agitation",) for card in cards]) > 0.9
