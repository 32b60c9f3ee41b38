"""Each benchmark runs, in small, and compares results before it gives a ratio. No time is judged."""

import importlib.util
import json
import math

import pytest

from sottovoce.bench import run, site, step, study, tick
from sottovoce.bench.commands import cost_of
from sottovoce.bench.measuring import DisagreementError, Measured, NoPeerError
from tests.support.cli import sottovoce


def gives(measured, *keys):
    return all(0 < measured.ratios[key] < math.inf for key in keys)


@pytest.fixture
def no_trials(monkeypatch):
    monkeypatch.setattr(step._Setting, "quickest", lambda _, steps, sizes: (list(steps)[-1], 2))


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_the_step_equals_opacuss_and_has_its_ratios():
    measured = step.measure_step("compact", people=3, site=3, turns=1)
    assert gives(measured, "step_vs_opacus_default", "step_vs_opacus_best", "step_overhead")


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_a_peer_with_another_result_gives_no_ratio(monkeypatch):
    real = step._summed_loss
    monkeypatch.setattr(step, "_summed_loss", lambda net, windows, labels: real(net, windows, 1 - labels))
    with pytest.raises(DisagreementError, match="Opacus's hooks mode"):
        step.measure_step("compact", people=2, site=2, turns=1)


@pytest.mark.slow
def test_the_tick_agrees_with_the_papers_pipeline_and_not_with_a_wrong_one(monkeypatch):
    pytest.importorskip("ai_edge_quantizer")
    from sottovoce.bench import tick_peer

    monkeypatch.setattr(tick, "_CLIPS", 8)
    assert gives(tick.measure_tick(turns=1), "tick_vs_paper_pipeline")
    monkeypatch.setattr(tick_peer, "levelled", lambda windows, _: windows[..., ::-1] / 20)
    with pytest.raises(DisagreementError):
        tick.measure_tick(turns=1)


@pytest.mark.soak
def test_the_study_equals_the_flower_and_opacus_scripts():
    try:
        assert gives(study.measure_study(people_a_site=3, most_rounds=2), "study_vs_flower_opacus")
    except NoPeerError as error:
        pytest.skip(str(error))


@pytest.mark.soak
def test_growth_is_measured_on_the_real_command():
    measured = study.measure_growth(people=21)
    assert gives(measured, "time_at_10x_people", "memory_at_10x_people")
    assert "cpu_seconds_at_210" in measured.details


@pytest.mark.slow
def test_a_real_sites_round_equals_a_simulations():
    assert gives(site.measure_site(sizes=(3,), turns=1), "real_site_over_simulated_at_3")


def test_a_commands_cost_is_that_of_the_given_checkout(tmp_path):
    peaks = []
    for megabytes in (0, 200):
        package = tmp_path / str(megabytes) / "sottovoce"
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "__main__.py").write_text(f"held = b'1' * {megabytes * 10**6}")
        peaks.append(cost_of(["simulate"], tmp_path, PYTHONPATH=str(package.parent)).peak_megabytes)
    assert peaks[0] < 150 < peaks[1]


def test_an_absent_peer_is_named_and_has_no_ratio(monkeypatch):
    find = importlib.util.find_spec
    absent = ("ray", "ai_edge_quantizer")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name in absent else find(name, *rest)
    )
    for name in ("step", "growth", "site"):
        monkeypatch.setitem(
            run.BENCHMARKS, name, lambda name=name: Measured({name: 2.0}, {"mode": "a", "ms": 1})
        )
    done = sottovoce("bench", "--json")
    assert done.status == 0 and json.loads(done.out)["ratios"] == {"step": 2.0, "growth": 2.0, "site": 2.0}
    assert "Ray is not installed" in done.err and "ai-edge-quantizer is not installed" in done.err
    assert sottovoce("bench", "--only", "step").out.split() == [
        "step",
        "2.00",
        "step",
        "mode",
        "a",
        "ms",
        "1.00",
    ]
