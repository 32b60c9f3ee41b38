"""What each method gains: python benchmarks/methods.py OUT CORPUS NOISE PUBLIC...

It pretrains the default backbone on the PUBLIC corpora once without each method. Then
``sottovoce compare`` trains on CORPUS from each file, with a shared code, where the methods have most to do.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import yaml

from sottovoce.cli.console import ConsoleProgress
from sottovoce.models.public import write_public_weights
from sottovoce.pretraining.pretrain import PretrainingRecipe, public_speech
from sottovoce.pretraining.readout import whisper_weights
from sottovoce.pretraining.voices import encoded_voices

METHODS = {
    "T-MAE": ["tmae"],
    "VIB and TimeAwareMINE": ["vib", "mine"],
    "USSD": ["ussd"],
    "MP-IB": ["opl", "stability", "smoothness"],
}
CROPS, STEPS, SEED, TEACHER = 12_000, 8000, 0, "openai/whisper-tiny"


def pretrain_without_each(files: dict[str, Path], noise: Path, public: list[Path]) -> None:
    """Write the weights files that are missing."""
    if not (missing := [name for name, path in files.items() if not path.exists()]):
        return
    settings = {"teacher": TEACHER, "crops": CROPS, "seed": SEED}
    recipe = PretrainingRecipe(
        corpora=public,
        backbone="whisper-tiny",
        noise=noise,
        speaker_teacher="",
        sentences=0,
        steps=STEPS,
        **settings,
    )
    with ConsoleProgress() as progress:
        clips, noises, provenance = public_speech(recipe, progress)
        encoder, voices = encoded_voices(
            clips, noises, teacher=TEACHER, crops=CROPS, seed=SEED, progress=progress
        )
        for name in missing:
            rng = np.random.default_rng(SEED)
            weights = whisper_weights(
                encoder, voices, provenance, steps=STEPS, rng=rng, progress=progress, without=METHODS[name]
            )
            write_public_weights(weights, files[name])


def main(out: Path, corpus: Path, noise: Path, *public: Path) -> None:
    """Print the comparison, and leave it in ``out``."""
    out.mkdir(exist_ok=True)
    files = {name: out.absolute() / f"without-{terms[0]}.safetensors" for name, terms in METHODS.items()}
    pretrain_without_each(files, noise, list(public))
    variants: list[dict[str, object]] = [{"name": "Every method"}]
    for name, terms in METHODS.items():
        variants += [
            {"name": f"No {name} at the sites", "without": terms},
            {
                "name": f"No {name} there or in pretraining",
                "without": terms,
                "set": {"model.weights": str(files[name])},
            },
        ]
    comparison = {
        "name": "methods",
        "set": {"privacy.epsilon": 8, "model.code": "shared"},
        "variants": variants,
        "differ_in": ["encoder"],
        "transformer": False,
        "columns": ["auc", "sex_accuracy", "speaker_eer"],
    }
    (out / "methods.yaml").write_text(yaml.safe_dump(comparison))
    flags = ["--corpus", corpus, "--sites", "5", "--folds", "2", "--out", out / "comparison"]
    subprocess.run([sys.executable, "-m", "sottovoce", "compare", out / "methods.yaml", *flags], check=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
