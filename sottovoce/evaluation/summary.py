"""A report in a few lines: the page's opening answers, and what a command prints.

Each claim of better or worse rests on a whole interval, and no sentence quotes an inconclusive figure.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sottovoce.corpora.confounds import warning_opening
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


class Answer(NamedTuple):
    """A few plain words, and the figures behind them."""

    verdict: str
    detail: str


def summary_of(report: _Data) -> dict[str, list[Answer]]:
    """Return the answers to each question that this kind of report can answer."""
    answers = {"Does the model work?": _works(report)}
    gains = [_gain(task, result) for task, result in report["results"].items()]
    if any(gains):
        answers["What did federating gain?"] = [gain for gain in gains if gain]
    return answers | {"What does it leak?": _leaks(report)}


def is_held_out(report: _Data) -> bool:
    """Say whether the people tested are known to have had no part in training."""
    return not report.get("evaluation") or report["evaluation"]["held_out"]


def confound_lines(report: _Data) -> list[str]:
    """Return each warning of a confound, with what the attribute that it names reaches without audio."""
    lines = []
    for line in report.get("confounds", ()):
        for task, result in report["results"].items():
            key = PRIMARY[result["task"]["kind"]]
            for alone in result["attributes_alone"]:
                if (
                    line.startswith(warning_opening(task, alone["name"]))
                    and alone["figures"][key]["low"] is not None
                ):
                    line += (
                        f" On the people tested, {alone['name']} alone, with no audio, gives {FIGURES[key]} "
                        f"{with_span(alone['figures'][key])}; the model gives "
                        f"{with_span(figure_of(result, 'model', key))}."
                    )
            for alike in _confounded_in(task, result, [line]):
                line += (
                    f" Among people who are alike in {alike['name']}, its AUC is {with_span(alike['auc'])}."
                )
        lines.append(line)
    return lines


def printed(report: _Data) -> Iterator[str]:
    """Yield the lines for a terminal: each task's main figures, and what the attackers found."""
    who = "held out" if is_held_out(report) and not report.get("folds") else "tested"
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


def printed_briefly(report: _Data) -> Iterator[str]:
    """Yield one line for each task: the model's main figure, beside that of pooling the data without DP.

    If the plain and the private code were trained, one more line compares them.
    """
    for task, result in report["results"].items():
        key = PRIMARY[result["task"]["kind"]]
        if key in result["not_measurable"]:
            yield f"{title(task)}: {NOT_MEASURABLE}, because {result['not_measurable'][key]}."
            continue
        figures = result["figures"]
        line = f"{title(task)}: {FIGURES[key]} is {number(figures['model'][key])}"
        line += f" on {result['people']} held-out people."
        if "pooled_no_dp" in figures:
            line += f" Pooled data without DP gives {number(figures['pooled_no_dp'][key])}."
        yield line
    codes = report.get("codes", ())
    if codes and all("sex" in code["attacks"] for code in codes):
        plain, private = (code["attacks"]["sex"]["figure"]["value"] for code in codes)
        yield (
            f"A wide code gives away sex with accuracy {plain:.2f} if it is plain, "
            f"and {private:.2f} with VIB, TimeAwareMINE and USSD. Chance is 0.5."
        )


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


def _works(report: _Data) -> list[Answer]:
    if report["results"]:
        return [
            _task_works(task, result, report.get("confounds", ()))
            for task, result in report["results"].items()
        ]
    if report["private_results"]:
        return [_privately_works(task, found) for task, found in report["private_results"].items()]
    if report["simulation"] is False:
        reason = "No site sent a private evaluation, and exact figures never leave a site."
    elif report["evaluation"]:
        reason = "Nobody in this corpus has a label for the model's tasks."
    else:
        reason = "Nobody with a label was held out."
    return [Answer("Not measured.", reason)]


def _privately_works(task: str, result: _Data) -> Answer:
    figures = result["figures"]
    key = "auc" if "auc" in figures else "accuracy"
    if figures[key]["value"] is None:
        return Answer(f"{title(task)}: {NOT_MEASURABLE}.", "Too few people were held out for the noise.")
    verdict = "yes" if key == "auc" and figures[key]["low"] > 0.5 else "not shown"
    figure = _main_figure(key, figures[key])
    detail = f"By the sites' own evaluation of about {result['people']:,} people, {figure}"
    return Answer(f"{title(task)}: {verdict}.", detail + _at_the_threshold(figures))


def _task_works(task: str, result: _Data, confounds: Sequence[str]) -> Answer:
    kind = result["task"]["kind"]
    key = PRIMARY[kind]
    figures = {name: figure_of(result, "model", name) for name in result["figures"]["model"]}
    if figures[key]["value"] is None:
        return Answer(
            f"{title(task)}: {NOT_MEASURABLE}.", f"That is because {result['not_measurable'][key]}."
        )
    verdict = "yes" if result["beats_chance"] else "not shown to be better than chance"
    detail = f"On {result['people']:,} people, {_main_figure(key, figures[key])}{_at_the_threshold(figures)}"
    if kind == "classes":
        recognised = figures["balanced_accuracy"]["value"]
        detail += (
            f" It recognises {recognised:.0%} of the average one of its {len(result['by_class'])} classes."
        )
    gain = result["differences"].get("loudness", {}).get(key)
    if result["beats_chance"] and gain and gain["low"] is not None and gain["low"] <= 0:
        detail += " It is not shown to beat a loudness meter."
    for alike in _confounded_in(task, result, confounds) if result["beats_chance"] else ():
        name = alike["name"]
        detail += f" Among people who are alike in {name}, AUC is {with_span(alike['auc'])}."
        if alike["auc"]["low"] is None or alike["auc"]["low"] <= 0.5:
            verdict = f"not shown, since {name} could explain it"
        elif verdict == "yes":
            verdict = f"yes, even among people who are alike in {name}"
    return Answer(f"{title(task)}: {verdict}.", detail)


def _confounded_in(task: str, result: _Data, confounds: Sequence[str]) -> list[_Data]:
    """Return the results among people who are alike in what the run's warnings say predicts the label."""
    return [
        alike
        for alike in result["among_alike"]
        if any(line.startswith(warning_opening(task, alike["name"])) for line in confounds)
    ]


def _main_figure(key: str, figure: _Data) -> str:
    chance_level = {"auc": ", and 0.5 is chance", "spearman": ", and 0 is chance"}.get(key, "")
    return f"{FIGURES[key]} is {with_span(figure)}; higher is better{chance_level}."


def _at_the_threshold(figures: _Data) -> str:
    found = [figures.get(key, {}).get("value") for key in ("sensitivity", "specificity")]
    if None in found:
        return ""
    return " At its threshold it finds {:.0%} of cases (sensitivity) and clears {:.0%} of the rest.".format(
        *found
    )


def _gain(task: str, result: _Data) -> Answer | None:
    """Compare the model with what a site could have had without it.

    The model before federation counts only if it knew the task. A gain over a blank one is no gain at all.
    """
    key = PRIMARY[result["task"]["kind"]]
    start = result["differences"].get("public_start") if result["start_beats_chance"] else None
    site = result["average_site"]
    if site:
        other, gain = "the average site alone", site["difference"][key]
    elif start:
        other, gain = "its public start", start[key]
    else:
        return None
    if gain["low"] is None:
        return None
    if gain["low"] > 0:
        verdict = f"it beats {other}"
    else:
        verdict = f"it is worse than {other}" if gain["high"] < 0 else f"no clear gain over {other}"
    sentences = [f"The difference in {FIGURES[key]} is {with_span(gain, sign='+')}."]
    named = {"pooled_no_dp": "Pooling all recordings, with no privacy, gives"}
    if site and start:
        named["public_start"] = "Before federation the public model had"
    for name, opening in named.items():
        if result["figures"].get(name, {}).get(key) is not None:
            sentences.append(f"{opening} {number(result['figures'][name][key], 2)}.")
    return Answer(f"{title(task)}: {verdict}.", " ".join(sentences))


def _leaks(report: _Data) -> list[Answer]:
    if not (leakage := report["leakage"]):
        return [
            Answer("Not measured.", "sottovoce evaluate tests what a score or code reveals about a speaker.")
        ]
    if "not_measurable" in leakage:
        return [Answer("Not measurable.", f"That is because {leakage['not_measurable']}.")]
    by_verdict = defaultdict(list)
    sentences = []
    for name, attack in leakage["attacks"].items():
        secret = _SECRETS.get(name, f"a speaker's {name}" if name == "sex" else f"the attribute {name}")
        seen = list(attack.get("observations", {}).values())
        verdicts = {one["verdict"] for one in seen}
        verdict = next((one for one in _VERDICTS if one in verdicts), NOT_MEASURABLE)
        by_verdict[verdict].append(secret)
        if verdict == "leaks":
            sentences.append(_leak(secret, attack, [one for one in seen if one["verdict"] == "leaks"]))
    leaked = by_verdict.pop("leaks", None)
    sentences += [_VERDICTS[one].format(listed(by_verdict[one])) for one in _VERDICTS if one in by_verdict]
    verdict = f"Something of {listed(leaked)}." if leaked else "No leak was shown."
    return [Answer(verdict, " ".join(sentences))]


_VERDICTS = {  # an attack gets the first that any of its observations has
    "leaks": "",
    "none found": "No attacker was shown to beat chance on {}, which is no proof.",
    "inconclusive": "The test is inconclusive for {}.",
    NOT_MEASURABLE: "Not measurable: {}.",
}


def _leak(secret: str, attack: _Data, observations: list[_Data]) -> str:
    worst = max(map(_figure, observations), key=lambda figure: abs(figure - attack["chance"]))
    return (
        f"For {secret}, an attacker's {METRICS[attack['metric']]} reaches {worst:.2f}, where "
        f"{chance(attack['chance'])} would be safe."
    )


def _figure(observation: _Data) -> float:
    return observation["views"]["code"]["figure"]["value"]
