"""The report's opening answers, in plain words. Each claim of better or worse rests on a whole interval."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from sottovoce.evaluation import formatting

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


_OTHER_VERDICTS = {
    "none found": "No attacker beat chance on {}, which is no proof.",
    "inconclusive": "The test is inconclusive for {}.",
    formatting.NOT_MEASURABLE: "Not measurable: {}.",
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
        return [_privately_works(task, result) for task, result in report["private_results"].items()]
    if report["simulation"] is False:
        return ["Not measured: no site sent a private evaluation, and exact figures never leave a site."]
    return ["Not measured: nobody with a label was held out."]


def _privately_works(task: str, result: _Data) -> str:
    auc, name = result["figures"]["auc"], task.capitalize()
    if auc["value"] is None:
        return f"{name}: not measurable, because too few people were held out for the noise."
    return f"{name}: by the sites' own evaluation of about {result['people']} people, {_ranks(task, auc)}."


def _task_works(task: str, result: _Data) -> str:
    auc, name = formatting.figure_of(result, "model", "auc"), task.capitalize()
    if auc["value"] is None:
        return f"{name}: not measurable, because {result['not_measurable']['auc']}."
    if auc["low"] is None:
        return f"{name}: not measurable with any certainty, because a class has too few people."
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
    references = {
        "public_start": "the model before federation",
        "pooled_no_dp": "pooling the data without DP",
    }
    parts = [
        f"{_compared(gain)} {name} ({formatting.number(gain['value'], 2, '+')} AUC)"
        for key, name in references.items()
        if key in result["differences"] and (gain := result["differences"][key]["auc"])["low"] is not None
    ]
    if not parts:
        return []
    line = f"{task.capitalize()}: the model is {', and '.join(parts)}."
    verdicts = Counter(_compared(site["difference"]["auc"]) for site in result["sites_alone"])
    if verdicts:
        tally = formatting.listed(
            [f"{verdict} {count} of {verdicts.total()}" for verdict, count in verdicts.items()]
        )
        line += f" Beside the sites training alone without DP, it is {tally}."
    return [line]


def _leaks(report: _Data) -> list[str]:
    leakage = report["leakage"]
    if not leakage:
        return [
            "What a score or code reveals about a speaker was not measured. sottovoce evaluate does that."
        ]
    if "not_measurable" in leakage:
        return [f"Not measurable, because {leakage['not_measurable']}."]
    attacks = leakage["attacks"]
    lines = [_leak(name, attack) for name, attack in attacks.items() if _verdict(attack) == "leaks"]
    rest = [
        sentence.format(formatting.listed(secrets))
        for verdict, sentence in _OTHER_VERDICTS.items()
        if (secrets := [_SECRETS[name] for name, attack in attacks.items() if _verdict(attack) == verdict])
    ]
    return [" ".join(lines + rest)]


def _verdict(attack: _Data) -> str:
    """The gravest over the three observations."""
    found = {seen["verdict"] for seen in attack.get("observations", {}).values()}
    return next((v for v in ("leaks", "inconclusive", "none found") if v in found), formatting.NOT_MEASURABLE)


def _leak(name: str, attack: _Data) -> str:
    clip, long = (
        attack["observations"][when]["views"]["code"]["figure"]["value"] for when in ("clip", "long")
    )
    doing = "errs" if attack["metric"] == "eer" else "is right"
    return (
        f"Its codes and scores give away something of {_SECRETS[name]}: an attacker {doing} {clip:.0%} of "
        f"the time on one clip and {long:.0%} over many clips. Guessing gives {attack['chance']:.0%}."
    )
