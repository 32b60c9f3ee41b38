"""Which stretches of a recording the model hears, and how each is made free of microphone gain."""

import numpy as np
from numpy.typing import NDArray

from sottovoce.audio.frontend import Floats, FrontEnd

_LONGEST_PAUSE_SECONDS = 0.4
_SHORTEST_SPEECH_SECONDS = 0.25
UNIT_DB = 20.0


def speech_stretches(voiced: NDArray[np.bool_], front_end: FrontEnd) -> list[tuple[int, int]]:
    """Return the first frame and the end of each stretch of speech, joined across short pauses."""
    padded = np.zeros(len(voiced) + 2, bool)
    padded[1:-1] = voiced
    (edges,) = (padded[1:] != padded[:-1]).nonzero()
    stretches: list[tuple[int, int]] = []
    for first, end in edges.reshape(-1, 2).tolist():
        if stretches and (first - stretches[-1][1]) * front_end.hop_seconds <= _LONGEST_PAUSE_SECONDS:
            first = stretches.pop()[0]
        stretches.append((first, end))
    shortest = _SHORTEST_SPEECH_SECONDS / front_end.hop_seconds
    return [(first, end) for first, end in stretches if np.count_nonzero(voiced[first:end]) >= shortest]


def window_starts(voiced: NDArray[np.bool_], front_end: FrontEnd) -> NDArray[np.int64]:
    """Return the first frame of each window, in order.

    Windows cover each stretch of speech evenly and overlap by at least half. A stretch shorter than a
    window gets one, centred on it.
    """
    width = front_end.window_frames
    starts: list[float] = []
    for first, end in speech_stretches(voiced, front_end):
        spare = end - first - width
        if spare <= 0:
            starts.append(first + spare // 2)
        else:
            starts += np.linspace(first, first + spare, 1 + -(-2 * spare // width)).tolist()
    last = max(len(voiced) - width, 0)
    return np.array(sorted({min(max(round(start), 0), last) for start in starts}), np.int64)


def cut(frames: NDArray[np.floating], starts: NDArray[np.int64], width: int) -> Floats:
    """Return (windows, width, columns). A recording shorter than a window is repeated to fill it."""
    return np.asarray(frames[(starts[:, None] + np.arange(width)) % len(frames)], dtype=np.float32)


def levelled(windows: Floats, front_end: FrontEnd) -> Floats:
    """Set each log-mel window's floor and level from its own peak, so that gain changes nothing.

    The peak becomes 2, and one unit is 20 dB.
    """
    under_peak = windows - windows.max(axis=(1, 2), keepdims=True)
    return (np.maximum(under_peak, -front_end.floor_db) / UNIT_DB + 2).astype(np.float32, copy=False)
