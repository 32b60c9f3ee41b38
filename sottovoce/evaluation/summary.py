"""A report in a few lines: the page's opening answers, and what a command prints.

Each claim of better or worse rests on a whole interval, and no sentence quotes an inconclusive figure.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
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
        for name, figures in result["figures"].items():
            cells = [
                f"{key} {'-' if figures[key] is None else number(figures[key]):<6}"
                for key in HEADLINE[about["kind"]]
            ]
            yield f"  {name:<12} {'  '.join(cells)}".rstrip()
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
    if figures[key]["low"] is None:
        return "not measurable with any certainty, because there are too few people, or too few in a class."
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
    meter = _compared(result["differences"]["loudness"][key])
    return f"on {result['people']} people, {line}{doubt} It is {meter} a loudness meter."


def _compared(difference: _Data) -> str:
    if difference["low"] is not None and difference["low"] > 0:
        return "better than"
    return "worse than" if (difference["high"] or 0) < 0 else "not measurably different from"


def _gains(task: str, result: _Data) -> list[str]:
    key = PRIMARY[result["task"]["kind"]]
    others = {"public_start": "the model before federation", "pooled_no_dp": "pooling the data without DP"}
    parts = [
        f"{_compared(gain)} {name} ({number(gain['value'], 2, '+')} {FIGURES[key]})"
        for other, name in others.items()
        if other in result["differences"] and (gain := result["differences"][other][key])["low"] is not None
    ]
    if not parts:
        return []
    line = f"{title(task)}: the model is {', and '.join(parts)}."
    if verdicts := Counter(_compared(site["difference"][key]) for site in result["sites_alone"]):
        tally = listed([f"{verdict} {count} of {verdicts.total()}" for verdict, count in verdicts.items()])
        line += f" Beside the sites training alone without DP, it is {tally}."
    gains = [
        site["difference"] for site in result.get("joining", ()) if site["difference"]["low"] is not None
    ]
    if verdicts := Counter(map(_compared, gains)):
        tally = listed([f"{verdict} alone at {count} of {len(gains)}" for verdict, count in verdicts.items()])
        mean = number(sum(gain["value"] for gain in gains) / len(gains), 2, "+")
        line += f" Adapted at each site, it is {tally} ({mean} {FIGURES[key]} on average)."
    return [line]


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
