"""How many recordings of each label were excluded, because they could not be read or the VAD passed nothing.

The counts name nobody, but they are exact. They may go in a local report, and never leave a real site.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sottovoce.corpora.cohort import Cohort, Participant
from sottovoce.progress import Progress
from sottovoce.tasks import Classes, Score, Task

# Exclusion is uneven when one label loses this many recordings, and passes the others by both margins.
_FEWEST_EXCLUDED = 2
_LEAST_ODDS_RATIO = 2.0
_LEAST_GAP = 0.02

_Counts = Mapping[str, int]
Exclusions = Mapping[str, Mapping[str, _Counts]]  # by task, then by label


def excluded_by_label(
    people: Sequence[Participant], kept: Iterable[Participant], tasks: Iterable[Task]
) -> Exclusions:
    """Return JSON data for each task that lost a labelled recording.

    A label has ``recordings``, ``excluded_recordings``, ``people`` and ``excluded_people``, who are those
    left with no recording of that label.

    Args:
        people: Everyone, with all their recordings.
        kept: Those who remain, with the recordings that remain.
    """
    usable = {recording.source for person in kept for recording in person.recordings}
    found = {}
    for task in tasks:
        labels: dict[str, Counter[str]] = defaultdict(Counter)
        for person in people:
            lost_by_label = defaultdict(list)
            for recording in person.recordings:
                label = recording.label(task.name)
                if label is not None:
                    lost_by_label[label_name(task, label)].append(recording.source not in usable)
            for name, lost in lost_by_label.items():
                labels[name]["recordings"] += len(lost)
                labels[name]["excluded_recordings"] += sum(lost)
                labels[name]["people"] += 1
                labels[name]["excluded_people"] += all(lost)
        if any(counts["excluded_recordings"] for counts in labels.values()):
            found[task.name] = {name: dict(labels[name]) for name in sorted(labels)}
    return found


def excluded_from(cohorts: Sequence[Cohort], kept: Iterable[Participant]) -> Exclusions:
    """Return ``excluded_by_label`` for some corpora together, and the tasks that they were read for."""
    people = [person for cohort in cohorts for person in cohort.participants]
    return excluded_by_label(people, kept, cohorts[0].spec.tasks if cohorts else ())


def label_name(task: Task, label: float) -> str:
    """Return the name of a label's class. A score is split at its cutoff."""
    if isinstance(task, Score):
        return f"{'from' if label >= task.positive_from else 'below'} {task.positive_from:g}"
    return task.classes[int(label)] if isinstance(task, Classes) else f"{label:g}"


def exclusion_lines(exclusions: Exclusions) -> Iterator[str]:
    """Yield a sentence for each label of each task that lost a recording."""
    for task, labels in exclusions.items():
        for label, counts in labels.items():
            yield (
                f"Excluded with {task} {label}: "
                f"{counts['excluded_recordings']:,} of {counts['recordings']:,} recordings, "
                f"and {counts['excluded_people']:,} of {counts['people']:,} people."
            )


def exclusion_warnings(exclusions: Exclusions) -> Iterator[str]:
    """Yield a warning for each task in which one label lost clearly more than the others."""
    for task, labels in exclusions.items():
        for label, counts in labels.items():
            lost = counts["excluded_recordings"]
            total = counts["recordings"]
            others_lost = sum(other["excluded_recordings"] for other in labels.values()) - lost
            others_total = sum(other["recordings"] for other in labels.values()) - total
            if others_total and _is_uneven(lost, total, others_lost, others_total):
                yield (
                    f"Exclusion is uneven: {lost / total:.0%} of the recordings with {task} {label} were "
                    f"left out, and {others_lost / others_total:.0%} of the others. Results on the rest may "
                    "not hold for everyone with that label."
                )


def tell_exclusions(exclusions: Exclusions, progress: Progress) -> None:
    """Note the counts, and warn if they are uneven."""
    for line in exclusion_lines(exclusions):
        progress.note(line)
    for warning in exclusion_warnings(exclusions):
        progress.warn(warning)


def _is_uneven(lost: int, total: int, others_lost: int, others_total: int) -> bool:
    share = lost / total
    others_share = others_lost / others_total
    higher_odds = share * (1 - others_share) >= _LEAST_ODDS_RATIO * others_share * (1 - share)
    return lost >= _FEWEST_EXCLUDED and higher_odds and share - others_share >= _LEAST_GAP
