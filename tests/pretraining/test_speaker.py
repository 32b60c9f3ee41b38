from types import SimpleNamespace

import numpy as np

from sottovoce.pretraining.raised_voices import whitening
from sottovoce.pretraining.speaker import WIDTH, PublicSegment, fitted


def test_the_projection_keeps_what_tells_speakers_apart_and_drops_what_a_room_changes():
    rng = np.random.default_rng(0)
    voice, room = 0, 1
    segments = []
    for speaker in range(40):
        own = 3 * rng.normal()
        for _ in range(4):
            ways = rng.normal(0, 0.3, (4, WIDTH))
            ways[:, voice] += own
            ways[:, room] += 3 * rng.normal(size=4)
            segments.append(PublicSegment(0, str(speaker), "female", "", ways))
    strongest = fitted(segments)["projection"][:, -1]
    assert np.abs(strongest).argmax() == voice
    assert abs(strongest[room]) < 0.05 * abs(strongest[voice])


def test_the_adaptation_shrinks_only_the_direction_in_which_anger_moves_a_voice():
    axes = np.eye(8)
    segments = []
    for speaker in range(1, 8):
        for emotion, voice in (("neutral", axes[speaker]), ("anger", axes[speaker] + 0.5 * axes[0])):
            segments.append(PublicSegment(0, str(speaker), "female", emotion, voice[None]))
    scales = whitening(segments, SimpleNamespace(projected=lambda ways: ways)).diagonal()
    assert scales[0] < 0.5 and scales[1:].min() > 0.95
