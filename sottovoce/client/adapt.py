"""A site's own model: a federated one, adapted to its people and its microphone. It never leaves the site."""

import math
from dataclasses import replace
from pathlib import Path

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.folder import SiteFolder
from sottovoce.client.people import place_people
from sottovoce.client.withdrawal import without_withdrawn
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import pass_on_warnings, with_speech
from sottovoce.errors import SottovoceError
from sottovoce.evaluation.adaptation import FEWEST_TO_ADAPT, adapted_scorer
from sottovoce.evaluation.dataset import Dataset
from sottovoce.evaluation.evaluate import data_spec
from sottovoce.models.loading import bundle_input, open_model
from sottovoce.progress import Progress
from sottovoce.runtime.bundle import bundle_bytes, unpack

_NO_GUARANTEE = (
    "Adapted to one site's people without noise: no DP guarantee. "
    "It can reveal them, so it must stay at that site."
)


def adapt_model(
    model: Path,
    corpus: Path,
    *,
    labels: Path | None,
    dictionary: Path | None,
    target: str,
    site: SiteFolder | None,
    training_only: bool,
    progress: Progress,
) -> tuple[bytes, list[str]]:
    """Return the adapted bundle, and what to tell the operator.

    Nobody who has withdrawn from ``site``, or from any other site of this machine, is used. With
    ``training_only``, neither are that site's held-out people.
    """
    bundle = open_model(model)
    cache = FeatureCache()
    cohort = read_corpus(corpus, spec=data_spec(bundle, labels), needed=(), dictionary=dictionary)
    if site:
        placement = place_people(site, cohort)
        people = placement.training if training_only else [*placement.training, *placement.held_out]
        cohort = replace(cohort, participants=tuple(people))
    (cohort,) = without_withdrawn([cohort], progress, by_id=site is None)
    pass_on_warnings([cohort], progress)
    speakers = list(with_speech([cohort], bundle.scorer.front_end, cache, progress)[1].values())
    model_input = bundle_input(bundle)
    model_input.prepare(speakers, cache, progress)
    dataset = Dataset({"": speakers}, cohort.spec, bundle.scorer.front_end, model_input, cache, progress)
    scorer, penalties = adapted_scorer(bundle.scorer, dataset, dataset.everyone, target)
    if not penalties:
        columns = " or ".join(task.column for task in scorer.settings.task_list)
        raise SottovoceError(
            f"{corpus}: nothing can be fitted. It takes {FEWEST_TO_ADAPT} people or more with speech "
            f"and a label under {columns}, and the labels must differ."
        )
    with model.open("rb") as file:
        stored = unpack(file, str(model)).members
    members = [
        replace(old, tensors=new.heads.stored) for old, new in zip(stored, scorer.members, strict=True)
    ]
    privacy: dict[str, object] = {"guarantee": False, "epsilon": None, "summary": _NO_GUARANTEE, "sites": []}
    about = bundle.about | {
        "adapted_from": bundle.digest,
        "synthetic": bundle.about.get("synthetic") or cohort.synthetic,
    }
    data = bundle_bytes(
        members, scorer.front_end, scorer.settings, privacy=privacy, about=about, pretrained=bundle.pretrained
    )
    return data, [
        *(f"{task}: {_outcome(penalties.get(task))}" for task in scorer.settings.tasks),
        _NO_GUARANTEE,
    ]


def _outcome(penalty: float | None) -> str:
    if penalty is None:
        return "left as it was, for want of labels."
    if math.isinf(penalty):
        return "calibrated again. Cross-validation found no gain in changing its direction."
    return f"fitted again, with a penalty of {penalty:g} towards the federated model."
