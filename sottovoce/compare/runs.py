"""One variant, trained without one fold and measured on it."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.sources import Source
from sottovoce.compare.baselines import Baselines
from sottovoce.compare.columns import attacks_for, leakage_columns
from sottovoce.compare.file import Settings, Variant
from sottovoce.compare.matching import encoder_of, front_end_of
from sottovoce.corpora.speech import Speaker
from sottovoce.errors import SottovoceError
from sottovoce.evaluation.bootstrap import Bootstrap
from sottovoce.evaluation.dataset import Dataset, Outputs
from sottovoce.evaluation.estimates import Estimate
from sottovoce.evaluation.leakage.attacks import Target, attack
from sottovoce.evaluation.leakage.views import OBSERVATIONS
from sottovoce.evaluation.measurable import Sample
from sottovoce.evaluation.metadata import BySite, Split, each_recording
from sottovoce.methods.site_data import KeptWindows
from sottovoce.models.export import device_scorer
from sottovoce.models.inputs import study_input
from sottovoce.models.quantize import rounded_state
from sottovoce.models.voice import VoiceModel
from sottovoce.progress import Progress
from sottovoce.simulations.partition import Enrolled, pooled, shuffled
from sottovoce.simulations.training import train
from sottovoce.study.schema import Study

_EXPORTED_BITS = 4

Fold = frozenset[tuple[str, Source]]  # the id and the source of each recording that is tested


class Runner:
    """The corpora under one front end, encoder and partition. Variants that agree on these share one."""

    def __init__(
        self, study: Study, sites: Sequence[Enrolled], settings: Settings, task: str, progress: Progress
    ) -> None:
        self._study = study
        self._sites = sites
        self._settings = settings
        self._task = task
        self._progress = progress
        self._cache = FeatureCache()
        everyone = in_order(sites)
        self._listed = list(each_recording(everyone))
        spec = replace(study.data_spec(), groupings=())  # a comparison gives no results by group
        self._dataset = Dataset(
            everyone, spec, study.front_end.frames, study_input(study), self._cache, progress
        )
        self._baselines = Baselines(study, self._dataset, task)
        self._kept: KeptWindows = {}
        self._attacks: list[str] | None = None
        self._observations: Sequence[str] = OBSERVATIONS
        if settings.attacks == "shown":
            self._attacks, self._observations = attacks_for(
                settings.columns, self._dataset.metadata.attributes
            )

    def identity(self, variant: Variant, fold: Fold) -> str:
        """Return all that decides a run's figures, but for its noise."""
        if variant.study:
            study = variant.study.model_copy(update={"name": "any"}).digest()
        else:
            study = ascii(front_end_of(self._study) | encoder_of(self._study))
        entry = variant.entry.model_dump(exclude={"name", "against", "set", "without"})
        tested = self._split(fold).unseen.tolist()
        settings = self._settings
        measured = (self._task, settings.transformer, self._attacks, self._observations)
        return f"{self._data_digest} {tested} {study} {entry} {measured} {settings.labelled}"

    def sample(self, fold: Fold) -> Sample:
        """Return how many people the figures on these recordings rest on."""
        return Bootstrap(self._task, self._dataset.metadata.take(self._split(fold).unseen)).sample

    def run(self, variant: Variant, fold: Fold) -> dict[str, Estimate]:
        """Return each figure that can be measured on this fold."""
        metadata, split = self._dataset.metadata, self._split(fold)
        labels = metadata.labels[self._task]
        if len(np.unique(labels[split.known][np.isfinite(labels[split.known])])) < 2:
            raise SottovoceError(
                f"One fold leaves the training people with a single {self._task} label, so nothing can be "
                "learnt. Give a corpus with more labelled people, or another --task."
            )
        if not len(split.unseen):
            return {}
        target = self._target(variant, fold, split)
        figures: dict[str, Estimate] = {}
        if (bootstrap := Bootstrap(self._task, metadata.take(split.unseen))).cases.rows:
            scores, threshold = target.outputs.scores[self._task], target.outputs.thresholds.get(self._task)
            figures |= bootstrap.resampled(scores[split.unseen], threshold)
        if self._settings.split != "visits":  # there the attackers would know every speaker already
            leakage = attack(
                target,
                useful=True,
                beside={},
                transformer=self._settings.transformer,
                only=self._attacks,
                observations=self._observations,
            )
            figures |= leakage_columns(leakage)
        return figures

    @cached_property
    def _data_digest(self) -> str:
        spec = self._study.data_spec()
        sites = [sorted(speaker.participant.id for speaker in site.training) for site in self._sites]
        recordings = []
        for person, recording, entry in self._listed:
            labels = [recording.label(task.name) for task in spec.tasks]
            about = (person.id, person.sex, person.age, person.attributes)
            recordings.append((entry.key, about, recording.session, labels, recording.transcript))
        return hashlib.sha256(ascii((spec, sites, recordings)).encode()).hexdigest()

    def _split(self, fold: Fold) -> Split:
        tested = np.array([(person.id, recording.source) in fold for person, recording, _ in self._listed])
        return Split(np.flatnonzero(~tested), np.flatnonzero(tested))

    def _target(self, variant: Variant, fold: Fold, split: Split) -> Target:
        dataset, study = self._dataset, variant.study
        if study is None:
            outputs = self._baselines.outputs(variant.entry, split.known)
            return Target(
                metadata=dataset.metadata, outputs=outputs, split=split, embeddings=self._baselines.embeddings
            )
        sites = training_sites(study, self._sites, fold)
        if self._settings.labelled < 1:
            sites = with_fewer_labels(study, sites, self._settings.labelled)
        if variant.entry.pooled:
            study, sites = study.with_privacy(aggregation="local"), [pooled(study, sites)]
        trained, _ = train(study, sites, self._cache, self._progress, kept=self._kept)
        scorer = device_scorer(study, trained.speech)
        outputs = dataset.outputs(scorer, dataset.everyone)
        embeddings = dataset.embeddings(scorer.members[0].encode, dataset.everyone)
        if study.model.state_bits > _EXPORTED_BITS:
            outputs = _at_full_width(outputs, trained.speech[0], embeddings)
        return Target(metadata=dataset.metadata, outputs=outputs, split=split, embeddings=embeddings)


def in_order(sites: Sequence[Enrolled]) -> BySite:
    """Return everyone in an order that no partition changes, so that all rows resample the same people."""
    speakers = [speaker for site in sites for speaker in site.training]
    speakers.sort(key=lambda speaker: (speaker.participant.id, speaker.participant.recordings[0].name))
    by_real_site = defaultdict(list)
    for speaker in speakers:
        by_real_site[speaker.participant.site or ""].append(speaker)
    return by_real_site


@torch.no_grad()
def _at_full_width(outputs: Outputs, model: VoiceModel, embeddings: Sequence[np.ndarray]) -> Outputs:
    """A device rounds any state to INT4 before it shows it, which would hide what a wider one holds."""
    states = (
        model.state_of(model.adapter(torch.from_numpy(windows)), torch.arange(len(windows)) > 0)
        for windows in embeddings
    )
    return replace(
        outputs, codes=[rounded_state(state, model.settings.state_bits).numpy() for state in states]
    )


def training_sites(study: Study, sites: Sequence[Enrolled], fold: Fold) -> list[Enrolled]:
    """Return the sites without the fold's recordings. A site with nobody left takes no part."""
    left = [(site, [kept for one in site.training if (kept := _less(one, fold)).entries]) for site in sites]
    return [replace(site, training=rest, held_out=[]) for site, rest in left if rest]


def with_fewer_labels(study: Study, sites: Sequence[Enrolled], share: float) -> list[Enrolled]:
    """Return the sites with the labels of only a share of their people, the same ones in every row."""
    people = [speaker.participant for site in sites for speaker in site.training]
    labelled = set(shuffled(people, "labels", study)[: math.ceil(share * len(people))])
    no_labels = dict.fromkeys(study.task_names)

    def as_given(speaker: Speaker) -> Speaker:
        person = speaker.participant
        if person in labelled:
            return speaker
        recordings = tuple(recording.with_labels(no_labels) for recording in person.recordings)
        return replace(speaker, participant=replace(person, recordings=recordings))

    return [replace(site, training=list(map(as_given, site.training))) for site in sites]


def _less(speaker: Speaker, fold: Fold) -> Speaker:
    person = speaker.participant
    kept = [at for at, recording in enumerate(person.recordings) if (person.id, recording.source) not in fold]
    recordings = tuple(person.recordings[at] for at in kept)
    return Speaker(replace(person, recordings=recordings), tuple(speaker.entries[at] for at in kept))
