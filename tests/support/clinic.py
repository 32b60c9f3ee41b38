"""A site's operator at the command line, with a manifest that they keep editing."""

import json
from pathlib import Path

import numpy as np

from sottovoce.client.folder import SiteFolder
from sottovoce.client.shortfalls import read_people
from sottovoce.corpora.synthetic.folders import write_wav
from sottovoce.progress import SILENT
from tests.support.cli import sottovoce
from tests.support.manifests import write_rows

PEOPLE = 40  # so many that neither group is ever empty by chance
GROUPS = ("training", "held_out", "withdrawn", "in_both_groups")


def write_recordings(folder):
    """Write two short noises for each of the ids 001 to 040, and return their rows."""
    rows = []
    for person in range(1, PEOPLE + 1):
        for take in (1, 2):
            path = folder / f"{person}-{take}.wav"
            write_wav(path, np.random.default_rng([person, take]).uniform(-0.5, 0.5, 1600))
            rows.append({"path": str(path), "participant": f"{person:03}", "depression": person % 2})
    return rows


def renamed(rows, rename):
    """Return the rows with other ids. ``rename`` is a function, or a dictionary of the ids that change."""
    change = rename if callable(rename) else lambda id_: rename.get(id_, id_)
    return [row | {"participant": change(row["participant"])} for row in rows]


def without_zeros(id_):
    """Respell an id as a spreadsheet does."""
    return str(int(id_))


class Clinic:
    """A new site in the current folder, which holds out half of its people."""

    def __init__(self, rows):
        self.path = Path("site")
        self.manifest = Path("manifest.csv").absolute()
        self.rows = rows
        self.save(rows)
        self.run("init", "--cohort", "clinic", "--size", 20, "--holdout", 0.5)

    @property
    def folder(self):
        return SiteFolder(self.path)

    def save(self, rows):
        write_rows(self.manifest, rows)

    def rows_of(self, id_):
        return [row for row in self.rows if row["participant"] == id_]

    def run(self, *arguments):
        """Run a ``site`` command that must succeed, and return all that it printed."""
        done = sottovoce("site", *arguments)
        assert done.status == 0, done.err
        return done.out + done.err

    def refusal(self, *arguments):
        done = sottovoce("site", *arguments)
        assert done.status == 1, done.out
        return done.err

    def people(self):
        done = sottovoce("site", "people", "--corpus", self.manifest, "--json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    def ledger(self):
        return json.loads(sottovoce("site", "ledger", "--json").out)

    def placement(self, *, for_study=False):
        folder = self.folder
        return read_people(folder, folder.usual_spec(), self.manifest, SILENT, for_study=for_study)

    def ids_in(self, group, **how):
        return [person.id for person in getattr(self.placement(**how), group)]

    def groups(self, **how):
        return groups_by_file(self.placement(**how))


def groups_by_file(placement):
    """Return the group in which each recording is, which no respelling of an id may change."""
    return {
        recording.source.path.name: group
        for group in GROUPS
        for person in getattr(placement, group)
        for recording in person.recordings
    }
