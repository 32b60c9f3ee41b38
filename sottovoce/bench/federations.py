"""Seven synthetic sites of any size, and the real ``simulate`` command run on them."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from sottovoce.audio.cache import FeatureCache
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import find_speech
from sottovoce.corpora.synthetic.folders import write_table, write_wav
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.errors import SottovoceError
from sottovoce.progress import SILENT
from sottovoce.study.schema import Study

SITES = 7
_VOICES, _LEVELS = 4, (0, 3)
# A process inherits its parent's peak memory, so the command is started from a small one.
_METER = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:], stdout=sys.stderr); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
)


@dataclass(frozen=True)
class Cost:
    """What a command took, from its start to its end."""

    seconds: float
    peak_megabytes: float


@dataclass(frozen=True)
class Federation:
    """A folder with a manifest, a study and a warm feature cache."""

    folder: Path

    @property
    def environment(self) -> dict[str, str]:
        """The settings under which a process uses this folder's cache."""
        return {"SOTTOVOCE_CACHE": str(self.folder / "cache")}

    def write(self, *, people: int, seconds: float, rounds: int) -> None:
        """Give each person two recordings.

        They share eight sounds, so the feature cache stays small and in memory, as a real one would not.
        Everything after it is worked out and kept for each person.
        """
        rng, rows = np.random.default_rng(0), []
        for voice in range(_VOICES):
            own = random_voice(rng)
            for level in _LEVELS:
                write_wav(
                    self.folder / f"{voice}-{level}.wav", speak(own, State(agitation=level), seconds / 2, rng)
                )
        (self.folder / "people").mkdir()
        for person in range(people):
            for level in _LEVELS:
                path = f"people/{person}-{level}.wav"
                os.link(self.folder / f"{person % _VOICES}-{level}.wav", self.folder / path)
                rows.append(
                    (path, f"synthetic-{person}", level, person % 2, "fm"[person % 2], 20 + person % 60)
                )
        columns = ("path", "participant", "agitation", "depression", "sex", "age")
        write_table(self.folder / "manifest.csv", [columns, *rows])
        # With a seed and no noise, two programs can be checked against each other. Noise takes no time here.
        study = {"sites": SITES, "holdout": 0, "seed": 0, "privacy": {"epsilon": "inf"}}
        (self.folder / "study.yaml").write_text(yaml.safe_dump(study | {"stages": [{"rounds": rounds}]}))
        voices = read_corpus(self.folder / "manifest.csv").participants
        find_speech(voices, Study().front_end.frames, FeatureCache(self.folder / "cache"), SILENT)

    def simulate(self) -> Cost:
        """Run the study into ``run``."""
        command = ["-m", "sottovoce", "simulate", "study.yaml", "--corpus", "manifest.csv", "--overwrite"]
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", _METER, sys.executable, *command],
            cwd=self.folder,
            env=os.environ | self.environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise SottovoceError(f"The benchmark's study failed: {done.stderr.strip()[-500:]}")
        return Cost(
            time.perf_counter() - started, int(done.stdout) / (1e6 if sys.platform == "darwin" else 1e3)
        )
