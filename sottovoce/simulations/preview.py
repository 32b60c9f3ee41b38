"""The report that a real deployment of a simulated study would have had.

A simulated site's name may come from the data, and no noise covers it, so the sites are numbered instead.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sottovoce.server.results import deployment_report
from sottovoce.server.run import Trained
from sottovoce.study.schema import Study


def deployment_preview(
    study: Study, trained: Trained, privacy: dict[str, Any], bundle: bytes | None, *, synthetic: bool
) -> dict[str, Any]:
    """Return the report, from the run's noised sums alone."""
    numbered = _with_numbered_sites(trained, [site["name"] for site in privacy["sites"]])
    report = deployment_report(study, numbered, without_site_names(privacy), bundle, synthetic=synthetic)
    return report | {"preview": True}


def without_site_names(privacy: Any) -> Any:
    """Number the sites of a privacy statement."""
    if isinstance(privacy, dict) and isinstance(privacy.get("sites"), list):
        sites = [site | {"name": f"site-{number}"} for number, site in enumerate(privacy["sites"], 1)]
        privacy = privacy | {"sites": sites}
    if isinstance(privacy, dict) and "this_study" in privacy:
        privacy = privacy | {"this_study": without_site_names(privacy["this_study"])}
    return privacy


def _with_numbered_sites(trained: Trained, names: Sequence[str]) -> Trained:
    checkpoint = trained.checkpoint
    numbered = {name: f"site-{number}" for number, name in enumerate(names, 1)}
    results = dict(trained.results)
    results["cohort_sites"] = [numbered[name] for name in results.get("cohort_sites", ())]
    results["private_results"] = {
        task: result | {"sites": [numbered[name] for name in result["sites"]]}
        for task, result in trained.private_results.items()
    }
    checkpoint = replace(
        checkpoint,
        cards=[replace(card, name=numbered[card.name]) for card in checkpoint.cards],
        used={numbered[name]: rounds for name, rounds in checkpoint.used.items()},
    )
    return replace(trained, checkpoint=checkpoint, results=results)
