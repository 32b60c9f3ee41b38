"""A coordinator and its sites in one process, on a clock that only waiting moves.

The folder, the queue, the runner, the status and the sites with their ledgers are real. The network is not.
"""

import time
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

from flwr.app import MessageType

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.app import client_app
from sottovoce.client.prepare import People, site_of
from sottovoce.protocol.announcements import Announcement
from sottovoce.protocol.flower.presence import Presence
from sottovoce.protocol.flower.simulation_grids import PARTITION, InProcessGrid
from sottovoce.protocol.messages import CONSTANTS, PACKED, SiteCard, SiteKeys, unpacked
from sottovoce.resolver import load_study
from sottovoce.server import runner, status, submission
from sottovoce.server.folder import create_coordinator
from sottovoce.server.progress import StudyProgress
from sottovoce.server.registry import SiteRegistry
from sottovoce.server.results import deployment_report
from sottovoce.server.site_states import SiteStates
from sottovoce.server.study_queue import QuorumRules, StudyQueue
from sottovoce.simulations.training import pin_each_other, throwaway_folder
from sottovoce.strategies.federation import for_real_sites, for_sites
from sottovoce.tasks import TASKS

DEADLINE = 10
STAGE = {"windows_per_person": 8, "objectives": {"task": 1}, "train": {"state": 1, "heads": 1}}
_ONLY_GRADIENTS = {"calibration": 0, "cohort_table": 0, "private_evaluation": False}
_FAR_AHEAD = time.time_ns() + 10**15


def small_study(rounds=4, *, privacy=None, **settings):
    """Return a study that releases only gradients, unless told otherwise."""
    usual = {"name": "small", "model": {"backbone": "compact"}, "stages": [STAGE | {"rounds": rounds}]}
    return load_study(usual | settings | {"privacy": _ONLY_GRADIENTS | (privacy or {})})


class Federation(InProcessGrid):
    """Sites that have joined, pinned each other and approved one study.

    ``before(site, round)`` is called as a round's request reaches a site, and ``after(site, round, reply)``
    returns what arrives of its reply. Rounds count from 1, and a roll call is round 0.
    """

    def __init__(self, root, monkeypatch, study, names="abcd", speakers=()):
        app = client_app(lambda context: self.sites[names[context.node_config[PARTITION]]])
        super().__init__(app, len(names))
        self.study = for_real_sites(for_sites(study, len(names)))
        self.folder = create_coordinator(root / "coordinator", ["127.0.0.1"], 8443)
        self.folder.run.mkdir()
        self.queue = StudyQueue(self.folder)
        self.nodes = dict(zip(names, self.get_node_ids(), strict=True))
        cards = [SiteCard(name=name, size=10, tasks=TASKS) for name in names]
        self.folders = {card.name: throwaway_folder(root, self.study, card) for card in cards}
        pin_each_other(list(self.folders.values()))
        self.sites = {}
        for index, (name, folder) in enumerate(self.folders.items()):
            people = People(training=speakers[index :: len(names)], cache=FeatureCache())
            self.sites[name] = site_of(self.study, TASKS, people, folder, shared_batches=True)
            self._join(name)
        self.now = 0.0
        self.offline = set()
        self.before = lambda site, round_: None
        self.after = lambda site, round_, reply: reply
        self.while_waiting = lambda: None
        self.requests = defaultdict(set)  # by part and round: each roster and weights that were asked for
        self.sent = defaultdict(list)  # by site: its part, round and arrays, for each reply that it made
        self.trained = None
        self.hub = None
        self._stand_in_for_the_network(monkeypatch)

    def run_study(self, quorum=3, wait=100):
        """Submit the study, run it until it stops, and return its status."""
        rules = QuorumRules(quorum=quorum, deadline_seconds=DEADLINE, wait_seconds=wait, synthetic=True)
        submission.submit(self.folder, self.study, rules)
        return self.restart()

    def restart(self):
        """Do as a runner that has just started."""
        link = SimpleNamespace(run=lambda app: nullcontext((None, None)))
        runner.Runner(self.folder, link, self.hub).conduct(self.queue.next())
        return self.status()

    def finish(self):
        submission.request_finish(self.folder, self.queue.find(self.study.name, or_cancelled=True))
        return self.restart()

    def status(self):
        return status.status_of(self.folder)["studies"][0]

    def report(self):
        return deployment_report(self.study, self.trained, {}, None, synthetic=True)

    def stop(self, site):
        self.offline.add(site)
        Presence(self.folder.run).signed_off(self.nodes[site]).set(_FAR_AHEAD)

    def start(self, site):
        self.offline.discard(site)
        Presence(self.folder.run).signed_off(self.nodes[site]).set(1)
        Presence(self.folder.run).seen(self.nodes[site]).set(_FAR_AHEAD)

    def announce(self, site, *, approved=True, can_work=True):
        decisions = {} if approved is None else {self.study.digest(): approved}
        keys = SiteKeys(key="", peers=())
        announcement = Announcement(keys=keys, decisions=decisions, can_work=can_work)
        SiteStates(self.folder).note_announcement(SiteRegistry(self.folder).holder(site), announcement)

    def charges(self):
        return {name: folder.ledger.state().charges.total() for name, folder in self.folders.items()}

    def used(self):
        return {site["name"]: site["rounds"] for site in self.status()["sites"]}

    def roster_sizes(self):
        """Return each round's roster's size, having checked that no round was asked for in two ways."""
        assert all(len(ways) == 1 for ways in self.requests.values())
        return [len(roster) for ((roster, _),) in self.requests.values()]

    def send_and_receive(self, messages, *, timeout=None):
        names = {node: name for name, node in self.nodes.items()}
        for message in messages:
            site = names[message.metadata.dst_node_id]
            constants = message.content[CONSTANTS]
            round_ = 0
            if message.metadata.message_type == MessageType.TRAIN:
                round_ = constants["round"] + 1
                asked = (tuple(constants.get("roster", ())), constants[PACKED])
                self.requests[constants["part"], round_].add(asked)
                self.before(site, round_)
            if site in self.offline:
                continue
            (reply,) = super().send_and_receive([message])
            if round_ and not reply.has_error():
                self.sent[site].append(
                    (constants["part"], round_, unpacked(reply.content[CONSTANTS][PACKED]))
                )
            self.request = message
            if reply := self.after(site, round_, reply):
                yield reply

    def _join(self, name):
        registry = SiteRegistry(self.folder)
        registry.enrol(registry.invite(name, hours=1).secret, name)
        registry.note_node(name, self.nodes[name])
        Presence(self.folder.run).seen(self.nodes[name]).set(_FAR_AHEAD)
        self.announce(name)

    def _stand_in_for_the_network(self, monkeypatch):
        def pause(progress, seconds):
            self.now += seconds
            progress.check()
            self.while_waiting()

        def grid(client, run, presence, enrolled, check):
            self.check = check
            return self

        def keep(study, trained, *, synthetic):
            self.trained = trained
            return {}

        monkeypatch.setattr(StudyProgress, "now", lambda _: self.now)
        monkeypatch.setattr(StudyProgress, "pause", pause)
        monkeypatch.setattr(runner, "LinkGrid", grid)
        monkeypatch.setattr(runner, "result_files", keep)
        monkeypatch.setattr(status, "running", lambda _: {"page": "", "processes": {}})
