"""A study's labels and attributes, with sex and age, from the rows that hold them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from sottovoce.corpora import redcap
from sottovoce.corpora.accounts import Account, Doubt, Reading
from sottovoce.corpora.cohort import Cohort
from sottovoce.corpora.faults import NotIsolatedError, at_a_real_site, misfit
from sottovoce.corpora.rows import Row
from sottovoce.corpora.text import counted
from sottovoce.corpora.values import AGE, PHQ8, SEX, Target, reading_of
from sottovoce.errors import SottovoceError
from sottovoce.tasks import BUILT_IN, DEPRESSION, Binary, DataSpec

_PHQ8_CUT_OFF = 10
_Source = tuple[str, str, str]  # a target's name, a table and a column


@dataclass(frozen=True)
class Answer:
    """What one row says of a person: 0 or 1, a score, or the index of a class. Blanks are left out."""

    place: str
    session: str | None
    values: Mapping[Target, float]


def targets_of(spec: DataSpec) -> list[Target]:
    """Return everything that is read from columns for a study."""
    return [*spec.per_recording, *spec.attributes, SEX, AGE]


def is_built_in(target: Target) -> bool:
    """Say whether it is agitation or depression as every study has them, unless it declares others."""
    usual = BUILT_IN.get(target.name)
    return usual is not None and type(target) is type(usual) and target.column == usual.column


def is_depression(target: Target) -> bool:
    """Say whether it is the label that a PHQ-8 total can stand in for."""
    return isinstance(target, Binary) and target.column == DEPRESSION.column


def columns_of(*targets: Target) -> list[str]:
    """Return the names of the columns from which these are read."""
    names = [target.column for target in targets]
    return [*names, PHQ8.column] if any(map(is_depression, targets)) else names


def depressed(phq8: float | None) -> int | None:
    """Apply the usual cut-off: a PHQ-8 total of 10 or more."""
    return None if phq8 is None else int(phq8 >= _PHQ8_CUT_OFF)


class LabelReader:
    """Reads values from rows, and counts what each cell was taken for. Call ``finish`` after the last."""

    def __init__(self) -> None:
        self._known: dict[object, Reading] = {}  # so that each distinct cell is parsed once
        self._counts: dict[_Source, Counter[Reading]] = defaultdict(Counter)
        self._errors: list[tuple[SottovoceError, _Source]] = []
        self._disagreements = 0

    def answer(self, row: Row, targets: Iterable[Target], session: str | None = None) -> Answer:
        """Read a row. Where depression is blank, a PHQ-8 total stands in for it."""
        values = {target: self.value(row, target) for target in targets}
        for target in filter(is_depression, list(values)):
            from_total = depressed(values[PHQ8] if PHQ8 in values else self.value(row, PHQ8))
            if values[target] is None:
                values[target] = from_total
            elif from_total not in (None, values[target]):
                self._disagreements += 1
        return Answer(row.place, session, {key: value for key, value in values.items() if value is not None})

    def value(self, row: Row, target: Target) -> float | None:
        """Read one cell, or the sum of several. One that is not understood is blank until ``finish``."""
        columns = row.header.columns(target.column)
        if not columns:
            return None
        source = (target.name, row.header.table, " + ".join(column.title for column in columns))
        cells = tuple(map(row.cell, columns))
        try:
            reading = self._known.get((target, row.header, cells)) or reading_of(row, target, columns)
            self._known[target, row.header, cells] = reading
        except NotIsolatedError:
            raise
        except SottovoceError as error:
            reading = Reading(" + ".join(cells), "not understood", doubt=Doubt.NOT_UNDERSTOOD)
            self._errors.append((error, source))
        if reading.value is not None and target.name not in (SEX.name, AGE.name):
            reading = redcap.with_form_status(reading, row, columns[0])
        self._counts[source][reading] += 1
        return reading.value

    def finish(self, cohort: Cohort) -> Cohort:
        """Add the accounts to a cohort, or raise the first error with all else that its column has wrong."""
        accounts = {key: Account(*key, tuple(counts.most_common())) for key, counts in self._counts.items()}
        for error, source in self._errors:
            if at_a_real_site():
                misfit(error)
            elif len(self._errors) == 1:
                raise SottovoceError(f"{error} If it is a code, say what it means in a data dictionary.")
            else:
                raise SottovoceError(f"{error} {accounts[source].message(Doubt.NOT_UNDERSTOOD)}")
        if self._disagreements:
            rows = counted(self._disagreements, "row")
            cohort = cohort.warned(f"On {rows}, depression disagrees with phq8; depression is used.")
        messages = [message for account in accounts.values() for message in account.messages()]
        return replace(cohort, accounts=(*cohort.accounts, *accounts.values())).passing_over(*messages)
