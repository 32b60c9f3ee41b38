"""Reading a site's people for a study, and telling its operator how the corpus falls short of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sottovoce.client.folder import SiteFolder, too_few
from sottovoce.client.people import Placement, place_people
from sottovoce.client.reading import read_site_corpus
from sottovoce.corpora.cohort import Cohort
from sottovoce.corpora.ids import id_warnings
from sottovoce.corpora.text import counted
from sottovoce.errors import SottovoceError
from sottovoce.progress import SILENT, Progress, Recorder
from sottovoce.study.schema import Study
from sottovoce.tasks import DataSpec


def read_people(
    folder: SiteFolder, spec: DataSpec, corpus: Path, progress: Progress, *, for_study: bool = False
) -> Placement:
    """Read the corpus, and place each person in their group. Only ``progress`` hears of faults in it."""
    cohort = read_site_corpus(folder, corpus, spec, progress)
    placement = place_people(folder, cohort, corpus, for_study=for_study)
    for warning in id_warnings(cohort.suspect_ids)[0]:
        progress.warn(warning)
    merged = sum(bool(person.other_ids) for person in placement.everyone)
    if merged:
        people = counted(merged, "person is", "people are")
        progress.warn(f"{people} listed under several ids, which count as one. Run sottovoce site people.")
    if placement.in_both_groups:
        people = counted(len(placement.in_both_groups), "person is", "people are")
        progress.warn(f"{people} left out, having been in both groups. Run sottovoce site people.")
    shortfall = too_few(folder, sum(bool(person.recordings) for person in placement.training))
    if shortfall:
        progress.warn(shortfall)
    return placement


class Fit(NamedTuple):
    """How a site's corpus suits a study."""

    no_labels: str | None  # why the study would read none of the site's labels, if so
    warnings: Sequence[str] = ()
    cohort: Cohort | None = None  # as the study would read it


def shortfalls(folder: SiteFolder, study: Study, corpus: Path | None) -> Fit:
    """Read the corpus as a study would, and say how it falls short."""
    spec = folder.policy().data_spec(study, folder.labels())
    columns = " or ".join(task.column for task in study.task_list)
    no_labels = None
    if not spec.tasks:
        no_labels = (
            f"The policy does not allow {columns} as a label. To allow it, add it to tasks in policy.yaml."
        )
    if corpus is None:
        return Fit(no_labels)
    log = Recorder(SILENT)
    try:
        cohort = read_site_corpus(folder, corpus, spec, log)
    except SottovoceError as error:
        return Fit(no_labels or f"The corpus cannot be read. {error}")
    unlabelled = [task.column for task in spec.tasks if not _has_label(cohort, task.name)]
    if spec.tasks and len(unlabelled) == len(spec.tasks):
        no_labels = f"No recording of {corpus} has a label for {' or '.join(unlabelled)}."
    else:
        for column in unlabelled:
            log.warn(f"The policy offers {column}, and no recording has that label.")
    expected_to_train = round(len(cohort.participants) * (1 - folder.ledger.opening.holdout))
    warning = too_few(folder, expected_to_train)
    if warning:
        log.warn(warning)
    return Fit(no_labels, log.warnings, cohort)


def _has_label(cohort: Cohort, task: str) -> bool:
    return any(recording.label(task) is not None for recording in cohort.recordings)
