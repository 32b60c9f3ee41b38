"""Runs the command line inside the test's own process."""

import csv
import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import pytest

from sottovoce.cli.main import main


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return list(csv.DictReader(io.StringIO(self.out)))


def sottovoce(*arguments):
    """Run the command line in this process. Any exception that would be a traceback fails the test."""
    out, err = io.StringIO(), io.StringIO()
    argv = patch.object(sys, "argv", ["sottovoce", *map(str, arguments)])
    with argv, redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main()
    code = stop.value.code
    message = code if isinstance(code, str) else ""
    return Done(1 if message else code or 0, out.getvalue(), err.getvalue() + message)


def rewritten(manifest, path, columns=None, change=lambda row: row):
    """Copy a manifest, with only some columns or with changed rows."""
    with manifest.open(newline="") as file:
        rows = [change(row | {"path": str(manifest.parent / row["path"])}) for row in csv.DictReader(file)]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns or list(rows[0]), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def report_of(folder):
    return json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)
