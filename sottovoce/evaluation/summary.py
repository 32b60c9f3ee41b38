"""A report in a few lines: the page's opening answers, and what a command prints.

Each claim of better or worse rests on a whole interval, and no sentence quotes an inconclusive figure.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any

from sottovoce.corpora.exclusions import exclusion_lines
from sottovoce.evaluation.formatting import (
    FIGURES,
    METRICS,
    NOT_MEASURABLE,
    chance,
    figure_of,
    listed,
    number,
    title,
    with_span,
)
from sottovoce.evaluation.metrics import HEADLINE, PRIMARY

_Data = Mapping[str, Any]
_SECRETS = {
    "age": "a speaker's age band",
    "speaker": "who is speaking",
    "membership": "who trained the model",
}
_LENGTHS = {"window": "one window", "clip": "one clip", "long": "many clips"}


def summary_of(report: _Data) -> dict[str, list[str]]:
    """Return some sentences for each question that this kind of report can answer."""
    answers = {"Does the model work?": _works(report)}
    if gains := [line for task, result in report["results"].items() for line in _gains(task, result)]:
        answers["What did federating gain?"] = gains
    return answers | {"What does it leak?": _leaks(report)}


def is_held_out(report: _Data) -> bool:
    """Say whether the people tested are known to have had no part in training."""
    return not report.get("evaluation") or report["evaluation"]["held_out"]


def confound_lines(report: _Data) -> list[str]:
    """Return each warning of a confound, with what the attribute that it names reaches without audio."""
    lines = []
    for line in report.get("confounds", ()):
        subject, *named = line.partition(",")[0].split()  # as in "vhi is confounded with age, which..."
        result = report["results"].get(subject)
        for alone in result["attributes_alone"] if result else ():
            key = PRIMARY[result["task"]["kind"]]
            if [alone["name"]] == named[-1:] and alone["figures"][key]["low"] is not None:
                line += (
                    f" On the people tested, {alone['name']} alone, with no audio, gives {FIGURES[key]} "
                    f"{with_span(alone['figures'][key])}; the model gives "
                    f"{with_span(figure_of(result, 'model', key))}."
                )
        lines.append(line)
    return lines


def printed(report: _Data) -> Iterator[str]:
    """Yield the lines for a terminal: each task's main figures, and what the attackers found."""
    who = "held out" if is_held_out(report) else "tested"
    for task, result in report["results"].items():
        about = result["task"]
        threshold = f"; threshold {about['threshold']:.3g}" if about["kind"] == "binary" else ""
        yield f"{title(task)} (people {who}: {result['people']}{threshold})"
        yield from _printed_figures(result)
    if report["results"] and not is_held_out(report):
        yield "If these people trained the model, the figures flatter it."
    yield from exclusion_lines(report["data"].get("excluded", {}))
    yield from (f"Possible confound: {line}" for line in confound_lines(report))
    if not (leakage := report.get("leakage")):
        return
    yield "Leakage" + (f": not measurable, {leakage['not_measurable']}" if "attacks" not in leakage else "")
    for name, attack in leakage.get("attacks", {}).items():
        if "not_measurable" in attack:
            yield f"  {name:<12} not measurable: {attack['not_measurable']}"
            continue
        cells = [
            f"{when} inconclusive"
            if seen["verdict"] == "inconclusive"
            else f"{when} {_figure(seen):.2f} {seen['verdict']}"
            for when, seen in attack["observations"].items()
        ]
        scale = f"{METRICS[attack['metric']]}, chance {chance(attack['chance'])}"
        yield f"  {name:<12} {'; '.join(cells)} ({scale})"
    yield "These figures are exact, so they are not a private release."


def _printed_figures(result: _Data) -> Iterator[str]:
    """Yield a line for each predictor, then the figures that are not measurable, by reason."""
    headline = HEADLINE[result["task"]["kind"]]
    keys = [key for key in headline if key not in result["not_measurable"]]
    for name, figures in result["figures"].items() if keys else ():
        cells = [f"{key} {number(figures[key]):<6}" for key in keys]
        yield f"  {name:<12} {'  '.join(cells)}".rstrip()
    missing = defaultdict(list)
    for key in headline:
        if key not in keys:
            missing[result["not_measurable"][key]].append(key)
    for reason, names in missing.items():
        yield f"  {listed(names)} {NOT_MEASURABLE}: {reason}"


def _works(report: _Data) -> list[str]:
    if report["results"]:
        return [f"{title(task)}: {_task_works(result)}" for task, result in report["results"].items()]
    if report["private_results"]:
        return [
            f"{title(task)}: {_privately_works(found)}" for task, found in report["private_results"].items()
        ]
    if report["simulation"] is False:
        return ["Not measured: no site sent a private evaluation, and exact figures never leave a site."]
    if report["evaluation"]:
        return ["Not measured: nobody in this corpus has a label for the model's tasks."]
    return ["Not measured: nobody with a label was held out."]


def _privately_works(result: _Data) -> str:
    known = {key: figure for key, figure in result["figures"].items() if figure["value"] is not None}
    if not known:
        return "not measurable, because too few people were held out for the noise."
    figures = listed([f"{FIGURES[key]} is {with_span(figure)}" for key, figure in known.items()])
    return f"by the sites' own evaluation of about {result['people']} people, {figures}."


def _task_works(result: _Data) -> str:
    about = result["task"]
    key = PRIMARY[about["kind"]]
    figures = {name: figure_of(result, "model", name) for name in HEADLINE[about["kind"]]}
    if figures[key]["value"] is None:
        return f"not measurable, because {result['not_measurable'][key]}."
    shown = {name: with_span(figure) for name, figure in figures.items()}
    match about["kind"]:
        case "binary":
            line = (
                f"AUC is {shown['auc']}, where chance is 0.5. At its threshold of {about['threshold']:.3g}, "
                f"sensitivity is {shown['sensitivity']} and specificity {shown['specificity']}."
            )
        case "classes":
            line = (
                f"AUC is {shown['auc']}, where chance is 0.5. Balanced accuracy is "
                f"{shown['balanced_accuracy']}, where chance is {chance(1 / len(result['by_class']))}."
            )
        case _:
            line = (
                f"Spearman is {shown['spearman']}, where chance is 0. RMSE is {shown['rmse']}, and "
                f"{number(result['figures']['constant']['rmse'], 2)} for a constant."
            )
            if figures["auc"]["low"] is not None:
                line += f" For labels of {about['positive_from']:g} or more, AUC is {shown['auc']}."
    doubt = "" if result["beats_chance"] else " The model is not shown to be better than chance."
    gain = result["differences"]["loudness"][key]
    meter = "" if gain["low"] is None else f" It is {_compared(gain)} a loudness meter."
    return f"on {result['people']} people, {line}{doubt}{meter}"


def _compared(difference: _Data) -> str:
    if difference["low"] > 0:
        return "better than"
    return "worse than" if difference["high"] < 0 else "not measurably different from"


def _gains(task: str, result: _Data) -> list[str]:
    """Compare the model with what a site could have had without it, starting with training alone.

    The model before federation counts only if it knew the task. A gain over a blank one is no gain at all.
    """
    key = PRIMARY[result["task"]["kind"]]
    sentences = []
    if over_alone := _with_intervals(site["difference"][key] for site in result["sites_alone"]):
        sentences.append(f"Beside a site training alone without DP, the model is {_tally(over_alone, key)}.")
    if adapted := _with_intervals(site["difference"] for site in result.get("joining", ())):
        sentences.append(f"Adapted at each site, it is {_tally(adapted, key)}.")
    others = {"pooled_no_dp": "pooling the data without DP"}
    if result["start_beats_chance"]:
        others["public_start"] = "its public start"
    for other, name in others.items():
        gain = result["differences"].get(other, {}).get(key)
        if gain and gain["low"] is not None:
            subject = "It" if sentences else "The model"
            size = f"{number(gain['value'], 2, '+')} {FIGURES[key]}"
            sentences.append(f"{subject} is {_compared(gain)} {name} ({size}).")
    return [f"{title(task)}: {' '.join(sentences)}"] if sentences else []


def _with_intervals(differences: Iterable[_Data]) -> list[_Data]:
    return [difference for difference in differences if difference["low"] is not None]


def _tally(gains: list[_Data], key: str) -> str:
    """Write such as "better at 2 of 2 sites (+0.01 AUC on average)"."""
    verdicts = Counter(_compared(gain).rpartition(" ")[0] for gain in gains)
    counts = [f"{verdict} at {count} of {len(gains)} sites" for verdict, count in verdicts.items()]
    mean = number(fmean(gain["value"] for gain in gains), 2, "+")
    return f"{listed(counts)} ({mean} {FIGURES[key]} on average)"


def _leaks(report: _Data) -> list[str]:
    if not (leakage := report["leakage"]):
        return [
            "What a score or code reveals about a speaker was not measured. sottovoce evaluate does that."
        ]
    if "not_measurable" in leakage:
        return [f"Not measurable, because {leakage['not_measurable']}."]
    lines, rest = [], defaultdict(list)
    for name, attack in leakage["attacks"].items():
        secret = _SECRETS.get(name, f"a speaker's {name}" if name == "sex" else f"the attribute {name}")
        lengths = defaultdict(list)
        for when, seen in attack.get("observations", {}).items():
            lengths[seen["verdict"]].append(when)
        if "leaks" in lengths:
            lines.append(_leak(secret, attack, lengths["leaks"]))
        elif len(lengths) > 1:
            found, unsure = (
                listed([_LENGTHS[w] for w in lengths[v]]) for v in ("none found", "inconclusive")
            )
            rest[
                f"No attacker beat chance on {{}} from {found}; on {unsure} the test is inconclusive."
            ].append(secret)
        else:
            rest[_OTHER_VERDICTS[next(iter(lengths), NOT_MEASURABLE)]].append(secret)
    others = " ".join(sentence.format(listed(secrets)) for sentence, secrets in rest.items())
    return [*lines, *filter(None, [others])]


_OTHER_VERDICTS = {
    "none found": "No attacker beat chance on {}, which is no proof.",
    "inconclusive": "The test is inconclusive for {}.",
    NOT_MEASURABLE: "Not measurable: {}.",
}


def _leak(secret: str, attack: _Data, lengths: list[str]) -> str:
    figures = [f"{_figure(attack['observations'][when]):.2f} on {_LENGTHS[when]}" for when in lengths]
    return (
        f"Its codes and scores give away something of {secret}: an attacker's {METRICS[attack['metric']]} is "
        f"{listed(figures)}, where chance is {chance(attack['chance'])}."
    )


def _figure(observation: _Data) -> float:
    return observation["views"]["code"]["figure"]["value"]
