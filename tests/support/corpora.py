"""Tables in every form in which people save them, and a way to compare cohorts."""

import csv
import io
import re
from pathlib import Path

import openpyxl

from sottovoce.corpora.read import read_corpus
from sottovoce.tasks import DataSpec

FORMS = [
    "plain",
    "bom",
    "utf-16",
    "cp1252",
    "crlf",
    "semicolons",
    "tabs",
    "title",
    "blank-rows",
    "headers",
    "xlsx",
]


def save(path: Path, rows, form: str = "plain") -> Path:
    """Write rows under ``path``, or beside it as .xlsx, and return the file."""
    rows = [["" if cell is None else str(cell) for cell in row] for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    if form == "xlsx":
        return _workbook(path.with_suffix(".xlsx"), rows)
    delimiter = {"semicolons": ";", "tabs": "\t"}.get(form, "\t" if path.suffix == ".tsv" else ",")
    if form == "semicolons":
        rows = [[re.sub(r"^(\d+)\.(\d+)$", r"\1,\2", cell) for cell in row] for row in rows]
    elif form == "title":
        rows = [["Exported for the study, by hand; do not edit"], [], *rows]
    elif form == "blank-rows":
        rows = [line for row in rows for line in (row, [], [""] * len(row))]
    elif form == "headers":
        rows[0] = [f" {cell.upper()} " for cell in rows[0]]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\r\n" if form == "crlf" else "\n").writerows(rows)
    path.write_bytes(
        text.getvalue().encode({"bom": "utf-8-sig", "utf-16": form, "cp1252": form}.get(form, "utf-8"))
    )
    return path


def _workbook(path: Path, rows) -> Path:
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(
            [float(cell) if re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", cell) else cell or None for cell in row]
        )
    book.save(path)
    return path


def read(folder: Path, text: str, **spec):
    """Read a manifest with this text, as a study with this spec would."""
    (folder / "m.csv").write_text(text)
    return read_corpus(folder / "m.csv", spec=DataSpec(**spec))


def read_with(folder: Path, manifest: str, table: str | None = None, dictionary: str | None = None, **spec):
    """Read a manifest with a table of labels and a data dictionary beside it."""
    if dictionary is not None:
        (folder / "dictionary.yaml").write_text(dictionary)
    if table is not None:
        spec["labels"] = folder / "labels.csv"
        spec["labels"].write_text(table)
    return read(folder, manifest, **spec)


def passed_over(cohort) -> str:
    return "\n".join(cohort.passed_over)


def labels(cohort, task: str) -> dict:
    return {person.id: [r.label(task) for r in person.recordings] for person in cohort.participants}


def people(cohort) -> dict:
    return {person.id: person for person in cohort.participants}


def reasons(cohort) -> str:
    return "\n".join(f"{skip.item}: {skip.reason}" for skip in cohort.skipped)
