"""``site init``, ``site ledger``, ``site withdraw`` and ``plan``, as an operator types them."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import FrontEnd
from sottovoce.client.folder import SiteFolder
from sottovoce.client.peers import lines_in
from sottovoce.client.policy import Policy, read_policy
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.synthetic.bridge2ai import write_spectrograms
from sottovoce.errors import SottovoceError
from sottovoce.resolver import load_study
from sottovoce.tasks import DataSpec
from tests.support import sites
from tests.support.manifests import rows_of, write_rows

INIT = ("site", "init", "--cohort", "St Mary", "--size", 150)


def spend(name, epsilon):
    """Charge a whole two-round study to the site, and leave its file there."""
    privacy = f"{{epsilon: {epsilon}, aggregation: local, site_counts: 0, cohort_table: 0}}"
    Path(name).write_text(f"name: {name}\nprivacy: {privacy}\nstages: [{{rounds: 2}}]")
    sites.spend(SiteFolder(Path("site")), load_study(name, {}))


def test_the_ledger_shows_spend_by_study_and_exports_a_chain_that_anyone_can_verify(command):
    assert command(*INIT)[0] == 0
    spend("first", 3)
    spend("second", 3)
    status, out, _ = command("site", "ledger", "--export", "ledger.json")
    assert status == 0 and "first (" in out and "4.47" in out  # two at epsilon 3 compose to 4.46
    exported, previous = json.loads(Path("ledger.json").read_text()), ""
    assert [round(study["training"]["epsilon"], 3) for study in exported["studies"]] == [3, 3]
    for entry in exported["chain"]:
        text = "\n".join([previous, *(str(entry[key]) for key in ("number", "time", "request", "event"))])
        previous = hashlib.sha256(text.encode()).hexdigest()
        assert entry["hash"] == previous
    # The opening, then each study's two rounds, its calibration and its evaluation.
    assert (previous, len(exported["chain"])) == (exported["head"], 9)
    assert "must be a new file" in command("site", "ledger", "--export", "site/ledger.sqlite")[2]


def test_the_sites_that_one_person_may_attend_enter_the_ledgers_figure(command):
    command(*INIT)
    spend("first", 3)
    policy = Path("site/policy.yaml")
    policy.write_text(policy.read_text().replace("participant: 1", "participant: 2"))
    total = json.loads(command("site", "ledger", "--json")[1])["total"]["training"]
    assert (round(total["epsilon"], 2), round(total["epsilon_across_sites"], 2)) == (3, 4.46)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("site", "ledger", "--site", "nowhere"), "nowhere: is not a site's folder"),
        (INIT, "never started afresh"),
        ((*INIT, "--site", "second"), "already has a ledger"),
        ((*INIT, "--cap", "inf"), "--cap: lifetime_epsilon must be from"),
        ((*INIT, "--cap", "nan"), "--cap: lifetime_epsilon must be from"),
        ((*INIT, "--size", 0), "--size:"),
        ((*INIT, "--cohort", " "), "--cohort:"),
        ((*INIT, "--task", "depresion"), "Did you mean depression?"),
        ((*INIT, "--holdout", 1), "--holdout:"),
        ((*INIT, "--accountant", "moments"), "gaussian or renyi"),
    ],
)
def test_bad_input_is_named(command, arguments, said):
    command(*INIT)
    status, _, err = command(*arguments)
    assert status == 1 and said in err


def test_marks_inside_the_folder_are_refused(command, monkeypatch):
    monkeypatch.setenv("SOTTOVOCE_STATE", "site/state")
    assert "would go unnoticed" in command(*INIT)[2]


def test_another_cohorts_ledger_cannot_stand_in(command):
    command(*INIT)
    command(*INIT, "--cohort", "Other", "--site", "other")
    shutil.copy("other/ledger.sqlite", "site")
    assert "the ledger beside it is for Other" in command("site", "ledger")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("lifetime_epsilom: 2", "line 3: there is no setting named lifetime_epsilom. Did you mean"),
        ("lifetime_epsilon:", "line 3: lifetime_epsilon must be a number, but is blank"),
        ("lifetime_epsilon: off", "line 3: lifetime_epsilon must be a number"),
        ("lifetime_epsilon: .inf", "line 3: lifetime_epsilon must be from"),
        ("objectives:", "line 3: objectives must be a list"),
        ("objectives: any, task", "line 3: objectives has both"),
        ("test_data: maybe", "line 3: test_data must be"),
        ("cohort: twice", "line 3: cohort is already set on line 1"),
        ("version: 3", "newer Sottovoce"),
    ],
)
def test_a_faulty_policy_is_refused_with_its_line_and_never_read_as_a_default(command, line, said):
    command(*INIT)
    Path("site/policy.yaml").write_text(f"cohort: St Mary\ndeclared_size: 150\n{line}\n")
    status, _, err = command("site", "ledger")
    assert status == 1 and said in err


def test_a_policy_may_be_typed_as_people_type(tmp_path):
    text = "Cohort: St Mary\r\nDeclared size: 150\r\nTasks: Depression\r\n"
    text += "objectives: task, VIB\r\nlifetime-epsilon: 2,5\r\n"
    (tmp_path / "policy.yaml").write_bytes(text.encode("utf-16"))
    policy = read_policy(tmp_path / "policy.yaml")
    assert (policy.tasks, policy.objectives, policy.lifetime_epsilon) == (
        ("depression",),
        ("task", "vib"),
        2.5,
    )


def test_withdrawing_a_misspelt_id_is_refused(command, small_manifest):
    command(*INIT)
    status, _, err = command("site", "withdraw", "synthetic-O01", "--corpus", small_manifest)
    assert status == 1 and "nobody was withdrawn" in err
    assert "is now withdrawn" in command("site", "withdraw", "synthetic-001", "--corpus", small_manifest)[1]
    assert "was already withdrawn" in command("site", "withdraw", "synthetic-001")[1]
    assert json.loads(command("site", "ledger", "--json")[1])["withdrawn"] == 1


def test_a_withdrawal_purges_recorded_tasks_beyond_the_usual_ones(command, tmp_path, monkeypatch):
    monkeypatch.setenv("SOTTOVOCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SOTTOVOCE_WORKERS", "1")
    tasks, rng = ("rainbow-passage", "prolonged-vowel"), np.random.default_rng(0)
    rows = [(one, "A", task, rng.uniform(-60, 20, (201, 20))) for one in ("aa", "bb") for task in tasks]
    write_spectrograms(tmp_path / "corpus/features/torchaudio_spectrogram.parquet", rows)
    cohort = read_corpus(tmp_path / "corpus", spec=DataSpec(tasks=(), recorded_tasks=tasks))
    entries = FeatureCache().fill([recording.source for recording in cohort.recordings], FrontEnd())
    command(*INIT)
    assert "their 2 entries" in command("site", "withdraw", "aa", "--corpus", "corpus")[1]
    assert [entry.path.exists() for entry in entries] == [False, False, True, True]


def test_a_faulty_label_does_not_stand_in_a_withdrawals_way(command, small_manifest, tmp_path):
    faulty = write_rows(tmp_path / "m.csv", [row | {"agitation": "high"} for row in rows_of(small_manifest)])
    command(*INIT)
    assert "is now withdrawn" in command("site", "withdraw", "synthetic-001", "--corpus", faulty)[1]


def test_an_argument_a_declared_size_and_peers_have_limits(command):
    assert "10000000" in command(*INIT[:-1], 10_000_001)[2].replace(",", "")
    assert "the limit is 4,096" in command("plan", "x" * 4097)[2]
    Path("peers.txt").write_text("x" * 1_000_001)
    with pytest.raises(SottovoceError, match="limit of 1 MB"):
        lines_in(["peers.txt"])
    Path("peers.txt").write_text("\n")
    command(*INIT)
    assert "peers.txt: is empty" in command("site", "pin", "peers.txt")[2]
    with pytest.raises(ValueError, match="at most 1000"):
        Policy(cohort="a", declared_size=10, peers=[f"site-{n}=key" for n in range(1001)])


@pytest.mark.slow
def test_plan_reads_the_ledger_and_spends_nothing(command):
    command(*INIT)
    spend("first", 3)
    before = Path("site/ledger.sqlite").read_bytes()
    status, out, _ = command("plan", "--site", "site", "--epsilon", 3, "--json")
    (site,) = json.loads(out)["sites"]
    assert (status, [round(site[key], 2) for key in ("spent", "epsilon", "after")]) == (0, [3, 3, 4.46])
    assert "all but out of budget" in command("plan", "--site", "site", "--epsilon", 7)[2]
    for arguments, said in [
        (["--epsilon", 8], "lifetime epsilon of 8"),
        (["--epsilon", "inf"], "no noise"),
        (["first"], "run already"),
    ]:
        status, _, err = command("plan", "--site", "site", *arguments)
        assert status == 1 and said in err
    assert Path("site/ledger.sqlite").read_bytes() == before


@pytest.mark.slow
def test_plan_weighs_noise_against_signal(command):
    Path("heads.yaml").write_text(
        "privacy: {calibration: 0, cohort_table: 0}\nstages: [{train: {state: 1}, objectives: {task: 1}}]"
    )
    _, out, err = command("plan", "heads.yaml", "--epsilon", 3, "--size", 400, "--size", 600, "--json")
    (stage,) = json.loads(out)["stages"]
    assert stage["noise_to_signal"] == pytest.approx(1.3906 * (2 * stage["weights"]) ** 0.5 / 1000, rel=1e-4)
    assert not err
    assert "is unlikely to learn" in command("plan", "heads.yaml", "--size", 5)[2]
    assert "The stage ussd" in command("plan", "ussd", "--size", 50)[2]


def test_plan_covers_as_many_sites_as_are_asked_for(command):
    found = json.loads(command("plan", "--size", 20, "--sites", 5, "--prevalence", 0.1, "--json")[1])
    assert [site["size"] for site in found["sites"]] == [20] * 5
    assert found["noise_costs"][1]["people_by_class"] == {"0": 90, "1": 10}
    assert "The noise would cost " in command("plan", "--size", 20, "--sites", 5)[1]
    assert "one --size" in command("plan", "--size", 15, "--size", 9, "--sites", 5)[2]


def test_plan_takes_sites_from_a_corpus_as_simulate_would(command, small_manifest):
    out = command("plan", "--corpus", small_manifest, "--sites", 2, "--json")[1]
    assert [(site["name"], site["size"]) for site in json.loads(out)["sites"]] == [
        ("site-1", 6),
        ("site-2", 5),
    ]


@pytest.mark.slow
def test_a_sampled_study_needs_a_renyi_ledger(command):
    Path("sampled.yaml").write_text("stages: [{sample_rate: 0.2}]")
    command(*INIT)
    command(*INIT, "--cohort", "Other", "--site", "other", "--accountant", "renyi")
    assert "no credit for sampling" in command("plan", "sampled.yaml", "--site", "site")[2]
    assert command("plan", "sampled.yaml", "--site", "other")[0] == 0


def test_a_site_that_plans_alone_still_counts_the_other_sites_of_one_person(command):
    Path("two.yaml").write_text("privacy: {epsilon: 3, max_sites_per_participant: 2}")
    out = command("plan", "two.yaml", "--size", 150, "--json")[1]
    assert json.loads(out)["epsilon"] == pytest.approx(4.46, abs=0.01)
