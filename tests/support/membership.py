"""Synthetic cohorts whose members and non-members differ in label and attributes, with a leak or without."""

import numpy as np
from scipy.special import expit

from sottovoce.evaluation.dataset import Outputs
from sottovoce.evaluation.leakage.views import View
from sottovoce.evaluation.metadata import AGE_BANDS, Metadata, Split
from sottovoce.tasks import AGITATION, DEPRESSION


def uneven_cohort(seed, task=DEPRESSION, people=200, clips=1, leak=0.0):
    """Return the arguments of a membership attack, and those of its `run`.

    Non-members are a third of the people. They are older, more often men and more often cases, and the model
    errs more on each of those. `leak` is how much closer to their label it scores a member, in logits.
    """
    rng = np.random.default_rng(seed)
    member = np.arange(people) >= people // 3
    person = np.repeat(np.arange(people), clips)
    male = rng.random(people) < np.where(member, 0.35, 0.65)
    years = rng.normal(np.where(member, 40, 50), 14).clip(18, 90).round()
    risk = rng.normal(np.where(member, -0.9, 0.1))
    if task is AGITATION:
        shares = np.round(4 * expit(risk[person] + rng.normal(size=len(person)))) / 4
    else:
        shares = (risk > 0)[person].astype(float)
    voice = rng.normal(0, 0.7, people) + 0.8 * male + 0.03 * (years - 45)
    logits = (2 * shares - 1) * (0.8 + leak * member[person]) - 1 + voice[person]
    logits = logits[:, None] + rng.normal(0, 0.5, (len(person), 2))
    traits = np.column_stack([male, years / 20, rng.normal(size=people)])[person]
    codes = traits[:, None] + rng.normal(size=(len(person), 2, 3))
    model = Outputs.averaged(list(codes), {task.name: list(task.from_share(expit(logits)))})
    metadata = Metadata(
        tasks={task.name: task},
        person=person,
        site=np.full(len(person), ""),
        visit=np.full(len(person), ""),
        years=years[person],
        attributes={
            "sex": np.where(male, "male", "female")[person],
            "age": np.array(AGE_BANDS)[np.searchsorted((31, 46), years, side="right")][person],
        },
        labels={task.name: task.from_share(shares)},
    )
    split = Split(np.flatnonzero(member[person]), np.flatnonzero(~member[person]))
    return (metadata, split, [task.name]), (View(model.shown()), model)
