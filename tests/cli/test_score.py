import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import soxr

from sottovoce.runtime.bundle import load_bundle
from sottovoce.tasks import logit, sigmoid
from tests.support.cli import sottovoce


@pytest.fixture
def clip(small_cohort):
    return small_cohort.participants[0].recordings[0].source.path


@pytest.fixture
def score(run):
    return lambda *arguments: sottovoce("score", run / "model.sottovoce", *arguments)


def test_a_row_a_file(score, clip):
    done = score(clip)
    assert done.out.splitlines()[0] == "path,speech_seconds,agitation,depression,unlike_training"
    (row,) = done.rows
    assert row["path"] == str(clip)
    assert 0.5 < float(row["speech_seconds"]) <= soundfile.info(clip).duration
    assert 0 < float(row["agitation"]) < 4
    assert 0 < float(row["depression"]) < 1
    assert "synthetic" in done.err


def test_a_row_a_window_whose_mean_is_the_files_score(score, clip, run):
    done = score(clip, "--windows")
    assert done.out.splitlines()[0] == "path,start,agitation,depression,code,unlike_training"
    assert all(re.fullmatch("[0-9a-f]{32}", row["code"]) for row in done.rows)
    # The mean comes before the calibration, which is not linear.
    fitted = load_bundle(run / "model.sottovoce").scorer.settings.task_list[0].calibration
    logits = logit(np.array([float(row["agitation"]) for row in done.rows]) / 4)
    uncalibrated = sigmoid((logits - fitted.offset) / fitted.slope).mean()
    mean = 4 * sigmoid(fitted.slope * logit(uncalibrated) + fitted.offset)
    assert mean == pytest.approx(float(score(clip).rows[0]["agitation"]), abs=1e-3)


def test_a_folder_and_a_manifest_give_the_same_scores(score, small_manifest):
    by_folder, by_manifest = (
        sorted(row["agitation"] for row in score(path).rows)
        for path in (small_manifest.parent, small_manifest)
    )
    assert by_folder == by_manifest
    assert len(set(by_folder)) > 3


@pytest.mark.parametrize("gain_db", [-40, -15, 15])
def test_microphone_gain_changes_nothing(score, clip, tmp_path, gain_db):
    samples, rate = soundfile.read(clip)
    soundfile.write(tmp_path / "gain.wav", samples * 10 ** (gain_db / 20), rate, "FLOAT")
    first, second = (list(row.values())[1:] for row in score(clip, tmp_path / "gain.wav").rows)
    assert first == second


def test_a_stereo_flac_at_another_rate_scores_nearly_the_same(score, clip, tmp_path):
    samples, rate = soundfile.read(clip)
    soundfile.write(
        tmp_path / "a.flac", np.repeat(soxr.resample(samples, rate, 44100)[:, None], 2, 1), 44100, "PCM_24"
    )
    first, second = (float(row["agitation"]) for row in score(clip, tmp_path / "a.flac").rows)
    assert first == pytest.approx(second, abs=0.6)  # one step of the code is worth up to 0.5


def test_silence_and_noise_get_empty_scores(score, tmp_path):
    soundfile.write(tmp_path / "silence.wav", np.zeros(32000), 16000)
    soundfile.write(tmp_path / "noise.wav", np.random.default_rng(0).normal(0, 0.1, 32000), 16000)
    done = score(tmp_path)
    assert done.status == 0
    assert [list(row.values())[1:] for row in done.rows] == [["0.00", "", "", ""]] * 2
    assert score(tmp_path, "--windows").rows == []


def test_a_bad_file_costs_only_itself_unless_it_is_all_there_is(score, clip, tmp_path):
    (bad := tmp_path / "bad.wav").write_text("not audio")
    done = score(bad, clip)
    assert (done.status, [bool(row["agitation"]) for row in done.rows]) == (0, [False, True])
    assert f"Skipped {bad}" in done.err
    assert "Skipped 1 of 2" in done.err
    assert score(bad).status == 1


def test_swapped_arguments_and_a_run_folder_get_a_cure(run, clip):
    assert "Give a model.sottovoce file first" in sottovoce("score", clip, run / "model.sottovoce").err
    assert "model.sottovoce" in sottovoce("score", run, clip).err


def test_it_scores_with_no_training_library(run, clip):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'flwr', 'opacus', 'scipy', 'sklearn']));"
        "from sottovoce.cli.main import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, "score", run / "model.sottovoce", clip],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 2), done.stderr
    assert len(done.stderr.splitlines()) == 1  # the warning that the model is synthetic, and no chatter


@pytest.mark.parametrize("name", ["=1+1.wav", "@a.wav", "+a.wav", " =a.wav"])
def test_a_file_name_is_no_formula(score, clip, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(clip.read_bytes())
    assert [row["path"] for row in score(name, "=missing.wav").rows] == [f"'{name}", "'=missing.wav"]
    assert {row["path"] for row in score(name, "--windows").rows} == {f"'{name}"}


def test_a_named_channel_scores_as_that_voice_alone(score, clip, tmp_path):
    voice, rate = soundfile.read(clip)
    first, second = np.r_[voice, 0 * voice], np.r_[0 * voice, voice]
    soundfile.write(both := tmp_path / "both.wav", np.c_[first, second], rate)
    soundfile.write(alone := tmp_path / "alone.wav", first, rate)
    assert "different voices" in score(both).err
    assert "--channel" in score(both).err
    one, other = score(both, alone, "--channel", "left").rows
    assert one["agitation"] == other["agitation"] != ""
    assert score(both, "--channel", "0").status == 2


def test_a_dc_offset_changes_no_score(score, clip, tmp_path):
    samples, rate = soundfile.read(clip)
    soundfile.write(tmp_path / "a.wav", (samples - samples.mean()) / 30, rate, "FLOAT")
    soundfile.write(tmp_path / "b.wav", samples / 30 - 0.05, rate, "FLOAT")
    first, second = (row["agitation"] for row in score(tmp_path).rows)
    assert first == second


def test_it_warns_of_a_poor_recording_and_names_what_it_passed_over(score, clip, tmp_path):
    samples, rate = soundfile.read(clip)
    soundfile.write(tmp_path / "a.wav", np.clip(20 * samples / samples.max(), -1, 1), rate)
    (tmp_path / "b.ds2").touch()
    done = score(tmp_path)
    assert f"Warning: {tmp_path / 'a.wav'}: it is clipped" in done.err
    assert "Passed over" in done.err and "b.ds2" in done.err
    assert done.rows[0]["agitation"]
