"""What the API's longer jobs return, and how a notebook shows it."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sottovoce.api.frames import AnyPath, as_frame
from sottovoce.evaluation import run_folder

if TYPE_CHECKING:
    from pandas import DataFrame

_LONGEST_NAME = 60


@dataclass(frozen=True, repr=False)
class Run:
    """A finished simulation or evaluation. A notebook shows its summary.

    ``report`` is ``report.json`` as a dict. ``predictions`` has a dict for each row of ``predictions.csv``,
    and those rows name people.
    """

    report: dict[str, Any]
    _files: dict[str, bytes]
    predictions: list[dict[str, Any]] = field(default_factory=list)

    @property
    def summary(self) -> str:
        """The report's opening answers and its warnings, as plain text."""
        return "\n".join(f"{heading} {text}" for heading, text in self._summary_lines())

    @property
    def tables(self) -> dict[str, "DataFrame"]:
        """Each of the report's tables as a DataFrame, by the name of its file in ``tables/``."""
        from sottovoce.evaluation.report_tables import tables_of

        frames = {}
        for name, table in tables_of(self.report).items():
            header, *rows = table.lines(synthetic=self.report["data"]["synthetic"])
            frames[name] = as_frame(header, rows).set_index(header[0])
        return frames

    @property
    def predictions_frame(self) -> "DataFrame":
        """``predictions`` as a DataFrame."""
        from sottovoce.evaluation.exports import Prediction

        header = list(self.predictions[0]) if self.predictions else Prediction._fields
        return as_frame(header, [list(row.values()) for row in self.predictions])

    @property
    def metrics_frame(self) -> "DataFrame":
        """``metrics.jsonl`` as a DataFrame: a row for each figure, with its interval."""
        from sottovoce.evaluation.exports import METRICS_COLUMNS

        lines = [json.loads(line) for line in self._files.get(run_folder.METRICS, b"").splitlines()]
        header = [*METRICS_COLUMNS, "synthetic"]
        return as_frame(header, [[line[column] for column in header] for line in lines])

    @property
    def methods(self) -> str | None:
        """A simulation's draft of the methods paragraph."""
        text = self._files.get(run_folder.METHODS)
        return text.decode().strip() if text else None

    @property
    def private_report(self) -> dict[str, Any] | None:
        """``private-report.json`` as a dict, if the simulation was asked for it."""
        text = self._files.get(run_folder.PRIVATE_JSON)
        return json.loads(text) if text else None

    def save(self, folder: AnyPath, *, overwrite: bool = False) -> Path:
        """Write the files that the command would, and return their folder."""
        replacing = run_folder.EXPORTS if "evaluation" in self.report else run_folder.RUN_FILES
        return _save(self._files, folder, overwrite, replacing)

    def __repr__(self) -> str:
        data = self.report["data"]
        people = "synthetic people" if data["synthetic"] else "people"
        return f"<Run of {self.report['study'][:_LONGEST_NAME]!r} on {data['people']:,} {people}>"

    def _repr_html_(self) -> str:
        lines = self._summary_lines()
        paragraphs = [f"<p><b>{escape(heading)}</b> {escape(text)}</p>" for heading, text in lines]
        # These classes keep a notebook from reading dollar signs in a user's text as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(paragraphs)}</div>'

    def _summary_lines(self) -> Sequence[tuple[str, str]]:
        from sottovoce.evaluation.report import short_summary

        return short_summary(self.report)


@dataclass(frozen=True, repr=False)
class Comparison:
    """A finished comparison. A notebook shows its table. ``report`` is its ``report.json`` as a dict."""

    report: dict[str, Any]
    _files: dict[str, bytes]

    @property
    def table(self) -> "DataFrame":
        """``table.csv`` as a DataFrame: a row for each variant, and each figure with its interval."""
        from sottovoce.compare.table import table_lines

        header, *rows = table_lines(self.report)
        return as_frame(header, rows).set_index(header[0])

    def save(self, folder: AnyPath, *, overwrite: bool = False) -> Path:
        """Write the report, the table and the plot, and return their folder."""
        from sottovoce.compare.table import FRONTIER

        return _save(self._files, folder, overwrite, [FRONTIER])

    def __repr__(self) -> str:
        return f"<Comparison of {len(self.report['variants'])} variants>"

    def _repr_html_(self) -> str:
        return self.table[["data", "epsilon", *self.report["shown"]]].to_html(float_format="{:.3f}".format)


def _save(files: dict[str, bytes], folder: AnyPath, overwrite: bool, replacing: Collection[str]) -> Path:
    chosen = run_folder.choose_folder(Path(folder), overwrite=overwrite)
    return run_folder.write_run(chosen, files, overwrite=overwrite, replacing=replacing)
