"""The docs' commands and code are run as they stand, with synthetic data in place of the examples' names."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import time

import nbclient
import nbformat
import pytest
import yaml

from sottovoce.client.folder import SiteFolder
from sottovoce.client.peers import set_rules
from sottovoce.corpora.synthetic import androids, daic
from sottovoce.models.public import public_weights
from sottovoce.net.supervision import free_port, stop
from sottovoce.progress import SILENT
from sottovoce.resolver import load_study
from tests.support.cli import sottovoce
from tests.support.devices import voice, wav
from tests.support.pages import PAGES, ROOT, blocks, commands
from tests.support.receivers import Mailbox, Webhook
from tests.support.tiny_models import WHISPER_TINY, save_tiny

pytestmark = pytest.mark.usefixtures("brief_attackers")

FIRST = ROOT / "tests/migrations/0.1"
# These download a model or take minutes, so their own tests run them in small.
SLOW = ("transcribe", "audit", "bench")
SERVICES = ("server start", "site start", "hub serve")
ALONE = [
    "README",
    "data",
    "dictionary",
    "site",
    "results",
    "evaluate",
    "simulate",
    "performance",
    "tasks",
    "audio",
    "consortium",
    "ablations",
]


class Reader:
    """Someone who types what the pages say, in an empty folder."""

    def __init__(self, folder, manifest):
        self.folder, self.services = folder, []
        self.names = dict.fromkeys(["CORPUS", "${CORPUS}", "CREMA-D", "train.csv", "/data/corpus"], manifest)
        self.names |= dict.fromkeys(["some.wav", "UNSEEN...", "long.wav"], FIRST / "synthetic.flac")
        self.names |= dict.fromkeys(["fl.example.org", "hub.clinic.example"], "127.0.0.1")
        self.names |= {"P0042": "synthetic-001"}
        (folder / "study.yaml").write_text("stages: [{rounds: 2}]")

    def types(self, words, *more):
        words = [str(self.names.get(word, word)).replace("/var/lib/sottovoce", ".") for word in words]
        name = " ".join(words[:2])
        if words[0] in SLOW:
            return None
        more = (*more, *{"compare": ["--dry-run"], "evaluate": ["--no-conditions"]}.get(words[0], ()))
        if name in ("server init", "hub init"):
            words += ["--port", str(free_port()) if name == "server init" else "0"]
        if name in SERVICES:
            local = {"server start": "--listen 127.0.0.1 --status-port 0", "hub serve": "--listen 127.0.0.1"}
            command = [sys.executable, "-m", "sottovoce", *words, *local.get(name, "").split()]
            return self.services.append(subprocess.Popen(command))
        calls = name in ("site join", "hub invite", "edge enroll")  # these fail until it has started
        done = self.until(lambda: sottovoce(*words, *more), lambda done: not (calls and done.status))
        assert done.status == 0, (words, done.err)
        if words[1:2] == ["invite"]:
            self.names["INVITATION"] = done.out.strip()
        return done.out

    def until(self, ask, good):
        deadline = time.monotonic() + 300
        while not good(found := ask()):
            assert time.monotonic() < deadline and all(own.poll() is None for own in self.services), found
            time.sleep(1)
        return found


@pytest.fixture
def reader(tmp_path, monkeypatch, small_manifest):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOTTOVOCE_STATE", str(tmp_path / "state"))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    yield (reader := Reader(tmp_path, small_manifest))
    stop(reader.services)


def test_no_page_with_commands_is_left_out():
    together = {"tutorial", "pretraining", "deploy-server", "deploy-site", "hub", "devices", "pi"}
    elsewhere = {"backbones", "licences"}  # tests/models/test_pickles.py and tests/test_sbom.py run theirs
    assert {page for page in PAGES if commands(page)} <= {*ALONE, "methods", *together, *elsewhere}


@pytest.mark.parametrize(
    "page",
    [
        *(page for page in ALONE if page in PAGES and commands(page)),
        pytest.param("methods", marks=pytest.mark.soak),
    ],
)
def test_a_pages_commands_run(reader, page):
    if page == "data":
        for name, layout in (("DAIC-WOZ", daic), ("Androids-Corpus", androids)):
            layout.write(reader.folder / name, 0, 0.03, SILENT)
            reader.names[f"/data/{name}"] = name
    if page in ("methods", "ablations"):
        corpora = ["manifest.csv", "SAARBRUECKEN", "CREMA-D.csv"]
        reader.names |= dict.fromkeys(corpora, reader.names["CORPUS"])
        reader.names |= {"recordings": reader.names["some.wav"], "7": 2, "5": 2}
        (reader.folder / "disorder.yaml").write_text("tasks: {disorder: {kind: binary, column: depression}}")
        (reader.folder / "study.yaml").write_text("extends: private-code")
    if page in ("audio", "evaluate"):
        shutil.copytree(FIRST / "run", "run")
    for words in commands(page):
        reader.types(words)


def test_the_tutorial_leads_to_a_report_and_scores(reader):
    (study,) = blocks("tutorial", "yaml")
    (reader.folder / "study.yaml").write_text(study + "stages: [{rounds: 2}]")
    reader.names |= {"60": 16, "5": 2}  # people and folds
    *_, scores = [reader.types(words) for words in commands("tutorial")]
    assert len(re.findall(r"wav,[\d.]+,,,[\d.]+,0", scores)) == 12
    assert all((reader.folder / "first-run" / name).exists() for name in ("report.html", "predictions.csv"))


def test_the_notebook_runs(reader):
    text = (ROOT / "docs/tutorial.ipynb").read_text()
    notebook = nbformat.reads(text.replace("--people 60", "--people 16").replace("folds=5", "folds=2"), 4)
    nbformat.validate(notebook)
    nbclient.execute(notebook, cwd=reader.folder)
    assert "Does the model work?" in notebook.cells[2].outputs[-1].data["text/html"]
    assert "'unlike the training data': False" in notebook.cells[-1].outputs[0].data["text/plain"]
    assert (reader.folder / "first-run/report.html").exists()


@pytest.mark.soak
def test_the_pretraining_page_rebuilds_the_default_weights_alike_and_resumes(reader, monkeypatch):
    save_tiny("whisper", reader.folder / "whisper", **WHISPER_TINY)
    (reader.folder / "SOUNDS").mkdir()
    shutil.copy(FIRST / "synthetic.flac", "SOUNDS")
    manifest, words = reader.names["CORPUS"], commands("pretraining")[0]
    del words[words.index("--corpus") : words.index("--corpus") + 4]  # one corpus stands for the three
    reader.names["SPEECHOCEAN/manifest.csv"] = manifest
    monkeypatch.setattr("sottovoce.pretraining.voices._ROUNDING_VOICES", 4)
    reader.types(words, "--teacher", "whisper", "--crops", 256, "--steps", 8)
    built = public_weights(str(reader.folder / words[-1]))
    assert built.tensors.keys() == public_weights("public", "whisper-tiny").tensors.keys()
    monkeypatch.setattr("sottovoce.pretraining.voices.Distilled.of_windows", None)  # nothing is encoded again
    reader.types(words, "--teacher", "whisper", "--crops", 256, "--steps", 8, "--out", "again.safetensors")
    assert public_weights(str(reader.folder / "again.safetensors")).digest == built.digest


def test_the_pretraining_page_rebuilds_the_clinical_readout(reader):
    words = commands("pretraining")[1]
    del words[words.index("--corpus") : words.index("--corpus") + 4]  # one corpus stands for the three
    reader.names["SPEECHOCEAN/manifest.csv"] = reader.names["CORPUS"]
    reader.types(words, "--crops", 256)
    built = public_weights(str(reader.folder / words[-1]))
    assert built.tensors.keys() == public_weights("public", "whisper-clinical").tensors.keys()
    study = load_study({"model": {"weights": words[-1]}, "tasks": {"case": {"kind": "binary"}}})
    assert study.model.backbone == "whisper-clinical"


def test_every_study_in_the_pages_on_studies_is_valid():
    for text in [*blocks("study", "yaml"), *blocks("tasks", "yaml")]:
        assert load_study(yaml.safe_load(text)).stages


def test_the_pretraining_page_leads_to_weights_that_start_a_study(reader, text_model, monkeypatch):
    transformers = pytest.importorskip("transformers", reason="the pretrain extra is not installed")
    if not importlib.util.find_spec("resemblyzer"):
        pytest.skip("Resemblyzer is not installed")
    # A tiny random teacher and text model stand in for those that are downloaded, and nobody narrates.
    shape = {"encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    transformers.WhisperModel(transformers.WhisperConfig(d_model=72, **shape)).save_pretrained("whisper")
    monkeypatch.setattr("sottovoce.pretraining.pretrain.DEFAULT_TEXT_MODEL", text_model)
    (reader.folder / "SOUNDS").mkdir()
    shutil.copy(FIRST / "synthetic.flac", "SOUNDS")
    reader.names["EMODB/manifest.csv"] = manifest = reader.names["CORPUS"]
    *_, words = commands("pretraining")
    reader.types(words, "--teacher", "whisper", "--sentences", 0, "--crops", 256, "--steps", 8)
    built, shipped = public_weights(str(reader.folder / words[-1])), public_weights("public")
    assert built.tensors.keys() == shipped.tensors.keys() and built.provenance["noise_clips"] == 1
    (reader.folder / "study.yaml").write_text(f"model: {{weights: {words[-1]}}}\nstages: [{{rounds: 1}}]")
    done = sottovoce("simulate", "study.yaml", "--corpus", manifest, "--sites", 1, "--holdout", 0)
    assert (done.status, "Public weights: from a file" in done.err) == (0, True)
    assert "already exists" in sottovoce("pretrain", "--corpus", manifest).err


def test_the_two_roles_pages_lead_to_a_model(reader):
    *setting_up, finish = commands("deploy-server")
    for words in setting_up:
        reader.types(words)
    for words in commands("deploy-site"):
        # Twelve synthetic people are too few for a real site's policy, with a fifth held out.
        shown = reader.types(words, *["--holdout", "0"] * (words[:2] == ["site", "init"]))
        if words[:2] == ["site", "init"]:
            set_rules(SiteFolder(reader.folder / "site"), reply_time_scale=0.001)
    assert "has not begun" in sottovoce(*finish[:2], "default").err.lower()
    reader.types(re.search(r"To approve +sottovoce (.*)", shown)[1].split())
    reader.until(lambda: sottovoce("server", "status", "--json").out, lambda status: '"finished"' in status)
    assert len(list(reader.folder.glob("coordinator/studies/*/model.sottovoce"))) == 1


def test_the_hubs_and_the_devices_pages_lead_to_a_timeline(reader, monkeypatch, request):
    monkeypatch.setattr("sottovoce.edge.folder._MEMORY", reader.folder)  # where an enrolled device reports
    shutil.copytree(FIRST / "run", "run")
    shutil.copy(FIRST / "run/model.sottovoce", ".")
    calm = [wav(reader.folder / f"calm{take}.wav", voice(0, take)) for take in (1, 2, 3)]
    reader.names["Test bench"], reader.names["2"] = "Room 12", "1"
    (reader.folder / "password").write_text("a long enough password\n" * 2)
    hook, mail = Webhook(), Mailbox()
    request.addfinalizer(hook.stop)
    request.addfinalizer(mail.stop)
    alerts = [words[3] for words in commands("hub") if words[1] == "alert"]
    reader.names |= dict(zip(alerts, [hook.url, mail.url, hook.url], strict=True))
    # There is no microphone here, and the sample model is from a simulation.
    more = {
        ("hub", "publish", "model.sottovoce"): ["--allow-simulation"],
        ("edge", "onboard"): calm,
        ("edge", "run"): ["--input", calm[0]],
    }
    with (reader.folder / "password").open() as typed:
        monkeypatch.setattr(sys, "stdin", typed)
        *setting_up, withdrawal = commands("hub")
        for words in [*setting_up, *commands("devices"), withdrawal]:
            reader.types(words, *more.get(tuple(words[:3]), ()))
    assert len(list(reader.folder.glob("sottovoce-*.html"))) == 1 and hook.messages and mail.messages


@pytest.mark.soak
def test_the_python_example_runs(reader, capsys, small_manifest):
    (example,) = blocks("python", "python")
    example = example.replace("clinic", str(small_manifest.parent)).replace("folds=5", "folds=2")
    exec(example.replace("some.wav", str(reader.names["some.wav"])), {})
    assert "Does the model work?" in capsys.readouterr().out
