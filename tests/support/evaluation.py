"""Made-up people and codes, with a leak planted or not."""

import numpy as np

from sottovoce.evaluation.dataset import Outputs
from sottovoce.evaluation.estimates import as_json
from sottovoce.evaluation.leakage.attacks import Target, attack
from sottovoce.evaluation.leakage.views import View
from sottovoce.evaluation.metadata import AGE_BANDS, Metadata, Split
from sottovoce.tasks import AGITATION, DEPRESSION


def metadata(people=48, clips=8, seed=0, tasks=(AGITATION, DEPRESSION), **columns):
    person, rng = np.repeat(np.arange(people), clips), np.random.default_rng(seed)
    made = {
        "person": person,
        "site": np.array(["east", "west"])[person // 2 % 2],
        "sex": np.array(["female", "male"])[person % 2],
        "age": np.array(AGE_BANDS)[person % 3],
        "visit": np.tile(np.where(np.arange(clips) < clips / 2, "first", "later"), people),
        "agitation": rng.integers(0, 5, len(person)).astype(float),
        "depression": (person % 5 < 2).astype(float),
    }
    made |= {name: np.resize(values, len(person)) for name, values in columns.items()}
    labels = {task.name: made.pop(task.name) for task in tasks}
    return Metadata(
        tasks={task.name: task for task in tasks},
        labels=labels,
        years=made.pop("years", np.array([25.0, 40, 60])[person % 3]),
        **{name: made.pop(name) for name in ("person", "site", "visit")},
        attributes={name: groups for name, groups in made.items() if groups.dtype.kind == "U"},
    )


def windows(rows, *, sex=0.0, age=0.0, voice=0.0, seed=0, width=4):
    """Two noisy windows a recording. Sex and age each shift one value, and a voice shifts them all."""
    rng = np.random.default_rng(seed)
    shift = voice * rng.standard_normal((rows.person.max() + 1, width))[rows.person]
    shift[:, 0] += sex * (rows.attributes["sex"] == "male")
    shift[:, 1] += age * (rows.person % 3)
    return list(shift[:, None] + rng.standard_normal((len(shift), 2, width)))


def outputs(rows, codes, error=1.0, seed=1):
    noise = np.random.default_rng(seed).standard_normal((len(codes), 2))
    return Outputs.averaged(
        codes, {"agitation": list(rows.labels["agitation"][:, None] + noise * np.c_[error])}
    )


def halves(rows, known=None):
    known = rows.person < (known or (rows.person.max() + 1) // 2)
    return Split(np.flatnonzero(known), np.flatnonzero(~known))


def attacked(rows, codes, *, raw=None, useful=True, error=1.0, split="halves", transformer=False):
    target = Target(
        metadata=rows, outputs=outputs(rows, codes, error), split=halves(rows) if split == "halves" else split
    )
    beside = {"raw": View(raw)} if raw else {}
    return as_json(attack(target, useful=useful, beside=beside, transformer=transformer))
