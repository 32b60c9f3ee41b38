"""``sottovoce plan``, ``sottovoce ethics`` and ``sottovoce audit``."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import Aggregation, DictionaryFile, Labels, load_any_plugins
from sottovoce.cli.site import room_text, spent_text

if TYPE_CHECKING:
    from sottovoce.study.schema import Study

_Study = Annotated[str | None, typer.Argument(help="A YAML study file, or a preset.")]
_Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
_Plugins = Annotated[list[Path] | None, typer.Option(help="A Python file of your own objectives.")]


def plan(
    study: _Study = None,
    site: Annotated[
        list[Path] | None, typer.Option(help="A site's folder, for its policy and ledger; repeat it.")
    ] = None,
    size: Annotated[
        list[int] | None,
        typer.Option(min=1, help="The training people of a site with a new ledger; repeat it."),
    ] = None,
    corpus: Annotated[
        list[Path] | None, typer.Option(help="Take sites from a corpus, as simulate does.")
    ] = None,
    labels: Labels = None,
    dictionary: DictionaryFile = None,
    sites: Annotated[
        int | None, typer.Option(help="This many sites: of one corpus, or of one --size.")
    ] = None,
    epsilon: Annotated[float | None, typer.Option(help="Try another budget than the study's.")] = None,
    prevalence: Annotated[
        float, typer.Option(min=0, max=1, help="The share of people who are cases, where no corpus says.")
    ] = 0.5,
    aggregation: Aggregation = None,
    plugin: _Plugins = None,
    as_json: _Json = False,
) -> None:
    """Show a study's budget, and what its noise would cost in accuracy, without spending anything."""
    settings = _loaded(study, {"epsilon": epsilon, "aggregation": aggregation, "sites": sites}, plugin)

    from sottovoce.client.folder import SiteFolder
    from sottovoce.corpora.read import read_corpora
    from sottovoce.planning.forecast import forecast

    folders = [SiteFolder(path) for path in site or ()]
    cohorts = read_corpora(corpus or (), spec=settings.data_spec(labels), dictionary=dictionary)
    for cohort in cohorts:
        for message in (*cohort.passed_over, *cohort.warnings):
            typer.echo(f"Warning: {message}", err=True)
    found = forecast(
        settings,
        folders=folders,
        sizes=size or (),
        prevalence=prevalence,
        cohorts=cohorts,
    )
    typer.echo(json.dumps(found, indent=2, allow_nan=False) if as_json else _described(found))
    for warning in found["warnings"]:
        typer.echo(f"Warning: {warning}", err=True)
    if any(one["refusals"] and one["ledger"] == "real" for one in found["sites"]):
        raise typer.Exit(1)


def ethics(
    sites: Annotated[int, typer.Option(min=1, max=1000, help="How many sites will take part.")],
    study: _Study = None,
    plugin: _Plugins = None,
) -> None:
    """Print a description of a study for an ethics board, in Markdown, from its actual settings."""
    settings = _loaded(study, {}, plugin)

    from sottovoce.planning.ethics import ethics_description

    typer.echo(ethics_description(settings, sites))


def audit(study: _Study = None, plugin: _Plugins = None, as_json: _Json = False) -> None:
    """Test the privacy mechanism on synthetic people, through the code that a site runs."""
    settings = _loaded(study, {}, plugin)

    from sottovoce.audit.run import run_audit

    with ConsoleProgress() as progress:
        checks = run_audit(settings, progress)
    failed = sum(not check.passed for check in checks)
    if as_json:
        found = {"version": 1, "study": settings.name, "passed": not failed}
        typer.echo(json.dumps(found | {"checks": [asdict(check) for check in checks]}, indent=2))
    else:
        for check in checks:
            typer.echo(f"{'pass' if check.passed else 'FAIL'}  {check.name}\n      {check.detail}")
        typer.echo(
            f"{failed} of {len(checks)} checks failed. Do not rely on this study's privacy claim."
            if failed
            else f"All {len(checks)} checks passed, on synthetic people. That is evidence, not a proof."
        )
    raise typer.Exit(1 if failed else 0)


def _loaded(study: str | None, flags: dict[str, object], plugins: list[Path] | None) -> "Study":
    from sottovoce.resolver import load_study

    load_any_plugins(plugins)
    return load_study(study, flags)


def _described(found: dict[str, Any]) -> str:
    from sottovoce.client.capacity import counted
    from sottovoce.planning.noise_cost import cost_text

    sites, shared = found["max_sites_per_participant"], "assumption" in found
    both = f"trusted epsilon {spent_text(found['trusted_epsilon'])} and no-trust " if shared else ""
    lines = [
        f"Study {found['study']}: {both}epsilon {spent_text(found['epsilon'])} at delta {found['delta']:g}"
        + (f" for someone at {sites} sites." if sites > 1 else " for each participant."),
        *(
            [f"Up to {found['largest_roster']} sites share the noise. {found['assumption']}"]
            if shared
            else []
        ),
        "",
        f"{'Stage':<24}{'rounds':>8}{'sampled':>9}{'noise':>9}{'weights':>10}{'noise/signal':>14}",
    ]
    for stage in found["stages"]:
        lines.append(
            f"{stage['name']:<24}{stage['steps']:>8,}{stage['sample_rate']:>9.0%}"
            f"{stage['noise_multiplier']:>9.2f}{stage['weights']:>10,}{stage['noise_to_signal']:>14.2f}"
        )
    lines += [f"\n{cost_text(cost)}" for cost in found["noise_costs"]]
    if shared and found["noise_costs"]:
        lines.append(f"Those are trusted epsilons, and no-trust ones are larger. {found['assumption']}")
    lines += ["", f"{'Site':<24}{'people':>8}{'spent':>11}{'this study':>12}{'after':>11}{'room after':>12}"]
    for site in found["sites"]:
        spent, cost, after = (spent_text(site[key]) for key in ("spent", "epsilon", "after"))
        room = "refused" if site["refusals"] else room_text(site["room_after"])
        lines.append(f"{site['name']:<24}{site['size']:>8,}{spent:>11}{cost:>12}{after:>11}{room:>12}")
        if shared:
            spent, cost, after = (spent_text(site[f"trusted_{key}"]) for key in ("spent", "epsilon", "after"))
            name = f"  trusted, {site['colluders']} colluding"
            lines.append(f"{name:<32}{spent:>11}{cost:>12}{after:>11}")
    fitting = min(site["studies_that_fit"] for site in found["sites"])
    lines += [
        "",
        f"Studies like this one that fit under every site's caps, counting this one: {counted(fitting)}.",
        "Room is the epsilon of the largest study with local noise that would still fit. Nothing was spent.",
    ]
    return "\n".join(lines + found["assumptions"])
