"""Synthetic voices, and a device's loop in the test's own process."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import soundfile

from sottovoce.audio.frontend import SAMPLE_RATE
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.edge.folder import Folder
from sottovoce.edge.hub_client.model_store import ModelStore
from sottovoce.edge.inference import TICK_SECONDS
from sottovoce.edge.loop import Loop
from sottovoce.edge.model_selector import ModelSelector
from sottovoce.edge.sources import Sound, TickSource
from sottovoce.edge.store import DeviceStore
from sottovoce.runtime.bundle import load_bundle

NOON = 1_800_014_400.0  # 2027-01-15 12:00 UTC


@cache
def voice(agitation=0, take=0, person=0, seconds=TICK_SECONDS):
    """A synthetic voice. Person 0 is the wearer."""
    speaker = random_voice(np.random.default_rng(person), "male" if person == 0 else "female")
    return speak(speaker, State(agitation=agitation), seconds, np.random.default_rng([take, person]))


def calm(count):
    return [voice(0, 3 + number % 3) for number in range(count)]


def angry(count):
    return [voice(4, number % 3) for number in range(count)]


def wav(path, *parts):
    soundfile.write(path, np.concatenate(parts), SAMPLE_RATE, "FLOAT")
    return path


def store_models(state, *paths):
    """Store models as the link would, oldest first."""
    models, digests = ModelStore(state), [load_bundle(path).digest for path in paths]
    models.folder.mkdir(parents=True, exist_ok=True)
    for path, digest in zip(paths, digests, strict=True):
        if not models.path_of(digest).exists():
            models.path_of(digest).write_bytes(path.read_bytes())
    models.set_usable({digest: number for number, digest in enumerate(digests, 1)})
    return digests


@dataclass
class Fed(TickSource):
    """A live source that hears what the test hands it."""

    live: bool = True
    samples: object = None
    ticks: int = 0

    @property
    def seconds(self):
        return self.ticks * TICK_SECONDS

    def read(self, *, listening):
        self.ticks += 1
        return Sound(self.seconds - TICK_SECONDS, self.samples if listening else None)

    def close(self):
        pass


class Device:
    """A loop in this process, whose wall clock reads ``origin`` at its start."""

    def __init__(self, state, model=None, *, origin=NOON, keep_days=90, source=None, **rules):
        self.origin, self.log, self.source, folder = origin, [], source or Fed(), Folder(state)
        self.store = DeviceStore(
            folder,
            self.log.append,
            live=self.source.live,
            keep_days=keep_days,
            wall=lambda: self.origin + self.source.seconds,
            alone=True,
        )
        selector = ModelSelector(folder, model and load_bundle(model), self.log.append)
        self.loop = Loop(folder, self.source, selector, self.store, self.log.append, **rules)

    @property
    def health(self):
        return self.loop.health()

    def hears(self, sounds):
        ticks = []
        for self.source.samples in sounds:
            ticks.append(self.loop.step())
        return ticks

    def said(self, words):
        return sum(words in line for line in self.log)
