"""Makes ``572e1c9/`` by running that release: ``python -m tests.released.make_fixtures``, in a few minutes.

``surface.json`` is the release's public surface. ``stored.tar.xz`` holds a file of every format that it
stores; an archive keeps their permissions, and holds each repeated model once.

| In the archive | Holds |
|---|---|
| corpus/ | Synthetic speech, manifests and added transcripts |
| studies/ | Each preset and each other study, resolved |
| run/ | A seeded simulation's bundle, report and study |
| cache/ | Features, and the checkpoint of a simulation that was killed |
| comparison/ | A comparison that was stopped after its first variant |
| coordinator/ | Four studies: finished, midway, waiting (with a weights file) and declined |
| coordinator-backup/, north-backup/ | The same parties before any study |
| coordinator-ahead/ | That coordinator, with an offer such as a later Sottovoce might make |
| north/, south/, state/ | Its sites and their marks; each has paid for a round that was not checkpointed |
| hub/, device/, lost/ | A hub with a flag and a login, its device, and one that was revoked |
| *.invitation | One of each kind, unused |
| facts.json | What the release said of all this |

Every private key, secret and password in it is a throwaway, made for these tests and trusted by nothing.

Only this script imports the release's internals. A released file never changes, so never run it to make a
failing test pass: run it to add a fixture.
"""

import csv
import io
import json
import re
import shutil
import sys
import tarfile
import tomllib
import zipfile
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

from tests.released import rig
from tests.released.rig import HOST, PASSWORD, Installation, keys_of, read_json, until

# The only edits to the release. Certificates, signatures and invitations last a century and began a decade
# ago. The hub's online stamp lasts minutes, so that the tests always meet it stale, as a hub that was off.
LIFETIMES = [
    ("wire/certificates.py", "_AUTHORITY_DAYS = 20 * 365", "_AUTHORITY_DAYS = 36500"),
    ("wire/certificates.py", "_CLOCK_SLACK = timedelta(days=1)", "_CLOCK_SLACK = timedelta(days=3650)"),
    ("wire/invitations.py", "guest, expires)", "guest, expires + 36500 * 86400)"),
    ("server/folder.py", "CERTIFICATE_DAYS = 365", "CERTIFICATE_DAYS = 36500"),
    ("hub/service.py", "_CERTIFICATE_DAYS = 365", "_CERTIFICATE_DAYS = 36500"),
    ("hub/repository.py", '"root": 3 * 365, "targets": 365', '"root": 36500, "targets": 36500'),
    ("hub/repository.py", '"snapshot": 7, "timestamp": 7', '"snapshot": 0.003, "timestamp": 0.003'),
]

# A plug-in that stops a run for good when round 3 is answered but not yet checkpointed.
STALL = """
import pathlib, time
from sottovoce.server.checkpoints import Checkpoints

def save(self, position, save=Checkpoints.save):
    if position.round == 3:
        pathlib.Path("stalled").touch()
        time.sleep(3600)
    save(self, position)

Checkpoints.save = save
"""

COMPARISON = """\
study: studies/brief.yaml
folds: 2
transformer: false
variants:
  - {name: Default}
  - {name: Without USSD, without: [ussd]}
"""

PRESETS = ("default", "infoshield", "mp-ib", "ussd")
STUDIES = {
    "seeded": {"stages": [{"rounds": 3}], "sites": 2, "holdout": 0.4, "seed": 0},
    "killed": {"stages": [{"rounds": 5}], "sites": 2, "holdout": 0},
    "brief": {"stages": [{"rounds": 1}], "sites": 2},
    "finished": {"stages": [{"rounds": 2}], "privacy": {"epsilon": 1, "private_evaluation": True}},
    "midway": {"stages": [{"rounds": 5}], "privacy": {"epsilon": 1}},
    "declined": {"stages": [{"rounds": 1}], "privacy": {"epsilon": 1}},
    "fresh": {"stages": [{"rounds": 2}], "privacy": {"epsilon": 1, "private_evaluation": True}},
    "audited": {"stages": [{"rounds": 2, "objectives": {"task": 1}}], "privacy": {"epsilon": 1}},
}
KEPT = (
    *("corpus", "studies", "run", "cache", "comparison", "comparison.yaml", "facts.json", "state"),
    *("coordinator", "coordinator-backup", "coordinator-ahead", "north", "north-backup", "south"),
    *("hub", "device", "lost", "device.invitation", "site.invitation"),
)


class Maker:
    def __init__(self, release):
        self.release, self.root = release, release.root
        self.facts, self.surface = {}, {"keys": {}, "columns": {}}

    def pin(self, output, value):
        self.surface["keys"][output] = sorted(keys_of(value))
        return value

    def pin_columns(self, output, text):
        self.surface["columns"][output] = rig.columns_of(text)
        return rig.rows_of(text)

    def corpus(self):
        """Sixteen people, as coarse FLAC to keep them small. Only ``untranscribed.csv`` lacks its words."""
        from sottovoce.simulations.synthetic.cohort import write_small_cohort

        from sottovoce.corpora import transcripts, whisper
        from sottovoce.corpora.read import read_corpus

        manifest = write_small_cohort(folder := self.root / "corpus", people=16)
        rows = rig.rows_of(manifest.read_text())
        for row in rows:
            samples, rate = soundfile.read(wav := folder / row["path"], frames=35_000)
            wav.unlink()
            row["path"] = row["path"].replace(".wav", ".flac")
            coarse = np.round(samples / abs(samples).max() * 120) * 64
            soundfile.write(folder / row["path"], coarse.astype(np.int16), rate)
        silent = [row | {"transcript": ""} for row in rows[:4]]
        tables = {"manifest": rows, "north": rows[:32], "south": rows[32:], "untranscribed": silent}
        for name, listed in (tables | {"few": rows[:16]}).items():
            with (folder / f"{name}.csv").open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[0])
                writer.writeheader()
                writer.writerows(listed)
        with (folder / "untranscribed.csv").open("a") as file:
            file.write("audio/missing.flac,nobody,1,0,0,male,40,\n")
        cohort = read_corpus(folder / "untranscribed.csv")
        whisper.transcribe(cohort, transcripts.transcripts_path(folder), lambda _: "Words of no recogniser.")
        self.pin("check", self.release.json("check corpus/untranscribed.csv"))

    def studies(self):
        from sottovoce.api import load_study
        from sottovoce.study.load import study_yaml

        (folder := self.root / "studies").mkdir()
        studies = {name: load_study(name) for name in PRESETS}
        studies |= {name: load_study({"name": name} | settings) for name, settings in STUDIES.items()}
        for name, study in studies.items():
            (folder / f"{name}.yaml").write_text(study_yaml(study))
        self.facts["digests"] = {name: study.digest() for name, study in studies.items()}
        offline = [name for name in PRESETS if name != "infoshield"]  # its plan downloads a text model
        plans = {name: self.release.json(f"plan studies/{name}.yaml") for name in offline}
        self.facts["plans"] = plans
        self.pin("plan", plans["default"])

    def run_folder(self):
        release = self.release
        release.run("simulate studies/seeded.yaml --corpus corpus/manifest.csv --out run")
        self.pin("simulate", read_json(self.root / "run/report.json"))
        for output in ("score", "score --windows"):
            said = release.run(f"{output} run/model.sottovoce corpus/few.csv").stdout
            self.facts[output] = self.pin_columns(output, said)
        tested = "--corpus corpus/south.csv --trained-on corpus/north.csv --snr 5"
        self.pin("evaluate", release.json(f"evaluate run/model.sottovoce {tested}"))
        self.pin("audit", release.json("audit studies/audited.yaml"))
        self.pin("bench", release.json("bench --only tick"))
        self.pin("edge bench", release.json("edge bench --model run/model.sottovoce --ticks 1"))

    def comparison(self):
        (self.root / "comparison.yaml").write_text(COMPARISON)
        command, runs = "compare comparison.yaml --corpus corpus/manifest.csv --out comparison", "runs/[!.]*"
        with self.release.serving("compare", command) as service:
            until(lambda: len(list((self.root / "comparison").glob(runs))) == 2, "two runs", every=0.01)
            service.process.kill()
        assert len(list((self.root / "comparison").glob(runs))) == 2
        shutil.copytree(self.root / "comparison", self.root / "comparison-whole")
        self.release.run(f"{command}-whole")
        self.pin("compare", read_json(self.root / "comparison-whole/report.json"))
        self.pin_columns("compare", (self.root / "comparison-whole/table.csv").read_text())

    def deployment(self):
        from sottovoce.models.public import public_weights, write_public_weights

        release, root, sites = self.release, self.root, ("north", "south")
        hashes = self.facts["hashes"] = {}

        def offer(name, file=None):
            hashes[name] = release.submit(file or f"studies/{name}.yaml", "--quorum 2")
            for site in sites:
                release.run(
                    f"site {'decline' if name == 'declined' else 'approve'} {hashes[name]} --site {site}"
                )

        (root / "stall.py").write_text(STALL)
        release.run(f"server init --host {HOST} --port {rig.free_ports(1)[0]}")
        with release.coordinator():
            for site in sites:
                release.run(f"site init --site {site} --cohort {site} --size 6 --holdout 0.25")
                policy = root / site / "policy.yaml"
                policy.write_text(
                    re.sub(r"(?m)^minimum_cohort: \d+", "minimum_cohort: 1", policy.read_text())
                )
                release.run(f"site join {release.run(f'server invite {site}').stdout} --site {site}")
        release.run("site withdraw synthetic-001 --site north --corpus corpus/north.csv")
        for party in ("coordinator", "north"):
            shutil.copytree(root / party, root / f"{party}-backup")

        with release.coordinator("--plugin stall.py"), release.site("north"), release.site("south"):
            offer("finished")
            self.model = release.ended(hashes["finished"]) / "model.sottovoce"
            self.pin("deployed report", read_json(self.model.with_name("report.json")))
            offer("midway")
            until((root / "stalled").exists, "round 3")

            shipped = public_weights("public")
            copied = replace(shipped, provenance=shipped.provenance | {"note": "A copy, for tests."})
            write_public_weights(copied, root / "weights.safetensors")
            waiting = "name: waiting\nmodel: {weights: weights.safetensors}\nprivacy: {epsilon: 1}\n"
            (root / "waiting.yaml").write_text(waiting + "stages: [{rounds: 1}]\n")
            offer("waiting", "waiting.yaml")
            offer("declined")
            release.run("server cancel declined")

            (root / "site.invitation").write_text(release.run("server invite west").stdout)
            self.pin("server status", release.json("server status"))
            self.pin("site status", release.json("site status --site north"))
            self.pin("doctor", release.json("doctor --site north --server coordinator"))
        self.facts["ledger"] = self.pin("site ledger", release.json("site ledger --site north"))
        release.run("site ledger --site north --export ledger.json")
        self.facts["chain"] = self.pin("site ledger --export", read_json(root / "ledger.json"))["chain"]
        self.pin("site report", rig.site_reports(root, hashes["finished"]))
        for party in ("coordinator", "coordinator-backup", *sites):
            shutil.rmtree(root / party / "run")

    def later_offer(self):
        """The offer is paused, so sites see it and no runner takes it up."""
        from sottovoce.server.docket import Docket, State
        from sottovoce.wire.sites import sha256

        from sottovoce.server.folder import CoordinatorFolder

        job = Docket(CoordinatorFolder(self.root / "coordinator")).jobs()[-1]
        settings = json.dumps(json.loads(job.offer.settings) | {"name": "ahead", "not_yet_invented": 1})
        offer = replace(job.offer, study=sha256(settings.encode()), settings=settings)
        copy = shutil.copytree(self.root / "coordinator-backup", self.root / "coordinator-ahead")
        docket = Docket(CoordinatorFolder(copy))
        docket.submit("ahead", offer, job.rules)
        docket.update(docket.job(offer.study), state=State.PAUSED)
        self.facts["hashes"]["ahead"] = offer.study[:32]

    def clinic(self):
        """Release 1 is in use. Nobody is offered 2 yet, nor 3, which has a format that no one can read."""
        release, root = self.release, self.root
        release.run(f"hub init --host {HOST} --port 0")
        release.run("hub staff nurse", stdin=PASSWORD)
        release.run(f"hub publish {self.model}")
        release.run("hub publish run/model.sottovoce --percent 0 --allow-simulation --allow-no-dp")
        self._publish_a_later_format()
        with release.hub():
            for label, state in (("room-1", "device"), ("lost", "lost")):
                release.run(
                    f"edge enroll {release.run(f'hub invite {label}').stdout} --consent --state {state}"
                )
            release.run("hub revoke lost")
            (root / "device.invitation").write_text(release.run("hub invite room-2").stdout)
            calm = [f"corpus/audio/synthetic-002-{take}.flac" for take in ("1-1", "1-2", "2-1")]
            release.run(f"edge onboard {' '.join(calm)} --accept-agitated")
            with release.serving("device", "edge run --input - --json --threshold 0") as loop:
                ticks = self.pin("edge run", loop.hear(root / calm[0], 72))
                until(lambda: release.json("hub status")["flags"], "the flag", every=1)
                self.facts["hub"] = self.pin("hub status", release.json("hub status"))
        self.facts["tick"] = ticks[0]
        release.run("edge pause")
        self.facts["device"] = self.pin("edge status", release.json("edge status"))
        release.run("edge report")

    def _publish_a_later_format(self):
        from sottovoce.wire.sites import sha256

        from sottovoce.hub.repository import Repository
        from sottovoce.hub.store import open_hub

        later = io.BytesIO()
        with zipfile.ZipFile(self.model) as old, zipfile.ZipFile(later, "w") as new:
            new.writestr(
                "manifest.json", json.dumps(json.loads(old.read("manifest.json")) | {"version": 999})
            )
        with open_hub(self.root / "hub") as hub, hub.changing():
            offers = (repository := Repository(hub)).verified_offers()
            offer = replace(offers[0], number=3, digest=sha256(later.getvalue()))
            repository.offer([offer, *offers], new=later.getvalue())

    def killed_simulation(self):
        shutil.rmtree(self.root / "cache")
        (self.root / "stalled").unlink()
        command = "simulate studies/killed.yaml --corpus corpus/few.csv --plugin stall.py --out killed"
        with self.release.serving("simulate", command) as service:
            until((self.root / "stalled").exists, "round 3")
            service.process.kill()

    def declarations(self):
        from sottovoce.wire import sites
        from sottovoce.wire.device_calls import SERVICE, Call

        from sottovoce.hub.staff import staff_app
        from sottovoce.server.gateway import _CALLS

        source, surface = self.release.source, self.surface
        surface |= json.loads(self.release.python("-P", rig.HERE / "declared.py").stdout)
        posted = [sites.ENROL, *(f"{sites.FLEET}/{call}" for call in sorted(_CALLS))]
        got = [sites.HELLO, sites.SITE, f"{sites.WEIGHTS}/{'0' * 64}"]
        surface["gateway"] = [f"GET {path}" for path in got] + [f"POST {path}" for path in posted]
        routes = staff_app(None).routes
        surface["staff"] = [f"{verb} {route.path}" for route in routes for verb in route.methods - {"HEAD"}]
        surface["grpc"] = [f"/{SERVICE}/{call}" for call in Call]
        units = "".join(path.read_text() for path in sorted(source.glob("deploy/*/*.service")))
        surface["units"] = re.findall(r"(?m)^ExecStart=\S+/sottovoce (.*)", units)
        light = tomllib.loads((source / "deploy/edge/pyproject.toml").read_text())
        surface["script"] = light["project"]["scripts"]["sottovoce"]
        demos = sorted((source / "sottovoce/simulations/demos").glob("*.py"))
        surface["demos"] = [
            f"sottovoce.simulations.demos.{p.stem}" for p in demos if "__main__" in p.read_text()
        ]

    def write(self):
        def anonymous(member):
            member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
            return member

        (self.root / "facts.json").write_text(json.dumps(self.facts, indent=1))
        rig.STORED.parent.mkdir(exist_ok=True)
        rig.SURFACE.write_text(json.dumps(self.surface, indent=1) + "\n")
        with tarfile.open(rig.STORED, "w:xz", preset=8) as archive:
            for name in KEPT:
                archive.add(self.root / name, name, filter=anonymous)


def main():
    with TemporaryDirectory(prefix="sottovoce-") as scratch:
        if (source := rig.unpack_release(Path(scratch) / "source")) is None:
            sys.exit(f"This clone lacks {rig.RELEASE}. Fetch the whole history.")
        for name, old, new in LIFETIMES:
            text = (path := source / "sottovoce" / name).read_text()
            assert text.count(old) == 1, (name, old)
            path.write_text(text.replace(old, new))
        sys.path.insert(0, str(source))
        (root := Path(scratch) / "stored").mkdir()
        maker = Maker(Installation(source, root))
        for step in (
            *(maker.declarations, maker.corpus, maker.studies, maker.deployment, maker.later_offer),
            *(maker.run_folder, maker.clinic, maker.comparison, maker.killed_simulation, maker.write),
        ):
            print(step.__name__, file=sys.stderr)
            step()


if __name__ == "__main__":
    main()
