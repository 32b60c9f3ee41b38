import csv
import math
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import signal

from sottovoce.audio.frontend import FrontEnd, log_mel
from sottovoce.compare import runs
from sottovoce.compare.columns import in_each_fold, leakage_columns
from sottovoce.compare.file import load_comparison, presets
from sottovoce.compare.matching import require_same_settings
from sottovoce.compare.prosody import pitch_of
from sottovoce.compare.sweep import cost_of, folds_of
from sottovoce.compare.table import over_folds
from sottovoce.errors import SottovoceError
from sottovoce.evaluation.estimates import Estimate, resamplings, strongest
from sottovoce.models.public import public_weights, write_public_weights
from sottovoce.privacy.budget import Group
from sottovoce.simulations.partition import partition
from sottovoce.strategies.plan import plan_of
from sottovoce.study.schema import Study
from tests.support.browser import browser_page
from tests.support.cli import report_of, rewritten, sottovoce

pytestmark = pytest.mark.usefixtures("brief_attackers")
DRAWS_PLOTS = True

QUICK = "folds: 2\ntransformer: no\nset: {stages: {rounds: 2, objectives: {task: 1}}}\n"
FORMULA = "=HYPERLINK(1);+2<b>"
FILE = f"""{QUICK}
name: <b>ward
variants:
  - name: "{FORMULA}"
  - {{name: Wide, pooled: yes, set: {{privacy.epsilon: inf, model: {{code: shared, state_width: fp16}}}}}}
  - {{name: Raw, baseline: raw-features}}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, **flags):
        (tmp_path / "c.yaml").write_text(text)
        return load_comparison(str(tmp_path / "c.yaml"), flags)

    return load


def compare(folder, text, corpus, *flags):
    (folder / "c.yaml").write_text(text)
    return sottovoce(
        "compare", folder / "c.yaml", "--corpus", corpus, "--sites", 2, "--out", folder / "out", *flags
    )


@pytest.fixture(scope="module")
def compared(tmp_path_factory, small_manifest):
    """A comparison that was stopped in its second run, and then went on."""
    folder, real, begun = tmp_path_factory.mktemp("compared"), runs.Runner.run, []

    def stopped_once(self, variant, fold):
        begun.append(variant.name)
        if len(begun) == 2:
            raise KeyboardInterrupt
        return real(self, variant, fold)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs.Runner, "run", stopped_once)
        assert compare(folder, FILE, small_manifest).status == 130
        done = compare(folder, FILE, small_manifest)
    assert done.status == 0, done.err
    return SimpleNamespace(**done._asdict(), folder=folder, begun=begun)


def test_a_stopped_comparison_repeats_only_the_run_that_it_was_in(compared):
    assert compared.begun == [FORMULA] * 3 + ["Wide"] * 2 + ["Raw"] * 2


def test_the_report_has_paired_figures_a_frontier_and_the_cost(compared):
    report = report_of(compared.folder / "out")
    private, wide, raw = report["variants"]
    assert [(row["private"], row["epsilon"]) for row in report["variants"]] == [
        (True, 3),
        (False, None),
        (False, None),
    ]
    rmse = raw["figures"]["rmse"]
    assert rmse["value"] == pytest.approx(np.mean(rmse["folds"])) and rmse["low"] < rmse["value"]
    assert wide["differences"]["rmse"]["value"] == pytest.approx(
        wide["figures"]["rmse"]["value"] - private["figures"]["rmse"]["value"]
    )
    assert raw["figures"]["speaker_eer"]["value"] < 0.4
    assert max(report["variants"], key=lambda r: (r["figures"]["auc"]["value"], r["on_frontier"]))[
        "on_frontier"
    ]
    assert "would cost epsilon 3 together" in compared.out and "unbounded" in compared.out
    assert not list((compared.folder / "out").rglob("*.sottovoce"))


def test_names_stay_text_in_a_spreadsheet_and_on_the_page(compared):
    out = compared.folder / "out"
    with (out / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        first = next(csv.DictReader(file))
    assert (first["variant"], first["data"]) == ("'=HYPERLINK(1);'+2<b>", "synthetic")
    with browser_page(width=380) as seen:
        seen.page.goto((out / "report.html").as_uri())
        assert (seen.errors, len(seen.requests), seen.scrolls_sideways()) == ([], 1, False)
        assert seen.page.evaluate("document.images[0].naturalWidth") > 0
        text = seen.page.inner_text("body")
    assert FORMULA in text and "<b>ward" in text and "not a private release" in text


def test_only_runs_on_the_same_data_and_settings_are_reused(compared, small_manifest, tmp_path):
    text = f"{QUICK}variants: [{{name: Renamed, baseline: raw-features}}]"
    relabelled = rewritten(small_manifest, tmp_path / "m.csv", change=lambda row: row | {"age": 50})
    folder = compared.folder
    shutil.copytree(folder / "out", tmp_path / "out")
    assert compare(tmp_path, text, small_manifest).err.count("done before") == 2
    assert compare(tmp_path, text, relabelled).err.count("done before") == 0
    for damage in (lambda data: data[:100], lambda data: data[:-8] + bytes([data[-8] ^ 1]) + data[-7:]):
        for path in (tmp_path / "out" / "runs").iterdir():
            path.write_bytes(damage(path.read_bytes()))
        done = compare(tmp_path, text, small_manifest)
        assert (done.status, done.err.count("done before")) == (0, 0)


def test_every_baseline_learns_the_synthetic_voices(small_manifest, tmp_path):
    names = (
        "prosody-forest",
        "shallow-cnn",
        "beta-vae",
        "gradient-reversal",
        "vq",
        "bottleneck",
        "linear-head",
        "loudness",
    )
    rows = ", ".join(f"{{name: {name}, baseline: {name}}}" for name in names)
    assert compare(tmp_path, f"split: visits\nvariants: [{rows}]", small_manifest).status == 0
    report = report_of(tmp_path / "out")
    found = {row["name"]: row["figures"]["spearman"]["value"] for row in report["variants"]}
    assert found.pop("loudness") is not None and min(found.values()) > 0.3, found
    assert {row["figures"]["speaker_eer"]["value"] for row in report["variants"]} == {None}


def test_a_dry_run_states_the_cost_and_writes_nothing(small_manifest, tmp_path):
    done = compare(tmp_path, "sweep: {privacy.epsilon: [3]}\nfolds: 11", small_manifest, "--dry-run")
    assert "epsilon 3 (11 runs)" in done.out and "would cost epsilon 11.8 together" in done.out
    assert not (tmp_path / "out").exists()


def test_the_cost_agrees_with_another_accountant(load):
    accounting = pytest.importorskip("dp_accounting")
    variants = load("sweep: {privacy.epsilon: [1, 2], stages.rounds: [5, 9]}").variants
    other = accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for part in (part for variant in variants for part in plan_of(variant.study)):
        if any(charge.group is Group.TRAINING for charge in part.charges):
            other.compose(accounting.GaussianDpEvent(part.noise_multiplier), part.release.steps * 4)
    assert cost_of(variants, 4)["epsilon"] == pytest.approx(other.get_epsilon(1e-5), abs=0.05)


def test_a_seeded_run_is_not_counted_as_private(load):
    cost = cost_of(load("variants: [{name: a, set: {seed: 1}}]").variants, 4)
    assert (cost["epsilon"], cost["runs_without_dp"]) == (None, 4)


@pytest.mark.parametrize("name", presets())
def test_every_preset_is_valid_and_its_rows_differ(name):
    comparison = load_comparison(name, {})
    require_same_settings(comparison)
    variants = comparison.variants
    rows = {
        variant.study.digest() if variant.study else repr(variant.entry)[len(variant.name) :]
        for variant in variants
    }
    assert len(rows) == len(variants) > 3


@pytest.mark.soak
@pytest.mark.parametrize("name", presets())
def test_every_preset_fills_its_table(name, small_manifest, tmp_path):
    (study := tmp_path / "s.yaml").write_text("stages: [{rounds: 2}]")
    flags = ["--study", study, "--folds", 2, "--sites", 1, "--out", tmp_path / "out"]
    assert sottovoce("compare", name, "--corpus", small_manifest, *flags).status == 0
    report = report_of(tmp_path / "out")
    plotted = report["frontier"]["y" if name == "t-mae" else "x"]
    assert all(row["figures"][plotted]["value"] is not None for row in report["variants"])


def test_variants_beat_flags_which_beat_the_file(load):
    text = """
study: mp-ib
set: {privacy: {epsilon: 1}, stages.2.rounds: 7, stages.train.tmae.core: 0.5}
variants: [{name: a, without: [TMAE]}, {name: b, set: {privacy.epsilon: .inf}}]
sweep: {stages.objectives.opl: [0.5, 2]}
"""
    a, _, b, last = load(text, epsilon=5).variants
    assert (a.name, a.study.privacy.epsilon, b.study.privacy.epsilon) == ("a, opl 0.5", 5, math.inf)
    assert [[stage.rounds for stage in own.study.stages] for own in (a, b)] == [[7], [100, 7]]
    assert (last.study.stages[1].objectives["opl"], last.study.stages[0].train["tmae.core"]) == (2, 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a", "there is nothing to compare"),
        ("version: 2", "line 1: was written by a newer Sottovoce"),
        ("name: a\nsweep: {privacy.epsilon: 3}", "line 2: privacy.epsilon must be a list"),
        ("name: a\nsweep:\n  privacy.epsilon: [1, -3]", "line 3: epsilon must be from"),
        (
            "name: a\nsweep:\n  privacy.epsilom: [1]",
            "line 3: there is no setting named epsilom. Did you mean epsilon?",
        ),
        ("sweep: {stages.9.rounds: [1]}", "the study has no setting stages.9.rounds"),
        ("set: {stages.1: 5}\nsweep: {seed: [1]}", "line 1: the study has no setting stages.1"),
        ("sweep: {seed: [1]}\nset: {model.weights: gone.safetensors}", "gone.safetensors does not exist"),
        ("sweep: {seed: [1]}\nvariants: [{name: a, set: {seed: 2}}]", "line 2: the sweep already sets seed"),
        (
            "sweep: {stages.1.objectives.ussd: [1]}\nvariants: [{name: a, without: [USSD]}]",
            "line 2: the sweep already sets stages.1.objectives.ussd",
        ),
        ("sweep: {name.first: [1]}", "the study has no setting name.first"),
        ("sweep: {seed: [1, 1]}", "two rows would be named seed 1"),
        ("sweep: {seed: [1]}\ncolumns: [auc, eer]", "line 2: there is no column named eer"),
        (
            "variants:\n- {name: a}\n- {name: b, without: [usd]}",
            "line 3: there is no objective in the study named usd",
        ),
        (
            "sweep: {seed: [1]}\ntask: depresion",
            "line 2: there is no task in the study named depresion. Did you",
        ),
        ("variants: [{name: a, set: {tasks.ill.kind: binary}}]", "every row must read the same tasks"),
        ("variants: [{name: a}, {name: b, against: c}]", "there is no row named c"),
        ("extends: plain\nvariants: [{name: a}]", "line 1: there is no preset named plain"),
        ("labelled: 0.1\nvariants: [{name: a, baseline: vq}]", "line 1: a baseline is given every label"),
        ("variants: [{name: a, baseline: forest}]", "baseline must be"),
        ("variants: [{name: a, baseline: vq, bits: 2}]", "only with baseline: bottleneck"),
        ("variants: [{name: a, set: {stages.objectives.calm: 1}}]", "there is no objective named calm"),
        (f"sweep: {{seed: {list(range(30))}, sites: {list(range(1, 30))}}}", "more than 200 variants"),
    ],
)
def test_a_bad_file_gets_its_line_and_a_cure(load, text, message):
    with pytest.raises(SottovoceError) as error:
        load(text)
    assert "c.yaml" in str(error.value) and message in str(error.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--folds", 13], "more folds (13) than people (12)"),
        (["--folds", 1], "--folds: folds must be"),
        (["--epsilon", 0], "--epsilon: epsilon must be"),
        (["--split", "official"], "no official folds or test split"),
    ],
)
def test_a_bad_flag_gets_one_message(small_manifest, tmp_path, flags, message):
    done = compare(tmp_path, FILE, small_manifest, *flags)
    assert (done.status, message in done.err, (tmp_path / "out").exists()) == (1, True, False)


def test_a_flag_may_not_set_what_is_swept(load):
    with pytest.raises(SottovoceError, match=r"--epsilon: the sweep already sets privacy\.epsilon"):
        load("sweep: {privacy.epsilon: [1, 3]}", epsilon=5)


def test_a_weights_file_is_found_beside_the_comparison(load, tmp_path):
    write_public_weights(public_weights("public"), tmp_path / "own")
    variants = load("sweep: {model.weights: [public, own]}").variants
    assert [variant.study.model.weights for variant in variants] == ["public", str(tmp_path / "own")]


@pytest.mark.parametrize(("column", "leaks"), [("sex_accuracy", 1), ("speaker_eer", -1)])
def test_one_attacker_is_picked_for_all_folds_so_that_luck_does_not_add_up(column, leaks):
    def fold(**each):
        among = {name: Estimate(np.full(1001, 0.5 + leaks * own)) for name, own in each.items()}
        finding = strongest(among, lower_is_stronger=leaks < 0)
        seen = {when: {"views": {"code": finding}} for when in ("window", "clip", "long")}
        return leakage_columns({"attacks": {column.split("_")[0]: {"observations": seen}}})

    folds = [fold(trees=0.2, linear=-0.1), fold(trees=-0.2, linear=0.12), {}]
    assert over_folds(in_each_fold(column, folds)).value == pytest.approx(0.5 + leaks * 0.01)


def test_a_fold_too_small_for_an_interval_leaves_the_mean_without_one():
    whole, small = Estimate(np.ones(1001)), Estimate(np.append(0, np.full(1000, np.nan)))
    assert (over_folds([whole, small]).value, over_folds([whole, small]).interval) == (0.5, None)


def test_an_official_split_holds_out_nobody_else_however_many_sites_there_are(small_cohort):
    people = [replace(p, split="train" if at else "test") for at, p in enumerate(small_cohort.participants)]
    silos = partition([replace(small_cohort, participants=tuple(people))], Study(sites=3))
    assert [person for silo in silos for person in silo.held_out] == people[:1]


def test_a_folder_that_holds_something_else_is_refused(small_manifest, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "report.html").write_text("mine")
    assert "holds no comparison" in compare(tmp_path, FILE, small_manifest).err
    assert (tmp_path / "out" / "report.html").read_text() == "mine"


def test_each_person_is_tested_once_whole_and_official_folds_are_kept(load, small_cohort):
    people = tuple(replace(person, fold=1 + at // 6) for at, person in enumerate(small_cohort.participants))
    for split, sizes in (("people", [4, 4, 4]), ("official", [6, 6])):
        comparison = load("folds: 3\nvariants: [{name: a}]", split=split)
        folds = folds_of(comparison, partition([replace(small_cohort, participants=people)], comparison.base))
        ids = [{person for person, _ in fold} for fold in folds]
        assert ([len(own) for own in ids], len(set().union(*ids)), sum(map(len, folds))) == (sizes, 12, 48)
    assert ids[0] == {person.id for person in people[:6]}


def test_no_tested_person_trains(small_manifest, tmp_path, monkeypatch):
    trained, tested, real = [], [], runs.train

    def watched(study, sites, *rest, **options):
        trained.append({speaker.participant.id for site in sites for speaker in site.training})
        return real(study, sites, *rest, **options)

    monkeypatch.setattr(runs, "train", watched)
    monkeypatch.setattr(
        runs, "attack", lambda target, **_: tested.append(target.metadata.people(target.split.unseen)) or {}
    )
    compare(tmp_path, QUICK + "variants: [{name: a}]", small_manifest)
    assert (len(trained[0] | trained[1]), trained[0] & trained[1], tested) == (12, set(), [6, 6])


def test_folds_of_one_size_are_resampled_independently():
    fold = Estimate(resamplings(20) @ np.linspace(0, 1, 20) / 20)
    assert np.ptp(over_folds([fold] * 4).interval) == pytest.approx(np.ptp(fold.interval) / 2, rel=0.15)


@pytest.mark.parametrize("hertz", [110, 160, 240])
def test_pitch_is_found_from_log_mels_and_not_confused_with_a_formant(hertz):
    saw = hertz * np.arange(16_000) / 16_000 % 1 - 0.5
    vowel = signal.lfilter([1], signal.iirpeak(650, 6, fs=16_000)[1], np.diff(saw)).astype(np.float32)
    pitch, _ = pitch_of(10 ** (log_mel(vowel, FrontEnd()) / 10), FrontEnd())
    assert np.median(pitch) == pytest.approx(hertz, rel=0.04)
