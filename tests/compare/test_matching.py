"""Every row of a table has the same people, front end and encoder, in comparisons that really run."""

from dataclasses import replace

import numpy as np
import pytest

from sottovoce.audio.sources import AudioFile
from sottovoce.compare import runs, table
from sottovoce.compare.file import load_comparison
from sottovoce.compare.store import RunStore
from sottovoce.compare.sweep import Sweep
from sottovoce.errors import SottovoceError
from sottovoce.progress import SILENT
from tests.support.audio import write
from tests.support.vowels import VOICES, backgrounds, held

COMMON = """
folds: 2
task: depression
set: {sites: 2, front_end.gate: voice, stages: {rounds: 1, objectives: {task: 1}}}
"""
BASELINES = """
variants:
  - {name: Federated}
  - {name: Other sites, set: {sites: 3}}
  - {name: Linear, baseline: linear-head}
  - {name: Bottleneck, baseline: bottleneck}
  - {name: Raw, baseline: raw-features}
"""


@pytest.fixture(scope="module")
def vowels(small_cohort, tmp_path_factory):
    """Cases whisper a vowel, which only the voice gate passes. Two of them recorded nothing but hum."""
    folder = tmp_path_factory.mktemp("vowels")
    people = []
    for number, person in enumerate(small_cohort.participants):
        first = replace(person.recordings[0], depression=0)
        if number < 7:
            sound = backgrounds(number)["hum"] if number < 2 else held(VOICES["aphonic whisper"], seed=number)
            first = replace(first, source=AudioFile(write(folder / f"{number}.wav", sound)), depression=1)
        people.append(replace(person, recordings=(first,)))
    return replace(small_cohort, participants=tuple(people))


@pytest.fixture
def attacked(monkeypatch):
    """What each run would have handed to the attackers."""
    targets = []
    monkeypatch.setattr(runs, "attack", lambda target, **_: targets.append(target) or {})
    return targets


def compare(folder, text, cohort):
    (folder / "c.yaml").write_text(COMMON + text)
    store = RunStore(folder / "out")
    store.open()
    return Sweep(load_comparison(str(folder / "c.yaml"), {}), [cohort], SILENT).run(store)


def test_baselines_use_the_studys_people_gate_and_encoder(tmp_path, vowels, attacked):
    report = compare(tmp_path, BASELINES, vowels)
    first, *others = attacked[::2]
    assert (len(others), len(first.metadata.person), report["data"]["people"]) == (4, 10, 10)
    for other in others:
        np.testing.assert_array_equal(other.split.unseen, first.split.unseen)
        np.testing.assert_array_equal(np.concatenate(other.embeddings), np.concatenate(first.embeddings))
    assert [row["encoder"] for row in report["variants"]] == ["whisper-tiny"] * 4 + [None]
    assert report["variants"][2]["figures"]["auc"]["value"] == 1

    assert report["data"]["excluded"]["depression"]["1"]["excluded_people"] == 2
    assert "same 10 recordings of 10 people" in table.markdown(report)
    assert "Excluded with depression 1: 2 of 7" in table.markdown(report)
    page = table.files_of(report)["report.html"].decode()
    assert "Exclusion is uneven" in page and "2 of 7" in page


def test_a_baselines_stored_run_is_not_reused_for_another_encoder(tmp_path, vowels, attacked):
    rows = "variants: [{name: Linear, baseline: linear-head}]\n"
    (tmp_path / "compact.yaml").write_text("model: {backbone: compact}")
    for study in ("default", "default", "compact.yaml"):
        compare(tmp_path, f"{rows}study: {study}", vowels)
    assert len(attacked) == 4
    assert not np.allclose(attacked[0].embeddings[0], attacked[2].embeddings[0])


def test_a_table_of_three_cases_has_no_auc_in_any_of_its_files(tmp_path, vowels, attacked):
    few = replace(vowels, participants=vowels.participants[4:])
    report = compare(tmp_path, "variants: [{name: Raw, baseline: raw-features}]", few)
    figures = report["variants"][0]["figures"]
    assert (
        figures["auc"]
        == figures["sensitivity"]
        == {"value": None, "low": None, "high": None, "folds": [None] * 2}
    )
    assert figures["brier"]["value"] is not None
    assert "| Raw (leakage inconclusive) | no DP | not measurable | not measurable |" in table.markdown(
        report
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "variants: [{name: a}, {name: b, set: {front_end.gate: speech}}]",
            "front_end.gate is voice in a, and speech in b",
        ),
        ("sweep: {model.backbone: [whisper-tiny, compact]}", "add differ_in: [encoder]"),
        (
            "differ_in: [front_end]\nvariants: [{name: a}, {name: b, set: {front_end.gate: none}}]",
            "a uses 10 recordings of 10 people, and b uses 12 recordings of 12 people",
        ),
        (
            "differ_in: [encoder]\n"
            "variants: [{name: a}, {name: b, set: {model.backbone: compact}}, {name: c, baseline: vq}]",
            "The baseline c cannot match every row",
        ),
        (
            "variants: [{name: a, set: {stages.train.encoder: 1}}, {name: c, baseline: linear-head}]",
            "the study trains its own",
        ),
    ],
)
def test_mismatched_rows_are_refused_before_any_run(tmp_path, vowels, attacked, text, message):
    with pytest.raises(SottovoceError) as refusal:
        compare(tmp_path, text, vowels)
    assert message in str(refusal.value) and not attacked


def test_encoders_can_be_compared_when_the_file_says_so(tmp_path, vowels, attacked):
    report = compare(
        tmp_path, "differ_in: [encoder]\nsweep: {model.backbone: [whisper-tiny, compact]}", vowels
    )
    assert [row["encoder"] for row in report["variants"]] == ["whisper-tiny", "compact"]
    assert not np.allclose(attacked[0].embeddings[0], attacked[2].embeddings[0])
