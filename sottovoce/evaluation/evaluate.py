"""Any bundle, measured on any corpus."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sottovoce import __version__
from sottovoce.audio.cache import FeatureCache
from sottovoce.corpora.cohort import Cohort
from sottovoce.corpora.labels import counted
from sottovoce.corpora.speech import Speaker, pass_on_warnings, with_speech
from sottovoce.errors import SottovoceError
from sottovoce.evaluation.conditions import Conditions, under_conditions
from sottovoce.evaluation.examination import Examination, Rivals
from sottovoce.evaluation.leakage.views import Split
from sottovoce.evaluation.listening import Listener
from sottovoce.models.inputs.mel import Mel
from sottovoce.progress import SILENT, Progress, Recorder
from sottovoce.runtime.bundle import Bundle

_BySite = dict[str, list[Speaker]]


def evaluate(
    bundle: Bundle,
    cohorts: Sequence[Cohort],
    *,
    trained_on: Sequence[Cohort] = (),
    conditions: Conditions | None = None,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Return a report on everyone in ``cohorts``.

    Attackers and baselines learn from the people whom the model was ``trained_on``, where those are given.
    """
    log, cache, scorer = Recorder(progress), FeatureCache(), bundle.scorer
    pass_on_warnings(cohorts, log)
    tested, skipped = _heard(cohorts, bundle, cache, log)
    known, _ = _heard(trained_on, bundle, cache, log)
    _check_apart(tested, known, log)
    sites = {name: [*tested.get(name, ()), *known.get(name, ())] for name in tested | known}
    listener = Listener(sites, scorer.front_end, Mel(scorer.front_end), cache, log)
    unseen = np.array(
        [
            at < len(tested.get(name, ()))
            for name, own in sites.items()
            for at, s in enumerate(own)
            for _ in s.entries
        ]
    )
    split = Split(np.flatnonzero(~unseen), np.flatnonzero(unseen)) if known else None
    examination = Examination(listener, scorer, split)
    found = examination.report(Rivals(), log)
    if not found["results"]:
        log.warn(
            f"The corpus has no label for {' or '.join(scorer.settings.tasks)}, which the model scores, "
            "so only leakage is measured."
        )
    return {
        "written_by": __version__,
        "study": str(bundle.about.get("study", "unnamed")),
        "evaluation": {
            "knows_training_people": bool(known),
            "trained_on_synthetic": bool(bundle.about.get("synthetic")),
        },
        "data": {
            "corpora": [cohort.name for cohort in cohorts],
            "people": listener.roster.people(examination.tested),
            "recordings": len(examination.tested),
            "synthetic": any(cohort.synthetic for cohort in cohorts),
            "skipped": skipped,
        },
        **found,
        "conditions": conditions and under_conditions(listener, scorer, examination.tested, conditions, log),
        "privacy": bundle.privacy,
        "model": bundle.about.get("model"),
        "bundle": {"sha256": bundle.digest},
        "warnings": log.warnings,
    }


def official_split(cohorts: Sequence[Cohort]) -> tuple[list[Cohort], list[Cohort]]:
    """Return the corpora's official test people, and the others."""
    tested, others = [], []
    for cohort in cohorts:
        marked = tuple(person for person in cohort.participants if person.split == "test")
        if not marked:
            raise SottovoceError(
                f"The {cohort.name} corpus has no official test split. Leave out --official-split."
            )
        tested.append(replace(cohort, participants=marked))
        if rest := tuple(person for person in cohort.participants if person.split != "test"):
            others.append(replace(cohort, participants=rest))
    return tested, others


def _heard(
    cohorts: Sequence[Cohort], bundle: Bundle, cache: FeatureCache, progress: Progress
) -> tuple[_BySite, int]:
    heard, speakers, skipped = with_speech(cohorts, bundle.scorer.front_end, cache, progress)
    sites = defaultdict(list)
    for cohort in heard:
        for person in cohort.participants:
            sites[person.site or (cohort.name if len(cohorts) > 1 else "")].append(speakers[person])
    return dict(sites), skipped


def _check_apart(tested: _BySite, known: _BySite, progress: Progress) -> None:
    unseen, trained = ([speaker for own in sites.values() for speaker in own] for sites in (tested, known))
    recordings = {entry.key for speaker in trained for entry in speaker.entries}
    if shared := sum(any(entry.key in recordings for entry in speaker.entries) for speaker in unseen):
        raise SottovoceError(
            f"{counted(shared, 'person', 'people')} in --corpus and in --trained-on share a recording, "
            "so the figures would not be for unseen people. Take them out of one of the two."
        )
    if shared := len({s.participant.id for s in unseen} & {s.participant.id for s in trained}):
        progress.warn(
            f"--corpus and --trained-on share {counted(shared, 'participant id')}. If those are the same "
            "people, these figures are not for unseen people."
        )
