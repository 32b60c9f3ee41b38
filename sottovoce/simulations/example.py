"""What ``simulate`` does when it is given no corpus."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

from sottovoce.audio.features import extract
from sottovoce.audio.frontend import SAMPLE_RATE
from sottovoce.audio.sources import AudioFile
from sottovoce.corpora.cohort import Cohort
from sottovoce.corpora.read import read_corpora
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.corpora.synthetic.federation import write_federation
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.models.loading import open_model
from sottovoce.progress import Progress
from sottovoce.study.schema import Study

_HALF_SECONDS = 8


@contextmanager
def corpora(
    paths: Sequence[Path] | None,
    study: Study,
    progress: Progress,
    *,
    labels: Path | None = None,
    dictionary: Path | None = None,
    time_corrections: bool = True,
) -> Iterator[list[Cohort]]:
    """Read the user's corpora or, given none, write synthetic ones that last as long as the ``with`` block.

    Those are the seven-site federation, or a small cohort if the study asks for a number of sites.
    """
    if paths:
        yield read_corpora(
            paths, spec=study.data_spec(labels), dictionary=dictionary, time_corrections=time_corrections
        )
        return
    progress.note("No corpus was given, so this run uses synthetic data.")
    with TemporaryDirectory(prefix="sottovoce-") as scratch:
        folder = Path(scratch) / "synthetic"
        roots = [write_small_cohort(folder)] if study.sites else write_federation(folder, progress)
        cohorts = read_corpora(roots, spec=study.data_spec(labels), dictionary=dictionary)
        # The faults of the real corpora are planted in these, to try the readers. Nobody need act on them.
        yield [replace(cohort, skipped=(), warnings=(), local_notes=()) for cohort in cohorts]


def example_recording() -> bytes:
    """Return a WAV of a new synthetic voice that is first calm and then agitated."""
    rng = np.random.default_rng(2024)
    voice = random_voice(rng)
    samples = np.concatenate([speak(voice, State(agitation=level), _HALF_SECONDS, rng) for level in (0, 4)])
    file = io.BytesIO()
    soundfile.write(file, samples * 0.9 / np.abs(samples).max(), SAMPLE_RATE, format="WAV", subtype="PCM_16")
    return file.getvalue()


def replay(model: Path, recording: Path) -> str:
    """Run the example through the saved bundle, and describe the result."""
    scorer = open_model(model).scorer
    features = extract(AudioFile(recording), scorer.front_end)
    scored = scorer.score(scorer.frames(AudioFile(recording), features), features.voiced)
    scores = scored.window_scores["agitation"]
    late = scored.starts >= _HALF_SECONDS
    return (
        f"Replayed a new synthetic voice through the bundle: agitation {scores[~late].mean():.1f} "
        f"while calm, {scores[late].mean():.1f} while agitated."
    )
