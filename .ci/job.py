"""A short real job, which .ci/versions runs in an empty folder with other versions than the pinned ones."""

import csv
import importlib
import io
import sys
import tomllib
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path

import av
import numpy as np
import soundfile
import torch
import transformers
from packaging.requirements import Requirement
from packaging.version import Version

from sottovoce.cli.main import app
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.models.inputs.networks import describe, load_network

CODECS = {
    "wav": "pcm_s24le",
    "flac": "flac",
    "mp3": "mp3",
    "opus": "libopus",
    "m4a": "aac",
    "webm": "libopus",
}
RATE = 48_000


def sottovoce(command: str) -> str:
    """Run a command in this process, and return what it printed."""
    with redirect_stdout(io.StringIO()) as printed:
        assert not app(command.split(), standalone_mode=False), command
    return printed.getvalue()


def simulate() -> None:
    """Train under secure aggregation, and write the model and its report."""
    Path("brief.yaml").write_text("stages: [{rounds: 2}]\n")
    options = "--sites 3 --holdout 0 --aggregation secure --out run"
    sottovoce(f"simulate brief.yaml --corpus {write_small_cohort(Path('corpus'), people=9)} {options}")
    assert Path("run/report.html").stat().st_size


def score_each_format() -> None:
    """Check that one recording has about as much speech in every format."""
    samples, rate = soundfile.read("corpus/audio/synthetic-001-1-1.wav", dtype="float32")
    Path("formats").mkdir()
    for suffix, codec in CODECS.items():
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = rate
        with av.open(f"formats/speech.{suffix}", "w") as container:
            stream = container.add_stream(codec, RATE, layout="mono")
            container.mux([*stream.encode(frame), *stream.encode(None)])
    rows = list(csv.DictReader(io.StringIO(sottovoce("score run/model.sottovoce formats"))))
    seconds = [float(row["speech_seconds"]) for row in rows]
    assert len(rows) == len(CODECS) and all(row["agitation"] for row in rows), rows
    assert min(seconds) > 1 and np.ptp(seconds) < 0.3, rows


def run_whisper() -> None:
    """Load a small Whisper of random weights as a study would, and encode a second of noise."""
    sizes = dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim", "vocab_size"), 24)
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = transformers.WhisperConfig(**sizes, **tokens, encoder_layers=2, decoder_layers=1)
    transformers.WhisperForConditionalGeneration(config).save_pretrained("whisper")
    noise = np.random.default_rng(0).normal(0, 0.1, (1, 16_000)).astype(np.float32)
    states = load_network(describe("whisper"), 2)(noise)
    assert states.shape == (1, 50, 24) and torch.isfinite(states).all()


def set_up_the_parties() -> None:
    """Make a site, a coordinator and a hub, and sign the model. Nothing is served."""
    sottovoce("site init --cohort North --size 10")
    sottovoce("server init --host localhost")
    sottovoce("server status")
    sottovoce("hub init --host localhost")
    sottovoce("hub publish run/model.sottovoce --allow-simulation")
    for service in ("client.worker", "hub.serving", "server.runner"):
        importlib.import_module(f"sottovoce.{service}")


def check_lowest_versions() -> None:
    """Check that each lower bound is the version that is installed, and so has been run."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["text"]
    for requirement in map(Requirement, declared):
        (lowest,) = [bound.version for bound in requirement.specifier if bound.operator in (">=", "==")]
        installed = version(requirement.name)
        assert Version(installed) == Version(lowest), f"Raise {requirement} to {installed}, which is in use."


if __name__ == "__main__":
    if sys.argv[1] == "lowest":
        check_lowest_versions()
    simulate()
    score_each_format()
    run_whisper()
    set_up_the_parties()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("av", "numpy", "torch", "transformers"))
    print(f"The job ran on Python {sys.version.split()[0]}, with {libraries}.")
