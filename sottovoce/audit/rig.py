"""What the checks share: synthetic people, throwaway sites, and a coordinator's view of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from sottovoce.audio.cache import CacheEntry, FeatureCache
from sottovoce.client.app import client_app
from sottovoce.client.folder import SiteFolder
from sottovoce.client.prepare import People, site_of
from sottovoce.client.site import Site
from sottovoce.corpora.cohort import Participant
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import Speaker, find_speech
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.errors import SottovoceError
from sottovoce.methods.build import build_learner
from sottovoce.methods.ensemble import Ensemble
from sottovoce.progress import SILENT
from sottovoce.protocol.messages import (
    CONSTANTS,
    PACKED,
    Arrays,
    SiteCard,
    of_member,
    packed,
    unpacked,
)
from sottovoce.simulations.local_engine import InProcessGrid
from sottovoce.simulations.training import MakeSite, throwaway_sites
from sottovoce.strategies.plan import in_running_order, plan_of
from sottovoce.strategies.releases.base import Phase, PrivateRelease, RunState
from sottovoce.study.schema import Study
from sottovoce.tasks import BUILT_IN

# The chance that one statistical test fails sound code. A study of 20 stages makes under 100 of them.
FALSE_ALARM = 1e-9
DECLARED_SIZE = 7  # never the true size, so that dividing by the true one shows
_PEOPLE = 4
_CLIPS = 1000
_NUDGE = 0.05


@dataclass(frozen=True)
class Check:
    """One finding."""

    name: str
    passed: bool
    detail: str


class NoReplyError(SottovoceError):
    """A site refused a request that it should have answered."""


class Probe:
    """One site as a coordinator sees it, through Flower's messages."""

    def __init__(self, study: Study, site: Site) -> None:
        self.study, self.site = study, site
        self._grid = InProcessGrid(client_app(lambda _: site), 1)

    def send(self, kind: str, weights: Arrays | None = None, **constants: Any) -> Message:
        """Return the whole reply to one message."""
        record = ConfigRecord({"study": self.study.digest(), PACKED: packed(weights or {}), **constants})
        message = Message(RecordDict({CONSTANTS: record}), self._grid.get_node_ids()[0], kind)
        return self._grid.send_and_receive([message])[0]

    def train(self, weights: Arrays, number: int, stage_run: int = 0) -> Arrays:
        """Return the arrays of one round of training."""
        return arrays_of(self.send(MessageType.TRAIN, weights, part=stage_run, round=number))

    def ask_release(self, name: str, weights: Arrays) -> Message:
        """Return the whole reply to a release's first round, where every member has these weights."""
        part = next(part for part in plan_of(self.study) if part.release.name == name)
        state = RunState()
        for member in range(self.study.voting.seeds):
            state.weights |= of_member(member, weights)
        inputs = part.release.inputs(Ensemble(self.study, self.study.task_names), state)
        return self.send(MessageType.TRAIN, inputs, part=part.number, round=0)

    def release(self, name: str, weights: Arrays) -> Arrays:
        """Return that reply's arrays."""
        return arrays_of(self.ask_release(name, weights))

    def charges(self) -> int:
        """Return how many releases the site's ledger holds."""
        return self.site.folder.ledger.state().charges.total()


@dataclass(frozen=True, kw_only=True)
class Rig:
    """A few ordinary people, and some who are as unusual as a cohort could hold."""

    ordinary: Sequence[Speaker]
    extremes: dict[str, Speaker]
    cache: FeatureCache
    make: MakeSite
    scratch: Path

    def probe(
        self, study: Study, people: Sequence[Speaker], *, held_out: bool = False, name: str = "a"
    ) -> Probe:
        """Return a new site with an empty ledger."""
        held = People(
            training=() if held_out else people, held_out=people if held_out else (), cache=self.cache
        )
        return Probe(
            study,
            self.make(
                study, study.task_names, SiteCard(name=name, size=DECLARED_SIZE, tasks=study.task_names), held
            ),
        )

    def restarted(self, probe: Probe, people: Sequence[Speaker]) -> Probe:
        """Return the same site, rebuilt from its folder, computing as a real site does."""
        old, study = probe.site.folder, probe.study
        folder, held = SiteFolder(old.path, old.ledger.mark.folder), People(training=people, cache=self.cache)
        return Probe(study, site_of(study, study.task_names, held, folder))


@contextmanager
def open_rig(study: Study) -> Iterator[Rig]:
    """Yield a rig for this study's front end. It uses neither the user's cache nor any real ledger."""
    with TemporaryDirectory(prefix="sottovoce-audit-") as scratch, throwaway_sites() as make:
        cache = FeatureCache(Path(scratch) / "cache")
        cohort = read_corpus(write_small_cohort(Path(scratch) / "synthetic", people=_PEOPLE))
        people = [_labelled(person, index, study) for index, person in enumerate(cohort.participants)]
        (*ordinary, odd), _ = find_speech(people, study.front_end.frames, cache, SILENT)
        yield Rig(
            ordinary=ordinary,
            extremes=_extremes(odd, study.task_names[0], Path(scratch)),
            cache=cache,
            make=make,
            scratch=Path(scratch),
        )


def varied(study: Study, *, privacy: dict[str, Any] | None = None, **changes: Any) -> Study:
    """Return a study with some settings changed."""
    return study.model_copy(update={"privacy": study.privacy.model_copy(update=privacy), **changes})


def nudged_weights(study: Study, stage_run: int = 0) -> Arrays:
    """Return weights near the start. At the start itself some are zero, and hide the terms behind them."""
    member = study.stage_runs()[stage_run].member
    rng = np.random.default_rng(0)
    learner = build_learner(study, study.task_names, member)
    weights = learner.arrays(study.stages_of(member), centred=bool(study.privacy.centring))
    return {
        name: np.asarray(value + rng.normal(0, _NUDGE, value.shape), np.float32)
        for name, value in weights.items()
    }


def other_releases(study: Study) -> list[PrivateRelease]:
    """Return all that a site releases beside gradients."""
    releases = (part.release for part in in_running_order(plan_of(study)))
    return [release for release in releases if release.phase is not Phase.TRAINING]


def flat(arrays: Arrays) -> np.ndarray:
    """Return a reply as one vector."""
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays)]).astype(np.float64)


def repeated(speaker: Speaker, name: str, clips: int, **labels: Any) -> Speaker:
    """Return a new participant with this many of a speaker's recordings."""
    picks = [clip % len(speaker.entries) for clip in range(clips)]
    recordings = tuple(speaker.participant.recordings[pick].with_labels(labels) for pick in picks)
    person = replace(speaker.participant, id=name, recordings=recordings)
    return Speaker(person, tuple(speaker.entries[pick] for pick in picks))


def _labelled(person: Participant, index: int, study: Study) -> Participant:
    """Give a synthetic person some value for each of the study's own tasks and attributes."""
    spec = study.data_spec()
    labels = {task.name: task.from_share(index % 2) for task in spec.tasks if task.name not in BUILT_IN}
    recordings = tuple(recording.with_labels(labels) for recording in person.recordings)
    return replace(
        person, recordings=recordings, attributes=tuple((one.name, index % 2) for one in spec.attributes)
    )


def _extremes(speaker: Speaker, task: str, scratch: Path) -> dict[str, Speaker]:
    huge = repeated(speaker, "huge", 2, **{task: 1e9})
    broken = repeated(speaker, "not-a-number", 2, **{task: np.inf})
    return {
        "huge values": _scaled(huge, 1e6, scratch),
        "NaN": _scaled(broken, np.nan, scratch),
        f"{_CLIPS:,} clips": repeated(speaker, "prolific", _CLIPS),
    }


def _scaled(speaker: Speaker, factor: float, scratch: Path) -> Speaker:
    entries = []
    for index, entry in enumerate(speaker.entries):
        features = entry.load()
        entries.append(
            CacheEntry(entry.key, scratch / "features" / speaker.participant.id / f"{index}.arrays")
        )
        entries[-1].store(replace(features, frames=features.frames * np.float32(factor)))
    return replace(speaker, entries=tuple(entries))


def arrays_of(reply: Message) -> Arrays:
    """Return what a reply holds, unless it is a refusal."""
    if reply.has_error():
        raise NoReplyError(f"The site gave no reply ({reply.error.reason}).")
    return unpacked(reply.content.config_records[CONSTANTS][PACKED])
