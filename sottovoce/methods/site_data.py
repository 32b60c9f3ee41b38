"""A site's people, ready for every release of one study. Nothing here is noised, so none may leave."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import Floats
from sottovoce.corpora.cohort import Participant
from sottovoce.corpora.speech import Speaker
from sottovoce.errors import SottovoceError
from sottovoce.methods.build import build_learners
from sottovoce.methods.disk_cache import DiskCache
from sottovoce.methods.ensemble import Ensemble
from sottovoce.methods.site_gradients import SiteGradients, frozen_encoder_key
from sottovoce.methods.window_samples import PersonWindows, speech_windows, text_windows
from sottovoce.models.inputs import study_input
from sottovoce.models.inputs.mel import EncodedMel
from sottovoce.privacy.budget import Group
from sottovoce.protocol.messages import SiteCard
from sottovoce.runtime.scorer import Scorer
from sottovoce.study.schema import Study
from sottovoce.tuning import trim_heap

_PEOPLE_BETWEEN_TRIMS = 100


@dataclass(frozen=True, kw_only=True, eq=False)
class PreparedPerson:
    """One privacy unit. A held-out person is only scored, and so has no windows.

    Args:
        aliases: The names under which the ledger may record their withdrawal.
    """

    speaker: Speaker
    group: Group
    aliases: Collection[str] = ()
    speech: PersonWindows | None = None
    text: PersonWindows | None = None

    @property
    def participant(self) -> Participant:
        """Their id, labels and attributes."""
        return self.speaker.participant

    def labels(self, task: str) -> list[float | None]:
        """Return each recording's label."""
        return [recording.label(task) for recording in self.participant.recordings]

    def embeddings(self) -> Floats:
        """Return the frozen encoder's output for each of a training person's windows."""
        if self.speech is None:
            raise ValueError("A held-out person has no windows.")
        return self.speech.all_embeddings()


# By what they were read with and by person: what they were prepared for, and their windows.
KeptWindows = dict[tuple[str, Participant], tuple[frozenset[str], PersonWindows]]


class Preparer:
    """Does all the work on a person that no request changes, such as running a frozen encoder.

    Args:
        tasks: Those that the site trains. Another site's task has a head in the same model, so its labels
            are removed here, or they would reach the gradient.
        kept: For a simulation that runs several studies: a frozen encoder's windows are put here, and taken
            from here by any later study that needs no more of them.
    """

    def __init__(
        self,
        study: Study,
        tasks: Sequence[str],
        cache: FeatureCache,
        device: str = "cpu",
        kept: KeptWindows | None = None,
    ) -> None:
        self._study = study
        self._cache = cache
        self._device = device
        self._hidden_labels = dict.fromkeys(task for task in study.task_names if task not in tasks)
        self._learners = build_learners(study, study.task_names)
        self._learners[0].model.encoder.to(device)
        self._model_input = study_input(study)
        self._disk_cache = DiskCache(cache.root)
        self._encoded_people = 0
        self._kept = kept if study.has_frozen_encoder else None
        model = study.model
        encoder = (model.backbone, model.weights, model.pretrained, model.layer)
        self._read_with = repr((study.front_end, encoder, study.data_spec(), study.rooms))
        terms = self._learners[0].terms
        self._needs = frozenset(repr((name, term.preparation())) for name, term in terms.items())

    def prepared(self, speaker: Speaker, group: Group, aliases: Collection[str] = ()) -> PreparedPerson:
        """Return one person, ready for any request."""
        person = speaker.participant
        recordings = tuple(recording.with_labels(self._hidden_labels) for recording in person.recordings)
        speaker = replace(speaker, participant=replace(person, recordings=recordings))
        if group is Group.HELD_OUT:
            return PreparedPerson(speaker=speaker, group=group, aliases=aliases)
        study = self._study
        speech = self._kept_or_new_windows(speaker)
        text = None
        if study.voting.text_model:
            text = text_windows(speaker.participant, self._learners[-1], study.voting.text_model, self._cache)
        return PreparedPerson(speaker=speaker, group=group, aliases=aliases, speech=speech, text=text)

    def _kept_or_new_windows(self, speaker: Speaker) -> PersonWindows:
        if self._kept is None:
            return self._new_windows(speaker)
        key = (self._read_with, speaker.participant)
        if key not in self._kept or not self._needs <= self._kept[key][0]:
            self._kept[key] = (self._needs, self._new_windows(speaker))
        return self._kept[key][1]

    def _new_windows(self, speaker: Speaker) -> PersonWindows:
        study = self._study
        learner = self._learners[0]
        speech = speech_windows(
            speaker, learner, self._model_input, study.front_end.frames, self._cache, study.rooms
        )
        if study.has_frozen_encoder:
            key = frozen_encoder_key(study, 0, {})
            speech.encode(learner.model.encoder, self._disk_cache, self._device, key=key)
            self._encoded_people += 1
            if self._encoded_people % _PEOPLE_BETWEEN_TRIMS == 0:
                trim_heap()
        return speech


class SiteData:
    """What a site's half of each release works on, for a model with heads for ``tasks``.

    Args:
        shared_batches: Pack people densely in batches. That is unsafe against crafted weights, so it is only
            for a simulation, whose coordinator is the user's own.
    """

    def __init__(
        self,
        study: Study,
        tasks: Sequence[str],
        card: SiteCard,
        people: Sequence[PreparedPerson],
        cache: FeatureCache,
        *,
        shared_batches: bool = False,
        device: str = "cpu",
    ) -> None:
        ids = [person.participant.id for person in people]
        if len(set(ids)) < len(ids):
            raise SottovoceError(
                "One participant is listed twice at a site, and would be protected less than is claimed. "
                "Put all of their recordings under one entry."
            )
        self.card = card
        self.model = Ensemble(study, tasks)
        self.gradients = SiteGradients(study, tasks, card, cache, device, shared_batches=shared_batches)
        self._people = list(people)
        self._cache = cache
        self._model_input = study_input(study)

    def people_in(self, groups: Collection[Group], withdrawn: frozenset[str]) -> list[PreparedPerson]:
        """Return the people of these groups, after forgetting everyone who has withdrawn."""
        self._people = [person for person in self._people if withdrawn.isdisjoint(person.aliases)]
        return [person for person in self._people if person.group in groups]

    @np.errstate(all="ignore")  # a score that is not finite is left out later
    def scores(self, scorer: Scorer, person: PreparedPerson) -> list[dict[str, float]]:
        """Return each task's score for each of one person's recordings."""
        scores = []
        for recording, entry in zip(person.participant.recordings, person.speaker.entries, strict=True):
            embeddings = None
            if isinstance(self._model_input, EncodedMel):
                embeddings = np.stack(
                    [self._model_input.embeddings(entry, self._cache)] * len(scorer.members)
                )
            frames = self._model_input.frames(recording.source, entry, self._cache)
            scores.append(scorer.score(frames, entry.load().voiced, embeddings).scores)
        return scores
