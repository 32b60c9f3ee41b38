"""A study described for an ethics board, in Markdown. Every figure comes from its settings."""

import math

from jinja2 import Environment, PackageLoader, StrictUndefined

from sottovoce import __version__
from sottovoce.client.capacity import counted, studies_that_fit
from sottovoce.client.policy import Policy
from sottovoce.privacy.budget import PrivacyFilter
from sottovoce.privacy.statement import DEPLOYMENT, statement
from sottovoce.runtime.card import markdown_text
from sottovoce.strategies.federation import for_real_sites, for_sites
from sottovoce.strategies.plan import charges_of, in_running_order, plan_of
from sottovoce.strategies.releases.base import Phase
from sottovoce.study.load import study_yaml
from sottovoce.study.objectives import BUILT_IN_OBJECTIVES
from sottovoce.study.schema import Study


def ethics_description(study: Study, sites: int) -> str:
    """Describe a study as so many real sites would run it."""
    is_automatic = study.privacy.aggregation == "auto"
    study = for_real_sites(for_sites(study, sites))
    privacy = statement(
        DEPLOYMENT,
        {str(site): charges_of(study) for site in range(sites)},
        delta=study.privacy.delta,
        seeded=study.seed is not None,
        sites_per_participant=study.privacy.max_sites_per_participant,
    )
    default_policy = Policy(cohort="any", declared_size=1)
    pages = Environment(
        loader=PackageLoader("sottovoce.planning"), undefined=StrictUndefined, trim_blocks=True
    )
    pages.filters["text"] = markdown_text
    return pages.get_template("ethics.md").render(
        study=study,
        sites=sites,
        is_automatic=is_automatic,
        privacy=privacy,
        has_noise=math.isfinite(study.privacy.epsilon),
        rounds=sum(stage_run.stage.rounds for stage_run in study.stage_runs()),
        other_releases=_other_releases(study),
        methods=_methods(study),
        reads_transcripts=_reads_transcripts(study),
        lifetime_epsilon=default_policy.lifetime_epsilon,
        studies_that_fit=counted(studies_that_fit(study, PrivacyFilter(), {}, default_policy.cap)),
        version=__version__,
        settings=study_yaml(study.portable()),
    )


def _other_releases(study: Study) -> list[str]:
    releases = [part.release for part in in_running_order(plan_of(study))]
    return [release.described() for release in releases if release.phase is not Phase.TRAINING]


def _methods(study: Study) -> dict[str, str]:
    known = {name: objective.purpose for name, objective in BUILT_IN_OBJECTIVES.items()}
    return {name: known.get(name, "a plug-in of the researchers' own") for name in study.objective_names}


def _reads_transcripts(study: Study) -> bool:
    mine = study.methods.get("mine", {}) if "mine" in study.objective_names else {}
    return bool(study.voting.text_model) or mine.get("source") == "transcripts"
