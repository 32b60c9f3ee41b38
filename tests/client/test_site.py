"""A real site: a folder, a policy and a corpus, spoken to through Flower's messages."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import MessageType

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.sources import AudioFile
from sottovoce.audit.rig import flat, nudged_weights
from sottovoce.client import prepare, withdrawal
from sottovoce.client.people import place_people
from sottovoce.client.prepare import People, site_of
from sottovoce.corpora.speech import find_speech
from sottovoce.errors import SottovoceError
from sottovoce.methods.site_gradients import SiteGradients
from sottovoce.privacy.budget import Group
from sottovoce.progress import SILENT
from sottovoce.protocol.messages import Refusal, RefusedError
from sottovoce.tasks import TASKS
from tests.support.sites import cached_files, new_folder, opened
from tests.support.studies import quick_study

STUDY = quick_study()
EXACT = quick_study(privacy={"epsilon": math.inf}, seed=0)


@pytest.fixture
def cohort(small_cohort):
    return replace(small_cohort, participants=small_cohort.participants[:4])


def refusal(probe, weights=None, **constants):
    weights = nudged_weights(probe.study) if weights is None else weights
    reply = probe.send(MessageType.TRAIN, weights, **{"part": 0, "round": 0} | constants)
    assert not reply.has_content() and reply.error.reason == Refusal(reply.error.code).name
    return Refusal(reply.error.code)


def forbid_data(patch):
    patch.setattr(SiteGradients, "clipped_sum", lambda *_: pytest.fail("data was touched"))
    patch.setattr(prepare, "find_speech", lambda *_: pytest.fail("audio was read"))


def withdraw(folder, id_):
    return withdrawal.withdraw(folder, id_, None, FeatureCache(), SILENT)


def set_rule(folder, old, new):
    path = folder.path / "policy.yaml"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("settings", "rules", "why"),
    [
        ({"privacy": {"epsilon": math.inf}}, {}, "no noise"),
        ({"seed": 0}, {}, "a seed"),
        ({"privacy": {"delta": 1e-3}}, {}, "delta of 0.001"),
        ({"stage": {"objectives": {"task": 1, "tmae": 1}}}, {"objectives": ["task"]}, "not allowed: tmae"),
        ({}, {"minimum_cohort": 11}, "minimum cohort of 11"),
        ({}, {"max_sites_per_participant": 2}, "under the site's 2"),
    ],
)
def test_a_study_outside_policy_is_refused_before_any_audio_is_read(
    tmp_path, cohort, monkeypatch, settings, rules, why
):
    forbid_data(monkeypatch)
    with pytest.raises(RefusedError, match=why):
        opened(new_folder(tmp_path, **rules), quick_study(**settings), cohort)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "code", "logged"),
    [
        ("objectives: [any]", "objectives: vib", Refusal.OUTSIDE_POLICY, "not allowed: task"),
        ("[agitation, depression]", "[agitation]", Refusal.OUTSIDE_POLICY, "not allowed: depression"),
        ("lifetime_epsilon: 8.0", "lifetime_epsilon: 2", Refusal.OVER_BUDGET, "lifetime epsilon of 2"),
        ("lifetime_epsilon: 8.0", "lifetime_epsilon: lots", Refusal.SITE_ERROR, "policy.yaml, line"),
    ],
)
def test_an_edited_policy_holds_from_the_next_round(
    tmp_path, cohort, monkeypatch, caplog, old, new, code, logged
):
    probe = opened(new_folder(tmp_path), STUDY, cohort)
    probe.train(nudged_weights(STUDY), 0)
    set_rule(probe.site.folder, old, new)
    forbid_data(monkeypatch)
    assert (refusal(probe, round=1), probe.charges()) == (code, 1)
    assert logged in caplog.text


def test_malformed_requests_touch_no_data_and_cost_nothing(tmp_path, cohort, monkeypatch):
    probe, good = opened(new_folder(tmp_path), STUDY, cohort), nudged_weights(STUDY)
    forbid_data(monkeypatch)
    name, value = next(iter(good.items()))
    bad = [value * np.nan, value.astype(np.float64), value[None], value.astype(bool)]
    codes = {
        refusal(probe, weights) for weights in [{}, good | {"extra": value}, *(good | {name: b} for b in bad)]
    }
    codes |= {
        refusal(probe, **{key: wrong}) for key in ("part", "round") for wrong in (-1, 3, "0", 0.0, False)
    }
    codes |= {refusal(probe, packed=block) for block in (b"", b"not safetensors", "text")}
    assert codes == {Refusal.MALFORMED}
    assert refusal(probe, study=EXACT.digest()) == Refusal.OTHER_STUDY
    assert refusal(probe, part=1) == Refusal.MALFORMED  # this study has no evaluation
    assert probe.charges() == 0


def test_a_request_cannot_set_the_noise(tmp_path, cohort):
    probe = opened(new_folder(tmp_path), STUDY, cohort)
    probe.send(MessageType.TRAIN, nudged_weights(STUDY), part=0, round=0, noise_multiplier=0.0, seed=1)
    (charged,) = probe.site.folder.ledger.state().charges
    assert charged.private and charged.noise_multiplier == pytest.approx(1.3906 * math.sqrt(3), rel=1e-4)


def test_a_lost_ledger_stops_a_running_site(tmp_path, cohort, monkeypatch, caplog):
    probe = opened(new_folder(tmp_path), STUDY, cohort)
    probe.site.folder.ledger.path.unlink()
    forbid_data(monkeypatch)
    assert refusal(probe) == Refusal.SITE_ERROR
    assert "ledger.sqlite: is missing" in caplog.text


def test_the_charge_is_on_disk_before_any_data_is_touched(tmp_path, cohort, monkeypatch):
    probe, real, seen = opened(new_folder(tmp_path), STUDY, cohort), SiteGradients.clipped_sum, []
    monkeypatch.setattr(
        SiteGradients, "clipped_sum", lambda *args: seen.append(probe.charges()) or real(*args)
    )
    probe.train(nudged_weights(STUDY), 0)
    assert seen == [1]


def exact_reply(parent, cohort, number=0, **rules):
    parent.mkdir()
    probe = opened(new_folder(parent, test_data=True, **rules), EXACT, cohort)
    return flat(probe.train(nudged_weights(EXACT), number))


@pytest.mark.slow
def test_labels_of_a_task_that_the_site_does_not_allow_never_reach_a_gradient(tmp_path, cohort):
    shared = quick_study(privacy={"epsilon": math.inf}, seed=0, stage={"train": {"adapter": 1, "heads": 1}})

    def reply(name, depression, tasks):
        people = [
            replace(p, recordings=tuple(replace(r, depression=depression) for r in p.recordings))
            for p in cohort.participants
        ]
        folder = new_folder(tmp_path / name, test_data=True, tasks=tasks)
        probe = opened(folder, shared, replace(cohort, participants=tuple(people)))
        return flat(probe.train(nudged_weights(shared), 0)).tolist()

    assert reply("a", 0, ["agitation"]) == reply("b", 1, ["agitation"])
    assert reply("c", 0, ["agitation", "depression"]) != reply("d", 1, ["agitation", "depression"])


@pytest.mark.slow
def test_later_rounds_are_as_if_a_withdrawn_person_had_never_been_there(tmp_path, cohort):
    gone, *rest = cohort.participants
    probe, weights = opened(new_folder(tmp_path, test_data=True), EXACT, cohort), nudged_weights(EXACT)
    before = flat(probe.train(weights, 0))
    withdraw(probe.site.folder, gone.id)
    assert flat(probe.train(weights, 0)).tolist() == before.tolist()  # a retry shows nothing
    after = flat(probe.train(weights, 1))
    restarted = flat(opened(probe.site.folder, EXACT, cohort).train(weights, 2))
    without = replace(cohort, participants=tuple(rest))
    assert after.tolist() == exact_reply(tmp_path / "0", without, 1).tolist() != before.tolist()
    assert restarted.tolist() == exact_reply(tmp_path / "1", without, 2).tolist()
    assert FeatureCache().purge(recording.source for recording in gone.recordings) == (0, 0)


def test_withdrawal_purges_all_that_was_made_from_a_persons_recordings_and_nothing_else(
    tmp_path, cohort, monkeypatch
):
    def fill(person):
        for front_end in (FrontEnd(), FrontEnd(mels=40)):
            for entry in cache.fill([recording.source for recording in person.recordings], front_end):
                cache.derived(entry, "a speaker embedding", lambda: np.ones(3))

    monkeypatch.setenv("SOTTOVOCE_CACHE", str(tmp_path / "cache"))
    cache = FeatureCache()
    gone, staying, *_ = cohort.participants
    fill(staying)
    theirs = cached_files()
    fill(gone)
    folder = new_folder(tmp_path)
    place_people(folder, cohort)
    assert withdraw(folder, gone.id).entries_removed == 4 * len(gone.recordings)
    assert cached_files() == theirs
    assert not any(gone.id.encode() in file.read_bytes() for file in folder.path.iterdir())


def test_a_person_whose_gradient_raises_adds_zero_and_causes_no_refusal(
    tmp_path, cohort, monkeypatch, caplog
):
    expected, real = (
        exact_reply(tmp_path / "0", replace(cohort, participants=cohort.participants[1:])),
        SiteGradients.clipped_sum,
    )

    def failing(self, stage_run, number, weights, chosen, key):
        if any(person.participant.id == cohort.participants[0].id for person in chosen):
            raise IndexError("patient-0042.wav")
        return real(self, stage_run, number, weights, chosen, key)

    monkeypatch.setattr(SiteGradients, "clipped_sum", failing)
    assert exact_reply(tmp_path / "1", cohort) == pytest.approx(expected, abs=1e-7)
    assert "patient-0042.wav" in caplog.text


@pytest.mark.slow
def test_evaluation_is_charged_to_the_held_out_alone_once_and_exact_figures_stay_home(tmp_path, small_cohort):
    study = quick_study(privacy={"private_evaluation": True})
    folder, people = new_folder(tmp_path, holdout=0.5), []
    for index, person in enumerate(small_cohort.participants):  # ids that the keyed split deals in turn
        ids = (f"{person.id}-{tried}" for tried in range(200))
        people.append(
            replace(
                person,
                id=next(
                    i
                    for i in ids
                    if folder.pseudonyms.draw_group(i, folder.ledger.opening) == list(Group)[index % 2]
                ),
            )
        )
    probe, weights = (
        opened(folder, study, replace(small_cohort, participants=tuple(people))),
        nudged_weights(study),
    )
    first = probe.release("evaluation", weights)
    assert flat(probe.release("evaluation", weights)).tolist() == flat(first).tolist()
    other = {name: value + 1 for name, value in weights.items()}
    assert probe.ask_release("evaluation", other).error.code == Refusal.ROUND_SPENT
    assert [(charge.group, count) for charge, count in folder.ledger.state().charges.items()] == [
        (Group.HELD_OUT, 1)
    ]
    page = probe.site.take_own_report().write(is_synthetic=True)
    assert probe.site.take_own_report() is None
    assert page.parent == folder.path / "reports" and not page.stat().st_mode & 0o077
    result = json.loads(page.with_suffix(".json").read_text())["results"]["depression"]
    assert (result["held_out"]["people"], result["everyone"]["people"]) == (6, 12)
    assert "Everyone: federated" in page.read_text() and "Everyone: alone" in page.read_text()


def test_nobody_may_be_both_trained_on_and_held_out(tmp_path, cohort):
    speakers, _ = find_speech(cohort.participants[:1], STUDY.front_end.frames, FeatureCache(), SILENT)
    people = People(training=speakers, held_out=speakers, cache=FeatureCache())
    with pytest.raises(SottovoceError, match="listed twice"):
        site_of(STUDY, TASKS, people, new_folder(tmp_path))


def test_a_site_does_not_join_a_study_that_it_could_not_finish(tmp_path, cohort, monkeypatch):
    folder = new_folder(tmp_path, lifetime_epsilon=2)
    forbid_data(monkeypatch)
    with pytest.raises(RefusedError, match="does not fit"):
        opened(folder, quick_study(privacy={"epsilon": 3}), cohort)
    assert not folder.ledger.state().charges


def test_a_file_lost_before_a_withdrawal_causes_no_refusal_and_changes_nobody_else(tmp_path, cohort):
    gone, unlucky, *rest = cohort.participants
    copy = tmp_path / "moved.wav"
    copy.write_bytes(unlucky.recordings[0].source.path.read_bytes())
    unlucky = replace(unlucky, recordings=(replace(unlucky.recordings[0], source=AudioFile(copy)),))
    expected = exact_reply(tmp_path / "0", replace(cohort, participants=(unlucky, *rest)))
    folder = new_folder(tmp_path, test_data=True)
    probe = opened(folder, EXACT, replace(cohort, participants=(gone, unlucky, *rest)))
    copy.unlink()
    withdraw(folder, gone.id)
    assert flat(probe.train(nudged_weights(EXACT), 0)).tolist() == expected.tolist()


def test_a_purge_finds_features_that_were_cut_under_older_times(tmp_path, cohort):
    cache, path = FeatureCache(tmp_path), cohort.participants[0].recordings[0].source.path
    cache.fill([AudioFile(path, ((0.0, 1.0),))], FrontEnd())
    assert cache.purge([AudioFile(path, ((0.5, 1.5),))])[0] == 1
