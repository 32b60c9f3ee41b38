"""A draft of a paper's methods paragraph, from a run's real settings."""

import math
from collections.abc import Mapping
from typing import Any

from sottovoce.audio.frontend import SAMPLE_RATE
from sottovoce.corpora.text import counted
from sottovoce.evaluation.estimates import DRAWS
from sottovoce.evaluation.formatting import listed
from sottovoce.evaluation.subgroups import YEARS_ALIKE
from sottovoce.study.schema import Stage, Study

_Data = Mapping[str, Any]
_GATES = {
    "speech": "Speech was found with the Silero voice activity detector",
    "voice": "Speech and held vowels were found with a voice activity detector",
    "none": "Whole recordings were used",
}
_METHODS = {
    "task": "the task loss",
    "tmae": "T-MAE",
    "vib": "a variational information bottleneck",
    "mine": "TimeAwareMINE",
    "ussd": "USSD",
    "opl": "MP-IB's orthogonal precision loss",
    "stability": "MP-IB's stability loss",
    "smoothness": "MP-IB's smoothness loss",
    "adversary": "a speaker adversary",
}


def methods_paragraph(study: Study, report: _Data) -> str:
    """Describe the data, the model, the training, the privacy and the evaluation."""
    parts = (
        _data(report),
        _model(study, report),
        _training(study),
        _privacy(study, report),
        _evaluation(report),
    )
    return " ".join(filter(None, parts))


def _data(report: _Data) -> str:
    data = report["data"]
    sites = counted(len(data["sites"]), "site")
    tool = f"Sottovoce {report['written_by']}"
    synthetic = " The data were synthetic." if data["synthetic"] else ""
    if not report["simulation"]:
        return f"A model was trained by federated learning across {sites}, with {tool}.{synthetic}"
    participants = counted(data["people"], "participant")
    is_dealt = any(site.get("simulated") for site in data["sites"])
    return (
        f"We analysed {counted(data['recordings'], 'recording')} of {participants}. "
        f"Federated learning across {sites} was simulated on one machine, with {tool}"
        + ("; participants were assigned to sites at random." if is_dealt else ".")
        + synthetic
    )


def _model(study: Study, report: _Data) -> str:
    frames = study.front_end.frames
    seconds = study.front_end.window_frames * frames.hop_samples / SAMPLE_RATE
    model = study.model
    encoder = (
        f"layer {model.layer} of {model.pretrained}" if model.pretrained else f"the {model.backbone} encoder"
    )
    tasks = listed([f"{task.name} ({task.described()})" for task in study.task_list])
    members = (
        f" The scores of {study.voting.seeds} such models were joined." if study.voting.seeds > 1 else ""
    )
    return (
        f"{_GATES[study.front_end.gate]}. Windows of {seconds:.2f} s were encoded by {encoder}, which was "
        f"{'frozen' if study.has_frozen_encoder else 'trained too'}, and reduced to a {model.code} "
        f"{model.state_width.upper()} code. From that the model predicted {tasks}. "
        f"In all, {report['model']['trained_weights']:,} weights were trained.{members}"
    )


def _training(study: Study) -> str:
    def described(stage: Stage) -> str:
        methods = listed([_METHODS.get(name, name) for name in stage.active])
        sampled = "" if stage.sample_rate == 1 else f", sampling {stage.sample_rate:.0%} of participants"
        return f"{counted(stage.rounds, 'round')} on {methods} (clipping norm {stage.clip_norm:g}{sampled})"

    stages = ", then ".join(map(described, study.stages))
    calibration = " Scores were calibrated on the training participants." if study.privacy.calibration else ""
    return f"Training took {stages}, with one clipped gradient for each participant.{calibration}"


def _privacy(study: Study, report: _Data) -> str:
    privacy = report["privacy"]
    if not privacy["guarantee"]:
        why = (
            "no noise was added"
            if math.isinf(study.privacy.epsilon)
            else "its noise or its start is not secret"
        )
        return f"The run has no differential privacy guarantee, because {why}."

    def rounded_up(epsilon: float) -> str:
        return f"{math.ceil(round(epsilon * 100, 6)) / 100:g}"

    opening = "DP-SGD gave user-level differential privacy"
    epsilon = rounded_up(privacy["epsilon"])
    delta = f"delta {privacy['delta']:g}"
    if not privacy.get("trusted_epsilon"):
        return f"{opening} at epsilon {epsilon}, {delta}, with each site adding the full noise."
    return (
        f"{opening} under secure aggregation, at epsilon {rounded_up(privacy['trusted_epsilon'])} if at most "
        f"{counted(privacy['colluders'], 'other site')} colluded with the coordinator, and at epsilon "
        f"{epsilon} otherwise ({delta})."
    )


def _evaluation(report: _Data) -> str:
    if not report["results"]:
        return (
            "Performance was estimated from differentially private histograms of held-out participants' "
            "scores. The 95% intervals come from a parametric bootstrap that includes the noise."
            if report["private_results"]
            else ""
        )
    folds = report.get("folds")
    if folds == "site":
        design = "by leaving out one site at a time"
    elif folds:
        design = f"by {folds}-fold cross-validation over participants, stratified by label and site"
    else:
        design = (
            f"on {counted(sum(site['held_out'] for site in report['data']['sites']), 'held-out participant')}"
        )
    intervals = f"95% intervals from {DRAWS:,} bootstrap samples of participants"
    text = f"Performance was measured {design}, with {intervals}."
    if folds:
        text += " The folds' predictions were pooled, and the final model was trained on everyone."
    kind = (report.get("comparisons") or {}).get("kind")
    if kind:
        baseline = "logistic regressions on the same encoder" if kind == "linear heads" else "the same study"
        text += f" The pooled and single-site baselines were {baseline}, without differential privacy."
    alike = {found["name"] for result in report["results"].values() for found in result["among_alike"]}
    if alike:
        names = [
            f"age (in bands of {YEARS_ALIKE} years)" if name == "age" else name for name in sorted(alike)
        ]
        text += f" To allow for confounding, the AUC was also stratified by {listed(names)} in turn."
    return f"{text} The evaluation itself was not differentially private."
