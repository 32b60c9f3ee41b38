"""Which channels of a recording hold the voice.

Channels are counted from 1, and on through a file's audio tracks: after a stereo track, the next begins at 3.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from sottovoce.audio.frontend import Floats
from sottovoce.errors import SottovoceError, UnusableAudioError

Channel = int | Literal["mix"] | None  # one channel; the first track's mean; or wherever the voice is

OPPOSITE_PHASE = "its channels are in opposite phase, so one was turned over before they were mixed."
ONE_SIDED = "only some of its channels hold the voice, so the rest were left out."
SEVERAL_VOICES = "its channels hold different voices"

_NAMES: dict[str, Channel] = {"": None, "left": 1, "l": 1, "right": 2, "r": 2, "mix": "mix"}
_FRAMES_A_SECOND = 10
_STEADY_DB = 6  # a channel whose level moves less than this holds hiss, hum or nothing
_DEAD_DB = 20  # where all are steady, as in a held vowel, one this far under the loudest is dead
_EMPTY_DB = 85
_ACTIVE_DB = 15
_APART_DB = 18  # the balance between two microphones on one voice swings less than this
_OPPOSED = -0.5


def parse_channel(text: str) -> Channel:
    """Read a channel as a user gives it: a number from 1, ``left``, ``right``, ``mix``, or blank."""
    name = text.strip().lower().removesuffix(".0")
    if name in _NAMES:
        return _NAMES[name]
    if name.isdecimal() and len(name) < 3 and int(name):
        return int(name)
    raise SottovoceError(
        f"{text[:20]!r} is not a channel. Give left, right, mix, or a number from 1 (the left)."
    )


@dataclass(frozen=True)
class Mix:
    """The mean of some channels of one track, each with a sign of 1 or -1; 0 leaves one out."""

    track: int
    signs: tuple[int, ...]

    def of(self, block: Floats) -> Floats:
        """Turn (samples, channels) into (samples,)."""
        first, *rest = (
            column * np.float32(sign) for column, sign in zip(block.T, self.signs, strict=True) if sign
        )
        return sum(rest, first) / np.float32(1 + len(rest))


@dataclass(frozen=True)
class Levels:
    """What one pass over a track shows."""

    decibels: NDArray[np.float64]  # (channels, tenths of a second)
    covariance: NDArray[np.float64]  # (channels, channels)


def levels(blocks: Iterable[Floats], rate: int, channels: int) -> Levels:
    """Measure blocks of (samples, channels)."""
    size, rest = rate // _FRAMES_A_SECOND, np.empty((channels, 0), np.float32)
    powers, covariance = [np.zeros((channels, 1), np.float32)[:, :0]], np.zeros((channels, channels))
    for block in blocks:
        rest = np.concatenate(
            [rest, block.T], axis=1, out=np.empty((channels, rest.shape[1] + len(block)), "f")
        )
        frames, rest = np.split(rest, [rest.shape[1] // size * size], axis=1)
        frames = frames.reshape(channels, -1, size)
        frames = frames - frames.mean(axis=2, keepdims=True)
        powers.append(np.einsum("cfs,cfs->cf", frames, frames) / size)
        covariance += np.einsum("cfs,dfs->cd", frames, frames)
    return Levels(10 * np.log10(np.concatenate(powers, axis=1, dtype=np.float64) + 1e-20), covariance)


def chosen(channel: Channel, counts: Sequence[int]) -> Mix:
    """Return the channel that a user named, given how many each track has."""
    if not isinstance(channel, int):
        return Mix(0, (1,) * counts[0])
    places = [(track, column) for track, count in enumerate(counts) for column in range(count)]
    if not 1 <= channel <= len(places):
        raise UnusableAudioError(f"it has no channel {channel}: the last is {len(places)}. Check the number.")
    track, column = places[channel - 1]
    return Mix(track, tuple(int(other == column) for other in range(counts[track])))


def find_voice(tracks: Sequence[Levels], has_speech: Callable[[int], bool], notes: set[str]) -> Mix:
    """Return the mix that holds the one voice, or refuse if channels hold different ones.

    ``has_speech`` is asked about a channel, by number, only where levels leave doubt.
    """
    places = [(n, column) for n, track in enumerate(tracks) for column in range(len(track.decibels))]
    if not (length := max(track.decibels.shape[1] for track in tracks)):
        return chosen("mix", [len(tracks[0].decibels)])
    rows = [np.pad(row, (0, length - len(row)), constant_values=-200) for t in tracks for row in t.decibels]
    decibels = np.maximum(rows, np.max(rows) - 120)
    loud = np.sort(decibels, axis=1)[:, -min(3, length)]
    # The ends are left out: a steady hiss may fade in, or start a little late.
    quiet = np.percentile(decibels[:, 2:-2] if length > 10 else decibels, 5, axis=1)
    live = np.flatnonzero(loud - quiet > _STEADY_DB).tolist()
    steady = [n for n in np.flatnonzero(loud > loud.max() - _DEAD_DB).tolist() if n not in live]
    speaking = live
    if doubt := not live or loud[live].max() < loud.max() - _DEAD_DB:
        live = sorted(live + steady)
    if len(live) > 1 and (doubt or _differ(decibels[live])):
        speaking = [n for n in live if has_speech(n + 1)]
        live = speaking or live
    if _differ(decibels[speaking]):
        raise UnusableAudioError(
            f"{SEVERAL_VOICES} (channels {', '.join(str(n + 1) for n in live)}). Save the participant's "
            "channel alone and give that, or name it in a manifest's channel column: left, right or a number."
        )
    track = places[live[0]][0]
    empty = np.flatnonzero(
        decibels.max(axis=1) < loud.max() - _EMPTY_DB
    ).tolist()  # mixing these changes nothing
    columns = [places[n][1] for n in live + empty if places[n][0] == track]
    covariance = tracks[track].covariance
    power = covariance.diagonal()
    lead = max(columns, key=power.__getitem__)
    opposed = covariance[lead] < _OPPOSED * np.sqrt(power * power[lead])
    signs = tuple((column in columns) * (-1 if opposed[column] else 1) for column in range(len(power)))
    notes.update([OPPOSITE_PHASE] * (-1 in signs) + [ONE_SIDED] * (0 in signs or track > 0))
    return Mix(track, signs)


def _differ(decibels: NDArray[np.float64]) -> bool:
    """Say whether any two channels are loud at different times."""
    under_peak = [row - np.percentile(row, 99) for row in decibels]
    for one, other in combinations(under_peak, 2):
        balance = np.sort((one - other)[np.maximum(one, other) > -_ACTIVE_DB])
        stray = max(3, len(balance) // 50)  # a knock on one microphone is no second voice
        if len(balance) > 2 * stray and balance[-1 - stray] - balance[stray] > _APART_DB:
            return True
    return False
