"""Review flags and the wearer check, on CREMA-D actors whom the model has never heard.

    python benchmarks/replays.py CREMA-D SOUNDS WORK [--folds 2 3 4]

The model is trained on folds 0 and 1. Each actor is onboarded from three neutral clips that no replay
uses. Hearing is the slow part, so each actor has pools of distinct ticks that are heard once, and a replay
strings them together through the loop's own pipeline. WORK keeps the model and the pools between runs.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import scenes
from scenes import ANGRY, CALM, HAPPY, Room, clips_of, samples_of, talking

from sottovoce.audio.frontend import Floats
from sottovoce.audio.vad import voiced_chunks
from sottovoce.corpora.cohort import Participant
from sottovoce.edge.flags import FlagDetector, FlagRules
from sottovoce.edge.inference import TICK_SECONDS, Inference, TickSpeech, enough_speech
from sottovoce.edge.model_selector import ActiveModel, load_model
from sottovoce.edge.onboarding import RECORDINGS, encode_recording, profile_of
from sottovoce.edge.pipeline import Pipeline
from sottovoce.edge.speaker import Segment, speaker_model
from sottovoce.edge.wearer import Drift, WearerProfile
from sottovoce.errors import UnusableAudioError
from sottovoce.runtime.bundle import Bundle
from sottovoce.runtime.scorer import Scorer

CALM_TICKS, ANGRY_TICKS = 120 * 60 // TICK_SECONDS, 45 * 60 // TICK_SECONDS
SPELLS_A_WEEK = 14  # of two hours, so four hours of talk a day
SEXES = ("same", "other")


@dataclass(frozen=True)
class Scene:
    """Each part draws evenly on some pools. A flag in ``calm`` is false, and ``angry`` should raise one."""

    calm: tuple[str, ...] = ()
    angry: tuple[str, ...] = ()
    before: tuple[str, ...] = ()  # ten minutes that come first
    onboarding: str = "near"


def beside(theirs: str) -> Scene:
    """Another voice talks half the time: a tick is the wearer's, theirs, or both in turn."""
    return Scene(*((own, theirs, f"{own} and {theirs}") for own in ("calm", "angry")))


SCENES = {
    "The wearer alone": Scene(("calm",), ("angry",)),
    "In noise and a room, onboarded there": Scene(("far calm",), ("far angry",), onboarding="room"),
    "In noise and a room, onboarded elsewhere": Scene(("far calm",), ("far angry",)),
    **{f"A calm voice half the time, {sex} sex": beside(f"{sex} calm") for sex in SEXES},
    **{f"An angry voice half the time, {sex} sex": beside(f"{sex} angry") for sex in SEXES},
    **{f"Angry television, wearer out, {sex} sex": Scene((f"{sex} television",)) for sex in SEXES},
    **{
        f"The same, as they leave, {sex} sex": Scene((f"{sex} television",), before=("calm",))
        for sex in SEXES
    },
    **{f"The wearer {does}": Scene((does,), before=("calm",)) for does in ("whispers", "laughs", "is happy")},
    "Angry, with no calm talk before": Scene((), ("angry",)),
    "Angry three ticks in four, else calm": Scene((), ("angry", "angry", "angry", "calm"), before=("calm",)),
}


@dataclass(frozen=True, eq=False)
class Pooled(TickSpeech):
    """Speech that is filtered and scored once for each choice of its segments."""

    results: dict[object, Any] = field(default_factory=dict, init=False)

    def only(self, own: tuple[Segment, ...]) -> TickSpeech | None:
        """Return what ``TickSpeech`` does."""
        if own not in self.results:
            self.results[own] = super().only(own)
        return self.results[own]

    def scored(self, scorer: Scorer, context: Floats | None = None) -> Inference | None:
        """Return what ``TickSpeech`` does. The default model has no fusion, so it needs no context."""
        if "scores" not in self.results:
            self.results["scores"] = super().scored(scorer)
        return self.results["scores"]


Pools = dict[str, list[TickSpeech | None]]


def split(person: Participant) -> tuple[list[Path], list[Path]]:
    """Return an actor's neutral clips: those for onboarding, and the rest."""
    clips = np.random.default_rng(int(person.id)).permutation(np.array(clips_of(person, CALM))).tolist()
    return clips[:RECORDINGS], clips[RECORDINGS:]


def room_of(person: Participant) -> Room:
    """Return an actor's own room."""
    return Room.drawn(np.random.default_rng(int(person.id)))


def pools_of(person: Participant, others: Sequence[Participant], sounds: Path, model: Bundle) -> dict:
    """Hear an actor's ticks, and those that they share with two others."""
    rng, room = np.random.default_rng([int(person.id), 1]), room_of(person)
    own = {"calm": split(person)[1], "angry": clips_of(person, ANGRY)}

    def far(tick: Floats) -> Floats:
        return scenes.in_noise(room.heard(tick, rng.uniform(1, 3), rng), scenes.sounds_of(sounds), rng)

    def broadcast(tick: Floats) -> Floats:
        return room.heard(scenes.by_microphone(tick, np.random.default_rng(int(person.id))), 1, rng)

    ticks = {
        **{name: islice(talking(clips, rng), 12) for name, clips in own.items()},
        **{f"far {name}": islice(map(far, talking(clips, rng)), 12) for name, clips in own.items()},
        "television": islice(map(broadcast, talking(own["angry"], rng)), 9),
        "is happy": islice(talking(clips_of(person, HAPPY), rng), 9),
        "whispers": islice(talking(own["calm"], rng, scenes.whispered), 4),
        "laughs": islice(talking(clips_of(person, HAPPY), rng, scenes.laughed), 4),
    }
    for sex, other in zip(SEXES, others, strict=True):
        for theirs, emotions in (("calm", CALM), ("angry", ANGRY)):
            for name, clips in own.items():
                turns = [
                    clip for pair in zip(clips, clips_of(other, emotions), strict=False) for clip in pair
                ]
                start = 2 * rng.integers(len(turns) // 2 - 1)
                ticks[f"{name} and {sex} {theirs}"] = islice(talking(turns[start : start + 4], rng), 3)
    return {name: [embedded(tick, model) for tick in pool] for name, pool in ticks.items()}


def embedded(tick: Floats, model: Bundle) -> tuple[TickSpeech, list[Segment]] | None:
    """Do the part of a tick that does not depend on earlier ones. The samples are not kept."""
    chunks = voiced_chunks(tick)
    if not enough_speech(chunks):
        return None
    speech = TickSpeech.of(tick, chunks, model.scorer.front_end)
    return replace(speech, samples=tick[:0].copy()), speech.segments


def pooled(speech: TickSpeech, segments: list[Segment]) -> Pooled:
    """Return stored speech, ready for the pipeline."""
    ready = Pooled(**vars(speech))
    vars(ready)["segments"] = segments
    return ready


def onboarded(person: Participant, model: Bundle) -> dict[str, ActiveModel]:
    """Onboard an actor at the studio's microphone, and a metre away in their room."""
    rng, near, active = np.random.default_rng(0), [samples_of(clip) for clip in split(person)[0]], {}
    for name, clips in {"near": near, "room": [room_of(person).heard(clip, 1, rng) for clip in near]}.items():
        takes = []
        for clip in clips:
            with suppress(UnusableAudioError):  # a clinic would record it again; here there is one fewer
                takes.append(encode_recording([clip], [model]).embeddings)
        wearer = WearerProfile.of(model.scorer, [take[model.encoder_digest] for take in takes])
        active[name] = ActiveModel(
            model, wearer, "", profile_of([take[speaker_model().digest] for take in takes])
        )
    return active


def partners(person: Participant, people: list[Participant]) -> list[Participant]:
    """Return the next actor of the same sex, and the next of the other."""
    after = people[people.index(person) + 1 :] + people
    return [next(one for one in after if (one.sex == person.sex) == same) for same in (True, False)]


def replayed(
    active: ActiveModel, pools: Pools, scene: Scene, rng: np.random.Generator
) -> tuple[int, float | None]:
    """Return the false flags in two calm hours, and the minutes of anger until a new flag, if one rose."""
    pipeline, raised, count = Pipeline(FlagDetector(FlagRules()), Drift()), defaultdict(list), 0
    pipeline.use(active)
    for part, length in {"before": 120, "calm": CALM_TICKS, "angry": ANGRY_TICKS}.items():
        names = getattr(scene, part)
        for number, (which, place) in enumerate(rng.random((length * bool(names), 2)).tolist(), 1):
            pool, was_up, count = pools[names[int(which * len(names))]], pipeline.detector.raised, count + 1
            if pipeline.process(count * TICK_SECONDS, pool[int(place * len(pool))]).flag and not was_up:
                raised[part].append(number * TICK_SECONDS / 60)
            if raised["angry"]:
                break
    return len(raised["before"] + raised["calm"]), next(iter(raised["angry"]), None)


def row(name: str, scene: Scene, outcomes: list[tuple[int, float | None]]) -> str:
    """Return one line of the table."""
    false, minutes = np.array([one[0] for one in outcomes]), [one[1] for one in outcomes if one[1]]
    cells = [
        f"{len(minutes) / len(outcomes):.0%}" * bool(scene.angry),
        f"{np.mean(false > 0):.0%}" * bool(scene.calm),
        f"{false.mean() * SPELLS_A_WEEK:.1f}" * bool(scene.calm),
        f"{np.median(minutes):.0f}" if minutes else "",
    ]
    return f"| {name} | {' | '.join(cells)} |"


def trials_of(people: list[Participant], model: Bundle, sounds: Path, work: Path) -> list[tuple[dict, Pools]]:
    """Return each actor's onboardings, and the pools that their replays draw on."""
    pools = {}
    for person in people:
        others = partners(person, people)
        kept = work / "-".join([speaker_model().digest[:8], *(one.id for one in (person, *others))])
        if not kept.exists():
            joblib.dump(pools_of(person, others, sounds, model), kept)
        pools[person.id] = {
            name: [one and pooled(*one) for one in pool] for name, pool in joblib.load(kept).items()
        }
    return [
        (
            onboarded(person, model),
            pools[person.id]
            | {
                f"{sex} {name}": pool
                for sex, other in zip(SEXES, partners(person, people), strict=True)
                for name, pool in pools[other.id].items()
            },
        )
        for person in people
    ]


def main() -> None:
    """Measure, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("corpus", "sounds", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--folds", type=int, nargs="+", default=[2, 3, 4])
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    folds, rng = scenes.folds_of(options.corpus), np.random.default_rng(0)
    model = load_model(scenes.model_on(scenes.TRAINING_FOLDS, folds, options.work))
    people = [person for fold in options.folds for person in folds[fold]]
    trials = trials_of(people, model, options.sounds, options.work)
    print(
        f"{len(people)} actors.\n\n| Replay | Flagged | False | False flags a wearer-week | Minutes to flag |"
    )
    for name, scene in SCENES.items():
        outcomes = [replayed(active[scene.onboarding], pools, scene, rng) for active, pools in trials]
        print(row(name, scene, outcomes), flush=True)


if __name__ == "__main__":
    main()
