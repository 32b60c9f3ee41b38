import math

import numpy as np
import pytest

from sottovoce.privacy.masks import Masks
from sottovoce.privacy.randomness import SeededRandomness
from sottovoce.protocol.messages import SiteCard
from sottovoce.strategies.plan import plan_of
from sottovoce.strategies.secure import SecureAggregation
from sottovoce.tasks import TASKS
from tests.support.ledgers import KEYS, PRIVATE_KEYS
from tests.support.studies import quick_study

CARDS = [
    SiteCard(name=name, size=size, tasks=tasks)
    for name, size, tasks in [("a", 5, TASKS), ("b", 20, TASKS[:1]), ("c", 10, ()), ("d", 10, TASKS)]
]


def test_each_tensor_is_divided_by_the_people_of_the_sites_that_train_it_and_its_noise_is_told():
    def shapes_for(tasks):
        return {name: (4000,) for name in (*TASKS, "untrained") if tasks is None or name in tasks}

    (part,) = plan_of(quick_study(privacy={"aggregation": "secure", "largest_roster": 4}))
    aggregation = SecureAggregation(part, 0.5, shapes_for)
    replies = {}
    for card, private in zip(CARDS, PRIVATE_KEYS, strict=False):
        total = np.full(4000 * len(card.tasks), 0.01)
        masks = Masks(private=private, roster=KEYS[:4], context=b"")
        replies[card] = aggregation.reply(total, card, SeededRandomness(0, card.name), masks)
    sums = aggregation.combine(replies)
    noise = part.noise_multiplier * math.sqrt(4 / 3)
    assert {task: summed.people for task, summed in sums.items()} == {"agitation": 35, "depression": 15}
    for summed in sums.values():
        assert summed.noise == pytest.approx(noise)
        assert summed.total.std() == pytest.approx(noise, rel=0.03)
