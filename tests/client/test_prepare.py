"""Whether a site's data suits a study is told to its operator, and never to the coordinator."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import MessageType

from sottovoce.audio.sources import AudioFile
from sottovoce.audit.rig import DECLARED_SIZE, flat, nudged_weights
from sottovoce.client.reading import read_site_corpus
from sottovoce.client.shortfalls import read_people, shortfalls
from sottovoce.errors import SottovoceError
from sottovoce.methods import site_data
from sottovoce.progress import SILENT, Recorder
from sottovoce.protocol.messages import CONSTANTS
from tests.support.sites import new_folder, opened
from tests.support.studies import NOISELESS, compact_study

EXACT = compact_study(**NOISELESS)


@pytest.fixture
def seen(tmp_path_factory):
    """Return a site's declaration, its noiseless sum in clip norms, and what its operator was told."""

    def observe(read, study=EXACT, **rules):
        rules = {"declared_size": DECLARED_SIZE, "test_data": True} | rules
        folder, log = new_folder(tmp_path_factory.mktemp("site"), **rules), Recorder(SILENT)
        cohort = read(folder, log) if callable(read) else read
        probe = opened(folder, study, cohort, log)
        total = flat(probe.train(nudged_weights(study), 0)) * DECLARED_SIZE / study.stages[0].clip_norm
        return dict(probe.send(MessageType.QUERY).content[CONSTANTS]), total, " ".join(log.warnings)

    return observe


def read_for(folder, study, corpus, progress):
    spec = folder.policy().data_spec(study, folder.labels())
    return read_site_corpus(folder, corpus, spec, progress)


def of(cohort, *people):
    return replace(cohort, participants=people)


def test_reaching_the_minimum_cohort_moves_the_sum_by_one_person_only(seen, small_cohort):
    """A site that stayed empty under its minimum would jump by everyone's gradient here."""
    under, at = (seen(of(small_cohort, *small_cohort.participants[:n]), minimum_cohort=5) for n in (4, 5))
    assert under[0] == at[0] and 0 < np.linalg.norm(at[1] - under[1]) <= 1.0001 < np.linalg.norm(at[1])


@pytest.mark.parametrize(("minimum", "warned"), [(12, False), (13, True)])
def test_the_operator_hears_of_too_few_people(tmp_path, small_manifest, minimum, warned):
    log = Recorder(SILENT)
    read_people(new_folder(tmp_path, minimum_cohort=minimum), EXACT.data_spec(), small_manifest, log)
    assert ("There are 12 training participants" in " ".join(log.warnings)) == warned


class Unsuited(AudioFile):
    def refusal(self, front_end):
        return "It has another hop."


@pytest.mark.parametrize(("fault", "told"), [("source", "It has another hop."), ("error", "patient-0042")])
def test_someone_who_cannot_be_prepared_adds_zero_and_costs_nobody_else(
    seen, small_cohort, monkeypatch, fault, told
):
    odd, *rest = small_cohort.participants[:3]
    expected, real = seen(of(small_cohort, *rest)), site_data.speech_windows

    def windows(speaker, *given):
        if speaker.participant.id == odd.id:
            raise ValueError("patient-0042")
        return real(speaker, *given)

    if fault == "source":
        odd = replace(
            odd, recordings=tuple(replace(r, source=Unsuited(r.source.path)) for r in odd.recordings)
        )
    else:
        monkeypatch.setattr(site_data, "speech_windows", windows)
    declared, total, said = seen(of(small_cohort, odd, *rest))
    assert (declared, total.tolist()) == (expected[0], expected[1].tolist()) and told in said


def test_a_range_that_the_coordinator_chose_cannot_ask_whether_anyone_is_outside_it(
    seen, small_manifest, tmp_path
):
    study = compact_study(tasks={"vhi": {"kind": "score", "range": [0, 50]}}, **NOISELESS)
    rows = list(csv.DictReader(small_manifest.read_text().splitlines()))
    people = sorted({row["participant"] for row in rows})[:3]

    def with_first(value):
        scores = dict(zip(people, (value, 10, 40), strict=True))
        lines = [
            f"{small_manifest.parent / row['path']},{row['participant']},{scores[row['participant']]}"
            for row in rows
            if row["participant"] in scores
        ]
        (path := tmp_path / "manifest.csv").write_text("\n".join(["path,participant,vhi", *lines]))
        return seen(lambda folder, log: read_for(folder, study, path, log), study, tasks=["vhi"])

    outside, blank, inside = with_first(51), with_first(""), with_first(50)
    assert outside[0] == inside[0] and outside[1].tolist() == blank[1].tolist() != inside[1].tolist()
    assert "do not fit" in outside[2] and "manifest.csv" in outside[2] and not inside[2]


def test_a_site_that_has_never_read_its_corpus_does_not_start(tmp_path):
    with pytest.raises(SottovoceError, match="gone: does not exist"):
        read_for(new_folder(tmp_path), EXACT, tmp_path / "gone", SILENT)


def test_the_operator_can_learn_it_before_approving(tmp_path, small_manifest):
    assert shortfalls(new_folder(tmp_path), EXACT, small_manifest)[:2] == (None, [])
    study = compact_study(tasks={"vhi": {"kind": "score", "range": [0, 50]}})
    lacking, (few,), _ = shortfalls(
        new_folder(tmp_path, "b", tasks=["vhi"], minimum_cohort=13), study, small_manifest
    )
    assert "has a label for vhi" in lacking and "There are 12" in few


WIDE = {"tasks": {"vhi": {"kind": "score", "range": [0, 2000]}}}
DEPRESSION = {"tasks": {"depression": {"kind": "binary", "per": "person"}}}


@pytest.mark.parametrize(
    ("settings", "header", "others", "added", "table"),
    [
        (WIDE | {"recorded_tasks": ["reading"]}, "vhi;task", "1;", ["x.wav;x;1;reading"], None),
        (WIDE, "vhi", "1", ["x.wav;x;1"], "participant,vhi\nx,1"),
        (WIDE, "vhi;bmi", "1,250;", ["x.wav;x;;22.5"], None),
        (WIDE, "vhi;session", "1;1", ["x.wav;x;3;1", ";x;4;1"], None),
        (WIDE, "vhi", "1", ["x.wav;x;3", "x.wav;x;4"], None),
        (DEPRESSION, "depression;session", "1;1", ["x.wav;x;0;1", "y.wav;x;1;1"], None),
    ],
    ids=["recorded task", "table of labels", "decimal mark", "visit", "repeated audio", "session"],
)
def test_one_persons_rows_change_nothing_that_is_read_of_the_others(
    tmp_path, settings, header, others, added, table
):
    study, path = compact_study(**settings), tmp_path / "manifest.csv"
    rules = {"labels": str(tmp_path / "labels.csv")} if table else {}
    (tmp_path / "labels.csv").write_text(table or "")
    folder = new_folder(tmp_path / "site", tasks=["vhi", "depression"], **rules)
    rows = [f"path;participant;{header}", *(f"{n}.wav;p{n};{others}" for n in range(5))]

    def read(lines):
        path.write_text("\n".join(lines))
        return [person for person in read_for(folder, study, path, SILENT).participants if person.id != "x"]

    assert read(rows + added) == read(rows)
    assert len(read(rows)) == (0 if "recorded_tasks" in settings else 5)
