"""A real deployment. Its services are processes; its short commands run here, to save their imports."""

import csv
import io
import json
import os
import signal
import zipfile
from contextlib import contextmanager
from pathlib import Path

import safetensors.numpy
import yaml

from examples.deployment import COORDINATOR, LocalDeployment
from sottovoce.client.folder import SiteFolder
from sottovoce.corpora.read import read_corpus
from sottovoce.net.supervision import running
from sottovoce.resolver import load_study
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.simulations.simulate import simulate

FAULTS = Path(__file__).with_name("site_faults.py")
PEOPLE_AT_A_SITE = 4
QUICK = {"windows_per_person": 8, "objectives": {"task": 1}, "train": {"adapter": 1, "state": 1, "heads": 1}}
NOISELESS = {"privacy": {"epsilon": "inf"}, "seed": 0, "holdout": 0}


class Rig(LocalDeployment):
    def __init__(self, root, host="127.0.0.1"):
        super().__init__(root, host)
        self.sites = []

    @property
    def folder(self):
        return CoordinatorFolder(self.root / COORDINATOR)

    def partition(self, manifest, sites):
        """Write a manifest for each site, and one of them all for a simulation."""
        self.sites, rows = list(sites), list(csv.DictReader(manifest.read_text().splitlines()))
        people = sorted({row["participant"] for row in rows})
        for row in rows:
            row["site"] = sites[people.index(row["participant"]) // PEOPLE_AT_A_SITE]
            row["path"] = manifest.parent / row["path"]
        for name in (*sites, "all"):
            with (self.root / f"{name}.csv").open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[0])
                writer.writeheader()
                writer.writerows(row for row in rows if name in (row["site"], "all"))

    def add_test_site(self, site, *joining):
        options = ["--size", PEOPLE_AT_A_SITE, "--holdout", 0, "--cap", "inf", "--test-data"]
        self.add_site(site, *options, joining=joining)
        self.set_policy(site, minimum_cohort=1, reply_time_scale=0.001)

    def start_test_site(self, site, under=()):
        self.start_site(site, self.root / f"{site}.csv", "--plugin", FAULTS, under=under)

    def set_policy(self, site, **rules):
        path = self.root / site / "policy.yaml"
        path.with_suffix(".new").write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | rules))
        path.with_suffix(".new").replace(path)

    def write_study(self, name, rounds=3, stage=QUICK, **settings):
        """Unless asked, it has local noise and no histograms, so a site's charges are its rounds."""
        path = self.root / f"{name}.yaml"
        plain = {"calibration": 0, "cohort_table": 0, "private_evaluation": False, "aggregation": "local"}
        settings["privacy"] = plain | settings.get("privacy", {})
        settings.setdefault("model", {"backbone": "compact"})  # which starts sooner
        path.write_text(yaml.safe_dump({"name": name, "stages": [stage | {"rounds": rounds}], **settings}))
        return path

    def begin(self, study, *options, approving=None):
        """Submit a study, have the sites approve it, and return its hash."""
        hash_ = self.submit(study, "--wait", 240, *options)
        for site in self.sites if approving is None else approving:
            self.at(site, "approve", hash_)
        return hash_

    def finished(self, hash_):
        """Wait for a study to finish, and return how many of each site's replies are in it."""
        study = self.ended(hash_)
        assert study["state"] == "finished", study["message"]
        return {site["name"]: site["rounds"] for site in study["sites"]}

    def site_state(self, site):
        return next(one for one in self.status()["sites"] if one["name"] == site)

    def until_site_is(self, site, state):
        self.until(lambda: self.site_state(site)["state"] == state, f"{site} to be {state}")

    def result(self, hash_, name):
        return Path(self.study(hash_)["folder"]) / name

    def charged(self, hash_):
        """Return each site's charges for a study, having checked that no round has two."""
        counts = {}
        for site in self.sites:
            entries = SiteFolder(self.root / site, self.root / "state" / "marks").ledger.entries()
            charges = [(entry.request[:32], json.loads(entry.event)) for entry in entries]
            paid = [
                (round_, one["group"]) for round_, one in charges if one.get("study", "").startswith(hash_)
            ]
            assert len(set(paid)) == len(paid)
            counts[site] = len({round_ for round_, _ in paid})
        return counts

    def events(self, hash_, kind):
        found = [event["facts"] for event in self.folder.events.read() if event["kind"] == kind]
        return [facts for facts in found if facts["study"].startswith(hash_)]

    @contextmanager
    def held(self, site, round_):
        """Hold a site up in a round, after its charge. Yields a wait for that to happen."""
        order, reached = self.root / f"{site}.fault", self.root / f"{site}.reached"
        order.write_text(str(round_))
        try:
            yield lambda: self.until(reached.exists, f"{site} to reach round {round_}")
        finally:
            order.unlink()
            reached.unlink(missing_ok=True)

    def processes(self, service):
        return self.until(lambda: running(self.root / service / "run"), f"{service} to start")["processes"]

    def kill(self, service):
        """SIGKILL a service's supervisor, and see that its processes go with it."""
        children, supervisor = self.processes(service).values(), self.services.pop(service)
        supervisor.kill()
        supervisor.wait()
        self.until(lambda: not any(map(alive, children)), f"the processes of {service} to end")

    def kill_child(self, service, name):
        os.kill(self.processes(service)[name], signal.SIGKILL)

    def simulated(self, study):
        """Return the trained tensors that a simulation of the same study and people ships."""
        settings = load_study(str(study))
        return tensors(simulate(settings, [read_corpus(self.root / "all.csv")]).bundle)

    def deployed(self, hash_):
        return tensors(self.result(hash_, "model.sottovoce").read_bytes())


def alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def tensors(bundle):
    return safetensors.numpy.load(zipfile.ZipFile(io.BytesIO(bundle)).read("heads-0.safetensors"))


def largest_gap(one, other):
    assert one.keys() == other.keys()
    return max(float(abs(one[name].astype(float) - other[name].astype(float)).max()) for name in one)
