"""The report's opening answers, in plain words. Each claim of better or worse rests on a whole interval."""

from collections.abc import Mapping
from typing import Any

from sottovoce.evaluation import words

_Data = Mapping[str, Any]
_PAIRS = {
    "agitation": "an agitated recording above a calm one",
    "depression": "a depressed person above one who is not",
}
_SECRETS = {
    "sex": "a speaker's sex",
    "age": "a speaker's age band",
    "speaker": "who is speaking",
    "membership": "who trained the model",
}


def summary_of(report: _Data) -> dict[str, list[str]]:
    """Return some sentences for each question that this kind of report can answer."""
    answers = {"Does the model work?": _works(report)}
    if gains := [line for task, result in report["results"].items() for line in _gains(task, result)]:
        answers["What did federating gain?"] = gains
    return answers | {"What does it leak?": _leaks(report)}


def _works(report: _Data) -> list[str]:
    if report["results"]:
        return [_task_works(task, result) for task, result in report["results"].items()]
    if report["private_results"]:
        return [
            f"{task.capitalize()}: "
            + (
                "not measurable, because too few people were held out for the noise."
                if (auc := result["figures"]["auc"])["value"] is None
                else f"{_ranks(task, auc)}, by the sites' private evaluation of about {result['people']} people."
            )
            for task, result in report["private_results"].items()
        ]
    if report["simulation"] is False:
        return ["Not measured: no site sent a private evaluation, and exact figures never leave a site."]
    return ["Not measured: nobody with a label was held out."]


def _task_works(task: str, result: _Data) -> str:
    auc, name = words.figure_of(result, "model", "auc"), task.capitalize()
    if auc["value"] is None:
        return f"{name}: not measurable, because {result['not_measurable']['auc']}."
    if auc["low"] is None:
        return f"{name}: not measurable with any certainty, because too few people were tested."
    doubt = "" if result["beats_chance"] else " That is not shown to be better than chance."
    meter = _compared(result["differences"]["loudness"]["auc"])
    return f"{name}: on {result['people']} people {_ranks(task, auc)}.{doubt} It is {meter} a loudness meter."


def _ranks(task: str, auc: _Data) -> str:
    return (
        f"it scores {_PAIRS[task]} {auc['value']:.0%} of the time "
        f"(likely {auc['low']:.0%} to {auc['high']:.0%}; chance is 50%)"
    )


def _compared(difference: _Data) -> str:
    if difference["low"] is not None and difference["low"] > 0:
        return "better than"
    return "worse than" if (difference["high"] or 0) < 0 else "not measurably different from"


def _gains(task: str, result: _Data) -> list[str]:
    rivals = {"public_start": "the model before federation", "pooled_no_dp": "pooling the data without DP"}
    parts = [
        f"{_compared(gain)} {name} ({words.number(gain['value'], 2, '+')} AUC)"
        for key, name in rivals.items()
        if key in result["differences"] and (gain := result["differences"][key]["auc"])["low"] is not None
    ]
    if not parts:
        return []
    line = f"{task.capitalize()}: the model is {', and '.join(parts)}."
    if verdicts := [_compared(site["difference"]["auc"]) for site in result["sites_alone"]]:
        line += (
            f" Of {len(verdicts)} sites training alone without DP, it beats {verdicts.count('better than')} "
            f"and is beaten by {verdicts.count('worse than')}."
        )
    return [line]


def _leaks(report: _Data) -> list[str]:
    leakage = report["leakage"]
    if not leakage:
        return [
            "What a score or code reveals about a speaker was not measured. sottovoce evaluate does that."
        ]
    if "not_measurable" in leakage:
        return [f"Not measurable, because {leakage['not_measurable']}."]
    by_verdict: dict[str, list[str]] = {"leaks": [], "none found": [], "inconclusive": [], "missing": []}
    for name, attack in leakage["attacks"].items():
        verdicts = {when: own["verdict"] for when, own in attack.get("observations", {}).items()}
        if leaking := [words.OBSERVATIONS[when] for when, verdict in verdicts.items() if verdict == "leaks"]:
            by_verdict["leaks"].append(f"{_SECRETS[name]}, from {leaking[0]}")
        elif verdicts:
            fair = set(verdicts.values()) == {"none found"}
            by_verdict["none found" if fair else "inconclusive"].append(_SECRETS[name])
        else:
            by_verdict["missing"].append(_SECRETS[name])
    lines = {
        "leaks": f"An attacker who sees its codes and scores can beat chance on {'; '.join(by_verdict['leaks'])}.",
        "none found": f"No attacker beat chance on {words.listed(by_verdict['none found'])}. That is no proof.",
        "inconclusive": f"The test is inconclusive for {words.listed(by_verdict['inconclusive'])}.",
        "missing": f"Not measurable: {words.listed(by_verdict['missing'])}.",
    }
    return [" ".join(line for verdict, line in lines.items() if by_verdict[verdict])]
