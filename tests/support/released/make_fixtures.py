"""Makes ``tests/migrations/5fa8724/`` by running that release, which takes a few minutes.

Run it as ``python -m tests.support.released.make_fixtures``.

``572e1c9/`` was made by this script as it stood in the commit 5fa8724. Each release's folder has three files:

- ``stored.tar.xz`` holds a file of every format that the release stores. An archive keeps their
  permissions, and holds each repeated model once.
- ``facts.json`` is what the release said of those files, such as each person's group.
- ``surface.json`` is what the release's user docs show. See ``surface.py``.

| In the archive | Holds |
|---|---|
| corpus/ | Synthetic speech, a manifest for each site, and added transcripts |
| studies/ | Each preset and each other study, resolved |
| run/ | A seeded simulation of the default study |
| tasks/, adapted/ | A simulation of declared tasks, and its model adapted to one site (5fa8724 only) |
| pretrained/, tiny-whisper/ | A simulation on an outside encoder, and that encoder (5fa8724 only) |
| cache/ | Features, and the checkpoint of a simulation that was killed |
| comparison/ | A comparison that was stopped |
| coordinator/ | The studies finished, midway, waiting (on a weights file) and declined |
| coordinator-backup/, north-backup/ | The same parties before any study |
| north/, south/, east/, state/ | The sites and their marks. 572e1c9 has no east. |
| hub/, device/, lost/ | A hub with flags and logins, its onboarded device, and one that was revoked |
| *.invitation | One of each kind, unused |

Every site has paid for round 3 of ``midway``, which the coordinator did not checkpoint. In 5fa8724,
``finished`` and ``midway`` use secure aggregation, and a fifth study, ``cancelled``, with declared tasks and
local noise, was stopped in the same way. North's ids have leading zeros, and 002 has withdrawn.

Every private key, secret and password here is a throwaway, made for these tests and trusted by nothing.

Only this script imports the release's internals. A released file never changes, so never run it to make a
failing test pass: run it to add a fixture.
"""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import time
import zipfile
from contextlib import ExitStack
from dataclasses import replace
from datetime import date, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

from tests.support.released import rig, surface
from tests.support.released.ports import HOST, WEBHOOK_PORT_FILE, free_ports
from tests.support.released.rig import PASSWORD, Installation, named, read_json, rows_of, until

RELEASE = rig.SECOND

# The only edits to the release. Certificates, signatures and invitations last a century and began a decade
# ago. The hub's online stamp lasts minutes, so that the tests always meet it stale, as a hub that was off.
LIFETIMES = [
    ("pki/certificates.py", "_AUTHORITY_DAYS = 20 * 365", "_AUTHORITY_DAYS = 36500"),
    ("pki/certificates.py", "_CLOCK_SLACK = timedelta(days=1)", "_CLOCK_SLACK = timedelta(days=3650)"),
    ("pki/invitations.py", "guest, expires)", "guest, expires + 36500 * 86400)"),
    ("server/folder.py", "CERTIFICATE_DAYS = 365", "CERTIFICATE_DAYS = 36500"),
    ("hub/service.py", "_CERTIFICATE_DAYS = 365", "_CERTIFICATE_DAYS = 36500"),
    ("hub/repository.py", '"root": 3 * 365, "targets": 365', '"root": 36500, "targets": 36500'),
    ("hub/repository.py", '"snapshot": 7, "timestamp": 7', '"snapshot": 0.003, "timestamp": 0.003'),
]

# A plug-in that stops a run for good when round 3 is answered but not yet checkpointed.
STALL = """
import pathlib, time
from sottovoce.server.checkpoints import CheckpointFile

def save(self, at, save=CheckpointFile.save):
    if at.round == 3:
        pathlib.Path("stalled").touch()
        time.sleep(3600)
    save(self, at)

CheckpointFile.save = save
"""

COMPARISON = """\
study: studies/brief.yaml
folds: 2
transformer: false
variants:
  - {name: Default}
  - {name: Without USSD, without: [ussd]}
"""

IDS = {
    "north": ["001", "002", "003", "004", "005", "006"],
    "south": ["sub-P07", "sub-P08", "sub-P09", "sub-P10", "sub-P11", "sub-P12"],
    "east": ["Zoë-13", "Zoë-14", "Zoë-15", "Zoë-16", "Zoë-17", "Zoë-18"],
}
WITHDRAWN = {"north": "002", "south": "sub-P08", "east": "Zoë-14"}
WEARER = [f"corpus/audio/synthetic-002-{take}.flac" for take in ("1-1", "1-2", "2-1")]

PRESETS = ("default", "infoshield", "mp-ib", "ussd", "vowels")
DECLARED = {
    "tasks": {
        "disorder": {"kind": "binary", "target": "sensitivity 0.8"},
        "vhi": {"kind": "score", "range": [0, 120], "column": "VHI total"},
        "emotion": {"kind": "classes", "classes": ["ANG", "NEU", "SAD"]},
    },
    "attributes": {"smoker": {"classes": ["no", "casual smoker", "yes"]}},
}
LOCAL = {"epsilon": 1}
SECURE = {"epsilon": 1, "aggregation": "secure"}
STUDIES = {
    "seeded": {"stages": [{"rounds": 3}], "sites": 2, "holdout": 0.4, "seed": 0},
    "killed": {"stages": [{"rounds": 5}], "sites": 2, "holdout": 0},
    "brief": {"stages": [{"rounds": 1}], "sites": 2},
    "tasks": DECLARED | {"front_end": {"gate": "voice"}, "sites": 3, "holdout": 0, "privacy": SECURE},
    "continued": {"model": {"weights": "run/model.sottovoce"}, "stages": [{"rounds": 1}], "holdout": 0},
    "pretrained": {
        "model": {"backbone": "pretrained", "weights": "synthetic/tiny-whisper", "layer": 2},
        "stages": [{"rounds": 1}],
        "sites": 2,
        "holdout": 0,
    },
    "finished": {"stages": [{"rounds": 2}], "privacy": SECURE | {"private_evaluation": True}},
    "midway": {"stages": [{"rounds": 5}], "privacy": SECURE},
    "cancelled": DECLARED | {"stages": [{"rounds": 4}], "privacy": LOCAL},
    "declined": {"stages": [{"rounds": 1}], "privacy": LOCAL},
    "fresh": {"stages": [{"rounds": 2}], "privacy": LOCAL | {"private_evaluation": True}},
}
KEPT = (
    *("corpus", "studies", "cache", "comparison", "comparison.yaml", "state", "tiny-whisper"),
    *("pretrained", "run", "tasks", "adapted", "coordinator", "coordinator-backup"),
    *("north", "north-backup", "south", "east"),
    *("hub", "device", "lost", "device.invitation", "site.invitation"),
)


class Maker:
    def __init__(self, release):
        self.release = release
        self.root = release.root
        self.facts = {"digests": {}, "hashes": {}, "scores": {}}
        self.outputs = {}  # by the name that surface.json has for each

    def output(self, name, value):
        self.outputs[name] = value
        return value

    def corpus(self):
        """Write eighteen people, as coarse FLAC to keep them small."""
        from sottovoce.corpora.synthetic.cohort import write_small_cohort

        folder = self.root / "corpus"
        ids = [one for site in IDS.values() for one in site]
        rows = []
        for row in rows_of(write_small_cohort(folder, people=len(ids)).read_text()):
            wav = folder / row["path"]
            samples, rate = soundfile.read(wav, frames=35_000)
            wav.unlink()
            flac = wav.with_suffix(".flac")
            if wav.stem.endswith("-2") and str(flac.relative_to(self.root)) not in WEARER:
                continue
            coarse = np.round(samples / abs(samples).max() * 120) * 64
            soundfile.write(flac, coarse.astype(np.int16), rate)
            number = int(row["participant"].removeprefix("synthetic-"))
            declared = {
                "disorder": number % 2,
                "VHI total": 6 * number,
                "emotion": ("ANG", "NEU", "SAD")[len(rows) % 3],
                "smoker": ("no", "casual smoker", "yes")[number % 3],
            }
            rows.append(row | declared | {"path": f"audio/{flac.name}", "participant": ids[number - 1]})

        tables = {site: [row for row in rows if row["participant"] in IDS[site]] for site in IDS}
        tables["manifest"] = rows
        tables["few"] = rows[:9]
        tables["untranscribed"] = [row | {"transcript": ""} for row in rows[:4]]
        for name, listed in tables.items():
            with (folder / f"{name}.csv").open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[0])
                writer.writeheader()
                writer.writerows(listed)

    def transcripts(self):
        from sottovoce.corpora import transcripts
        from sottovoce.corpora.read import read_corpus

        manifest = self.root / "corpus/untranscribed.csv"
        with manifest.open("a") as file:
            file.write("audio/missing.flac,nobody,1,0,0,male,40,,0,0,NEU,no\n")
        path = transcripts.transcripts_path(manifest)
        transcripts.transcribe(read_corpus(manifest), path, lambda _: "Words of no recogniser.")
        self.output("check", self.release.json("check corpus/untranscribed.csv"))

    def resolve(self, name, source):
        from sottovoce.api import load_study
        from sottovoce.study.load import study_yaml

        with self.release.entered():
            text = study_yaml(load_study(source))
            # The release writes a weights file's whole path, which would not be there once unpacked.
            (self.root / f"studies/{name}.yaml").write_text(text.replace(str(self.root), ".."))
            self.facts["digests"][name] = load_study(f"studies/{name}.yaml").digest()

    def studies(self):
        (self.root / "studies").mkdir()
        for name in PRESETS:
            self.resolve(name, name)
        for name, settings in STUDIES.items():
            if "model" not in settings:  # those wait for the files that they name
                self.resolve(name, {"name": name} | settings)
        planned = ("default", "mp-ib", "ussd", "vowels", "tasks")  # infoshield's downloads a text model
        self.facts["plans"] = {name: self.release.json(f"plan studies/{name}.yaml") for name in planned}
        self.output("plan", self.facts["plans"]["default"])

    def simulations(self):
        release = self.release
        release.run("simulate studies/seeded.yaml --corpus corpus/manifest.csv --out run")
        self.output("simulate", read_json(self.root / "run/report.json"))
        shutil.rmtree(self.root / "run/figures")
        for command in ("score", "score --windows"):
            self.facts[command] = rows_of(release.run(f"{command} run/model.sottovoce corpus/few.csv"))
        self.resolve("continued", {"name": "continued"} | STUDIES["continued"])

        release.run("simulate studies/tasks.yaml --corpus corpus/manifest.csv --out tasks")
        release.run("adapt tasks/model.sottovoce --corpus corpus/manifest.csv --out adapted")
        self._tiny_whisper()
        self.resolve("pretrained", {"name": "pretrained"} | STUDIES["pretrained"])
        release.run("simulate studies/pretrained.yaml --corpus corpus/few.csv --out pretrained")
        for folder in ("tasks", "adapted", "pretrained"):
            self.score(f"{folder}/model.sottovoce")
        self.facts["embed"] = rows_of(release.run(f"embed run/model.sottovoce {rig.CALM}"))

    def score(self, bundle):
        self.facts["scores"][bundle] = rows_of(self.release.run(f"score {bundle} corpus/few.csv"))

    def _tiny_whisper(self):
        """Save a Whisper model of random weights."""
        import torch
        import transformers

        sizes = dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim", "vocab_size"), 16)
        heads = dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2)
        tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
        shape = {"encoder_layers": 2, "decoder_layers": 1, "max_source_positions": 96, "init_std": 0.2}
        config = transformers.WhisperConfig(**sizes, **heads, **tokens, **shape, max_target_positions=4)
        torch.manual_seed(0)
        transformers.WhisperForConditionalGeneration(config).save_pretrained(self.root / "tiny-whisper")

    def comparison(self):
        (self.root / "comparison.yaml").write_text(COMPARISON)
        command = "compare comparison.yaml --corpus corpus/manifest.csv --out comparison"
        with self.release.serving("compare", command) as service:
            until(lambda: list(self.root.glob("comparison/runs/[!.]*")), "a run", every=0.01)
            service.process.kill()
        shutil.copytree(self.root / "comparison", self.root / "comparison-whole")
        self.release.run(f"{command}-whole")
        self.output("compare", read_json(self.root / "comparison-whole/report.json"))

    def sites(self):
        release = self.release
        release.run(f"server init --host {HOST} --port {free_ports(1)[0]}")
        self.facts["groups"] = {site: self._new_site(site) for site in IDS}
        self.facts["withdrawn"] = {site: [person] for site, person in WITHDRAWN.items()}
        keys = self.facts["keys"] = {site: release.run(f"site key --site {site}").strip() for site in IDS}
        with release.coordinator():
            for site in IDS:
                release.run(f"site join {release.run(f'server invite {site}')} --site {site}")
                peers = " ".join(key for name, key in keys.items() if name != site)
                release.run(f"site pin {peers} --site {site}")
                release.run(f"site withdraw {WITHDRAWN[site]} --site {site} --corpus corpus/{site}.csv")
        shutil.rmtree(self.root / "coordinator/run")  # its SuperLink may have been stopped while starting
        for party in ("coordinator", "north"):
            shutil.copytree(self.root / party, self.root / f"{party}-backup")

    def _new_site(self, site):
        """Make a site's folder, and return its people's groups.

        The ledger's key is random. It is drawn again until two people are held out, and until somebody who
        stays would change groups if their id lost its zeros, its prefix or its capital.
        """
        from sottovoce.client.folder import SiteFolder

        tasks = "--task agitation --task depression --task disorder --task emotion"
        accountant = "renyi" if site == "east" else "gaussian"
        staying = [person for person in IDS[site] if person != WITHDRAWN[site]]
        while True:
            self.release.run(
                f"site init --site {site} --cohort {site} --size 5 --holdout 0.3 --accountant {accountant} "
                + tasks
            )
            ledger = SiteFolder(self.root / site, self.root / "state/marks").ledger
            groups = {person: str(ledger.group_of(person)) for person in IDS[site]}
            respelt = {person: person.lstrip("0").removeprefix("sub-").lower() for person in staying}
            moves = any(ledger.group_of(respelt[person]) != groups[person] for person in staying)
            if moves and [groups[person] for person in staying].count("held_out") == 2:
                break
            ledger.mark.path.unlink()
            shutil.rmtree(self.root / site)

        policy = self.root / site / "policy.yaml"
        text = re.sub(r"(?m)^minimum_cohort: \d+", "minimum_cohort: 1", policy.read_text())
        policy.write_text(text.replace("emotion]", "emotion, vhi total]") + "attributes: [smoker]\n")
        return groups

    def offer(self, name, decision="approve"):
        hash_ = self.release.submit(f"studies/{name}.yaml", f"--quorum {len(IDS)}")
        self.facts["hashes"][name] = hash_
        for site in IDS:
            self.release.run(f"site {decision} {hash_} --site {site}")

    def stall(self):
        until((self.root / "stalled").exists, "round 3")
        (self.root / "stalled").unlink()

    def deployment(self):
        release = self.release
        (self.root / "stall.py").write_text(STALL)
        with ExitStack() as services:
            for site in IDS:
                services.enter_context(release.site(site))
            with release.coordinator("--plugin stall.py"):
                self.offer("finished")
                results = release.finished(self.facts["hashes"]["finished"])
                self.output("deployed report", read_json(results / "report.json"))
                self.model = results.relative_to(self.root) / "model.sottovoce"
                self.score(str(self.model))
                self.offer("cancelled")
                self.stall()
                release.run("server cancel cancelled")
            with release.coordinator("--plugin stall.py"):
                self.offer("midway")
                self.stall()
                self._waiting_study()
                self.offer("waiting")
                self.offer("declined", "decline")
                release.run("server cancel declined")
                (self.root / "site.invitation").write_text(release.run("server invite west"))
                self.facts["server"] = self.output("server status", release.json("server status"))
                self.output("site status", release.json("site status --site north"))
                self.output("doctor", release.json("doctor --site north --server coordinator"))
        for party in ("coordinator", *IDS):
            shutil.rmtree(self.root / party / "run")

    def _waiting_study(self):
        """Write a weights file in the format of whisper-tiny's. Its values repeat, so that it packs small."""
        import torch

        from sottovoce.models.public import public_weights, write_public_weights

        shipped = public_weights("public", "whisper-tiny")
        tensors = dict(shipped.tensors)
        for name, tensor in shipped.tensors.items():
            if tensor.dim() > 1 and tensor.numel() > 10_000:
                tensors[name] = torch.from_numpy(np.resize(tensor.numpy().ravel()[:997], tensor.shape))
        provenance = shipped.provenance | {"note": "Repeated values, for tests."}
        path = self.root / "weights.safetensors"
        write_public_weights(replace(shipped, tensors=tensors, provenance=provenance), path)
        settings = {"model": {"weights": path.name}, "privacy": LOCAL, "stages": [{"rounds": 1}]}
        self.resolve("waiting", {"name": "waiting"} | settings)

    def ledgers(self):
        (self.root / "studies/waiting.yaml").unlink()  # the coordinator has it, with its weights file
        del self.facts["digests"]["waiting"]
        self.facts["ledgers"] = {site: self.release.json(f"site ledger --site {site}") for site in IDS}
        self.facts["ledger"] = self.output("site ledger", self.facts["ledgers"]["north"])
        self.release.run("site ledger --site north --export ledger.json")
        self.facts["chain"] = read_json(self.root / "ledger.json")["chain"]

    def hub(self):
        """Release 1 is in use. Nobody is offered 2 yet, nor 3, which has a format that no one can read."""
        release = self.release
        (self.root / WEBHOOK_PORT_FILE).write_text(str(free_ports(1)[0]))
        release.run(f"hub init --host {HOST} --port 0")
        release.run("hub staff admin --admin", PASSWORD)
        release.run("hub staff nurse --ward North", PASSWORD)
        release.run(f"hub publish {self.model}")
        release.run("hub publish run/model.sottovoce --percent 0 --allow-simulation --allow-no-dp")
        self._publish_a_later_format()

    def _publish_a_later_format(self):
        from sottovoce.hub.store import open_hub

        from sottovoce.hub.repository import Repository
        from sottovoce.protocol.sites import sha256

        later = io.BytesIO()
        with zipfile.ZipFile(self.root / self.model) as old, zipfile.ZipFile(later, "w") as new:
            manifest = json.loads(old.read("manifest.json"))
            new.writestr("manifest.json", json.dumps(manifest | {"version": 999}))
        with open_hub(self.root / "hub") as hub, hub.changing():
            repository = Repository(hub)
            offers = repository.verified_offers()
            offer = replace(offers[0], number=3, digest=sha256(later.getvalue()))
            repository.offer([offer, *offers], new=later.getvalue())

    def ward(self):
        release = self.release
        webhook = f"http://{HOST}:{(self.root / WEBHOOK_PORT_FILE).read_text()}/hook"
        with release.hub() as alerts:
            release.run(f"hub alert pager {webhook} --ward North --overdue-minutes 30")
            for label, ward, state in (("room-1", "North", "device"), ("lost", "South", "lost")):
                invitation = release.run(f"hub invite {label} --ward {ward}")
                release.run(f"edge enroll {invitation} --consent --state {state}")
            release.run("edge consent --trends")
            (self.root / "device.invitation").write_text(release.run("hub invite room-2 --ward South"))
            release.run(f"edge onboard {' '.join(WEARER)} --accept-agitated")
            self._earlier_records()
            release.run("hub revoke lost")
            with release.serving("device", "edge run --input - --json --threshold 0") as loop:
                self.facts["tick"] = self.output("edge run", loop.hear(self.root / rig.CALM, 72))[0]
                release.seen_by_hub("room-1", flag_up=True)
                until(lambda: len(alerts) > 1, "the flag's alert")
        self.facts["hub"] = self.output("hub status", release.json("hub status"))
        self.facts["hub export"] = rows_of(release.run("hub export"))
        self.facts["hub audit"] = rows_of(release.run("hub audit"))
        release.run("edge pause")
        self.facts["device"] = self.output("edge status", release.json("edge status"))
        release.run("edge report")

    def _earlier_records(self):
        """Give the hub what only a live microphone sends: real flags and trends. Staff then work on them."""
        from sottovoce.hub.store import open_hub

        from sottovoce.hub import reports
        from sottovoce.protocol.devices import Condition, Day, Flag, Health, Hour, Report

        status = self.release.json("hub status")
        devices = {device["label"]: device["id"] for device in status["devices"]}
        model = named(status["releases"], "number")[1]["digest"]
        now = time.time()
        flags = [Flag(f"{n:016x}", now - 3600 * n, now - 3600 * n + 900, model) for n in (1, 2, 3)]
        yesterday = date.today() - timedelta(days=1)
        noon = datetime(yesterday.year, yesterday.month, yesterday.day, 12).timestamp()
        with open_hub(self.root / "hub") as hub:
            for label, raised in (("room-1", flags[:2]), ("lost", flags[2:])):
                health = Health(Condition.MONITORING, model, tuple(raised), margin=0.4)
                report = Report(health=health, software="0.1.0", newest=model, update_fault=None)
                reports.record(hub, devices[label], report)
            day = Day(yesterday.isoformat(), (Hour(noon, 1.25, 0.75, 20.0),), {"depression": 0.321})
            reports.record_day(hub, devices["room-1"], day)

        listed = named(self.release.json("hub status")["flags"], "id")
        with self.release.staff_page() as page:
            assert rig.sign_in(page, "nurse")
            rig.record_outcome(page, listed[flags[0].id], "confirmed", "Calmer after tea.")
            rig.record_outcome(page, listed[flags[1].id], "false_alarm")
            rig.record_outcome(page, listed[flags[1].id], "another_voice", "=The télévision was on.")
            wearer = f"/wearers/{devices['room-1']}"
            form = rig.hidden_fields(page.get(wearer).text) | {"margin": "0.6"}
            assert page.post(f"{wearer}/sensitivity", data=form).status_code == 303

    def killed_simulation(self):
        shutil.rmtree(self.root / "cache")
        command = "simulate studies/killed.yaml --corpus corpus/few.csv --plugin stall.py --out killed"
        with self.release.serving("simulate", command) as service:
            self.stall()
            service.process.kill()

    def write(self):
        def anonymous(member):
            member.uid = member.gid = 0
            member.uname = member.gname = ""
            return member

        folder = rig.HERE / RELEASE
        folder.mkdir(exist_ok=True)
        (folder / "facts.json").write_text(json.dumps(self.facts, indent=1) + "\n")
        shown = surface.shown_in_docs(self.release.source, self.outputs)
        (folder / "surface.json").write_text(surface.as_json(shown))
        with tarfile.open(folder / "stored.tar.xz", "w:xz", preset=8) as archive:
            for name in KEPT:
                archive.add(self.root / name, name, filter=anonymous)


def unpack_release(folder):
    """Return a folder with the release's source, in which certificates last."""
    command = ["git", "-C", rig.CHECKOUT, "archive", RELEASE]
    source = rig.extract(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout, folder)
    for name, old, new in LIFETIMES:
        path = source / "sottovoce" / name
        text = path.read_text()
        assert text.count(old) == 1, (name, old)
        path.write_text(text.replace(old, new))
    return source


def main():
    with TemporaryDirectory(prefix="sottovoce-") as scratch:
        source = unpack_release(Path(scratch) / "source")
        sys.path.insert(0, str(source))
        import sottovoce

        assert Path(sottovoce.__file__).is_relative_to(source)
        root = Path(scratch) / "stored"
        root.mkdir()
        maker = Maker(Installation(root, source))
        steps = (
            *(maker.corpus, maker.transcripts, maker.studies, maker.simulations),
            *(maker.sites, maker.deployment, maker.ledgers, maker.hub, maker.ward),
            *(maker.comparison, maker.killed_simulation, maker.write),
        )
        for step in steps:
            print(step.__name__, file=sys.stderr)
            step()


if __name__ == "__main__":
    main()
