"""Each actor's pools of distinct ticks. Hearing is the slow part of a replay, so a tick is heard once."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import joblib
import numpy as np
import scenes
from scenes import Actor, Room, samples_of, talking

from sottovoce.audio.frontend import Floats
from sottovoce.edge.inference import TickSpeech, detect_speech
from sottovoce.edge.onboarding import RECORDINGS, encode_recording
from sottovoce.edge.speaker import Segment
from sottovoce.errors import UnusableAudioError
from sottovoce.runtime.bundle import Bundle
from sottovoce.runtime.scorer import Scorer

SEXES = ("same", "other")


@dataclass(frozen=True, eq=False)
class OwnSpeech:
    """The wearer's part of a tick."""

    embeddings: Floats
    modulation_db: float


@dataclass(eq=False)
class PooledTick:
    """A tick with speech, less its samples. It is encoded once for each choice of its segments."""

    speech: TickSpeech
    parts: dict[tuple[Segment, ...], OwnSpeech | None] = field(default_factory=dict)

    def encoded(self, own: tuple[Segment, ...], scorer: Scorer) -> OwnSpeech | None:
        """Encode the wearer's segments, or return ``None`` if they come to too little."""
        if own not in self.parts:
            kept = self.speech.only(own)
            if kept is None:
                self.parts[own] = None
            else:
                self.parts[own] = OwnSpeech(scorer.embed(kept.frames, kept.starts), kept.modulation_db)
        return self.parts[own]


Pools = dict[str, list[PooledTick | None]]


@dataclass(eq=False)
class Heard:
    """All that an actor's replays need. It serves every model that has the same encoder."""

    pools: Pools
    onboardings: dict[str, list[dict[str, Floats]]]  # by place: each recording's embeddings, by encoder


def partners(actor: Actor, actors: list[Actor]) -> list[Actor]:
    """Return the next actor of the same sex, and the next of the other."""
    after = actors[actors.index(actor) + 1 :] + actors
    return [next(one for one in after if (one.sex == actor.sex) == same) for same in (True, False)]


def heard(actor: Actor, others: Sequence[Actor], sounds: Path, model: Bundle, work: Path) -> Heard:
    """Return an actor's pools and onboardings, from ``work`` if they are there."""
    kept = work / "-".join([model.encoder_digest[:8], *(one.id for one in (actor, *others))])
    if not kept.exists():
        neutral = np.random.default_rng(actor.seed).permutation(np.array(actor.calm)).tolist()
        room = Room.drawn(np.random.default_rng(actor.seed))
        pools = _pools(replace(actor, calm=neutral[RECORDINGS:]), others, room, sounds, model)
        joblib.dump(Heard(pools, _onboardings(neutral[:RECORDINGS], room, model)), kept)
    return joblib.load(kept)


def _pools(actor: Actor, others: Sequence[Actor], room: Room, sounds: Path, model: Bundle) -> Pools:
    rng = np.random.default_rng([actor.seed, 1])
    own = {"calm": actor.calm, "angry": actor.angry}

    def far(tick: Floats) -> Floats:
        return scenes.in_noise(room.heard(tick, rng.uniform(1, 3), rng), scenes.sounds_of(sounds), rng)

    def broadcast(tick: Floats) -> Floats:
        return room.heard(scenes.by_microphone(tick, np.random.default_rng(actor.seed)), 1, rng)

    ticks = {
        **{name: islice(talking(clips, rng), 12) for name, clips in own.items()},
        **{f"far {name}": islice(map(far, talking(clips, rng)), 12) for name, clips in own.items()},
        "television": islice(map(broadcast, talking(actor.angry, rng)), 9),
        "is happy": islice(talking(actor.happy, rng), 9),
        "whispers": islice(talking(actor.calm, rng, scenes.whispered), 4),
        "laughs": islice(talking(actor.happy, rng, scenes.laughed), 4),
    }
    for sex, other in zip(SEXES, others, strict=True):
        for theirs, their_clips in (("calm", other.calm), ("angry", other.angry)):
            for name, clips in own.items():
                turns = [clip for pair in zip(clips, their_clips, strict=False) for clip in pair]
                start = 2 * rng.integers(len(turns) // 2 - 1)
                ticks[f"{name} and {sex} {theirs}"] = islice(talking(turns[start : start + 4], rng), 3)
    return {name: [_pooled(tick, model) for tick in pool] for name, pool in ticks.items()}


def _pooled(tick: Floats, model: Bundle) -> PooledTick | None:
    """Do the part of a tick that does not depend on earlier ones."""
    speech = detect_speech(tick, model.scorer.front_end)
    if speech is None:
        return None
    without_samples = replace(speech, samples=tick[:0].copy())
    vars(without_samples).update(segments=speech.segments, talk=speech.talk)
    return PooledTick(without_samples)


def _onboardings(clips: Sequence[Path], room: Room, model: Bundle) -> dict[str, list[dict[str, Floats]]]:
    """Onboard an actor at the studio's microphone, and a metre away in their room."""
    rng = np.random.default_rng(0)
    near = [samples_of(clip) for clip in clips]
    onboardings: dict[str, list[dict[str, Floats]]] = {"near": [], "room": []}
    for place, sounds in {"near": near, "room": [room.heard(sound, 1, rng) for sound in near]}.items():
        for sound in sounds:
            with suppress(UnusableAudioError):  # a clinic would record it again; here there is one fewer
                onboardings[place].append(encode_recording([sound], [model]).embeddings)
    return onboardings
