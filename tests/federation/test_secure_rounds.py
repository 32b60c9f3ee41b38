"""A deployment's masked rounds, in one process and on a clock that only waiting moves."""

import math
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from sottovoce.audio.cache import FeatureCache
from sottovoce.audit.rig import arrays_of
from sottovoce.client.app import client_app
from sottovoce.client.peers import set_rules
from sottovoce.client.prepare import People
from sottovoce.client.site import Site
from sottovoce.corpora.speech import find_speech
from sottovoce.errors import SottovoceError
from sottovoce.privacy.masks import Masks
from sottovoce.privacy.randomness import SeededRandomness
from sottovoce.progress import SILENT, Progress
from sottovoce.protocol.messages import CONSTANTS, PACKED, SiteCard, packed
from sottovoce.server import participation
from sottovoce.server.app import server_app
from sottovoce.server.checkpoints import CheckpointFile
from sottovoce.server.study_queue import Rules
from sottovoce.server.transport import NetworkTransport
from sottovoce.simulations.local_engine import PARTITION, InProcessGrid
from sottovoce.simulations.training import pin_each_other, throwaway_folder
from sottovoce.strategies import aggregation_for
from sottovoce.tasks import TASKS
from tests.privacy.helpers import quick_study
from tests.privacy.test_masks import KEYS, PRIVATE

SECURE = {"aggregation": "secure", "largest_roster": 4}
STUDY = quick_study(privacy=SECURE, stage={"rounds": 4})
CARDS = [
    SiteCard(name=name, size=size, tasks=tasks)
    for name, size, tasks in [("a", 5, TASKS), ("b", 20, TASKS[:1]), ("c", 10, ()), ("d", 10, TASKS)]
]


class Federation(InProcessGrid, Progress):
    """It is also the coordinator's roster and status. ``network`` may change or lose a reply on its way."""

    def __init__(self, root, study, speakers=()):
        super().__init__(client_app(lambda context: self.sites[context.node_config[PARTITION]]), len(CARDS))
        self.study, self.checkpoints = study, CheckpointFile(root / "checkpoint")
        self.folders = [throwaway_folder(root, study, card) for card in CARDS]
        pin_each_other(self.folders)
        self.sites = [
            Site(
                study,
                TASKS,
                People(training=speakers[at::4], cache=FeatureCache()),
                folder,
                shared_batches=True,
            )
            for at, folder in enumerate(self.folders)
        ]
        self.nodes = dict(zip("abcd", self.get_node_ids(), strict=True))
        self.now, self.standings, self.warnings, self.asked = 0.0, {}, [], defaultdict(list)

    def train(self, network=lambda site, number, reply: reply, quorum=3):
        def quorum_of(grid):
            return participation.Quorum(NetworkTransport(grid, 10, lambda: self.nodes), self, self)

        self.network, results = network, []
        self.job = SimpleNamespace(rules=Rules(quorum=quorum, deadline_seconds=10, wait_seconds=30))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(participation, "time", SimpleNamespace(monotonic=lambda: self.now))
            self.serve(
                server_app(
                    self.study, results.append, self, checkpoints=self.checkpoints, participation_of=quorum_of
                )
            )
        return results[0]

    def send_and_receive(self, messages, *, timeout=None):
        replies = []
        for message, reply in zip(messages, super().send_and_receive(messages), strict=True):
            site = "abcd"[self.get_node_ids().index(message.metadata.dst_node_id)]
            constants = message.content[CONSTANTS]
            if message.metadata.message_type == MessageType.TRAIN:
                self.asked[constants["round"]].append((len(constants.get("roster", ())), constants[PACKED]))
            self.request = message
            replies.append(self.network(site, constants.get("round"), reply))
        return list(filter(None, replies))

    def rosters(self):
        """Return each round's size, having checked that no round was ever asked in two ways."""
        assert all(len(set(requests)) == 1 for requests in self.asked.values())
        return [requests[0][0] for requests in self.asked.values()]

    def charges(self):
        return [folder.ledger.state().charges.total() for folder in self.folders]

    def members(self):
        return [SimpleNamespace(name=name, active=True) for name in self.nodes]

    def pause(self, seconds):
        self.now += seconds

    def heard(self, standings, request=None):
        self.standings |= standings

    def warn(self, text):
        self.warnings.append(text)

    check = say = convened = reached = lambda *_: None


@pytest.fixture
def sites(tmp_path):
    return Federation(tmp_path, STUDY)


def test_without_noise_it_trains_the_model_that_local_aggregation_does(tmp_path_factory, small_cohort):
    speakers = find_speech(small_cohort.participants[:6], STUDY.front_end.frames, FeatureCache(), SILENT)[0]

    def weights(**privacy):
        study = quick_study(privacy={"epsilon": math.inf} | privacy, seed=0)
        trained = Federation(tmp_path_factory.mktemp("run"), study, speakers).train()
        return np.concatenate([value for _, value in sorted(trained.checkpoint.finished.items())], axis=None)

    local = weights()
    assert np.abs(weights(**SECURE) - local).max() < 1e-5


def test_each_tensor_is_divided_by_the_people_of_the_sites_that_train_it_and_its_noise_is_told():
    def trains(tasks):
        return {name: (4000,) for name in (*TASKS, "untrained") if tasks is None or name in tasks}

    study = quick_study(privacy=SECURE, stage={"clip_norm": 0.5})
    aggregation = aggregation_for(study, 0, trains)
    replies = {
        card: aggregation.reply(
            torch.full((4000 * len(card.tasks),), 0.01, dtype=torch.float64),
            card,
            SeededRandomness(0, card.name),
            Masks(private=private, roster=KEYS[:4], context=b""),
        )
        for card, private in zip(CARDS, PRIVATE, strict=False)
    }
    averages, noise = aggregation.average(replies), aggregation.release.noise_multiplier * math.sqrt(4 / 3)
    assert list(averages) == list(TASKS) and not trains(CARDS[2].tasks)
    for task, people in zip(TASKS, (35, 15), strict=True):
        assert averages[task].noise == pytest.approx(noise / people)
        assert averages[task].gradient.std() == pytest.approx(noise / people, rel=0.03)


def test_a_late_reply_is_asked_for_again_at_no_cost(sites):
    trained = sites.train(
        lambda site, number, reply: None if (site, number) == ("b", 1) and sites.now < 5 else reply
    )
    assert sites.rosters() == sites.charges() == list(trained.checkpoint.used.values()) == [4] * 4
    assert sites.now >= 5 and not sites.warnings


def test_a_site_that_drops_out_spends_the_round_and_is_taken_back(sites):
    def network(site, number, reply):
        return None if site == "b" and 1 in sites.asked and 2 not in sites.asked else reply

    trained = sites.train(network)
    assert sites.rosters() == [4, 4, 3, 4] and sites.charges() == [4, 3, 4, 4]
    assert trained.checkpoint.used == {"a": 3, "b": 2, "c": 3, "d": 3}
    assert sites.asked[0][0][1] != sites.asked[1][0][1] == sites.asked[2][0][1]  # the same weights go on
    assert len(sites.warnings) == 1 and "Round 2 is lost" in sites.warnings[0]


def test_a_site_that_answers_the_roll_call_and_no_round_costs_two_rounds_only(sites):
    trained = sites.train(lambda site, number, reply: None if site == "b" and number is not None else reply)
    assert sites.rosters() == [4, 4, 3, 3] and trained.checkpoint.used == dict.fromkeys("acd", 2)


def test_a_round_is_kept_open_while_the_rest_make_no_quorum(sites):
    with pytest.raises(
        SottovoceError, match=r"Round 2 needs every site of its roster\. b: .* Nothing is lost"
    ):
        sites.train(lambda site, number, reply: None if (site, number) == ("b", 1) else reply, quorum=4)
    assert sites.train(quorum=4).checkpoint.used == dict.fromkeys("abcd", 4) and sites.charges() == [4] * 4


def test_a_killed_coordinator_repeats_the_open_roster_though_another_site_has_come(sites):
    def network(site, number, reply):
        if number == 2:
            raise KeyboardInterrupt
        return None if site == "b" and 1 in sites.asked else reply

    with pytest.raises(KeyboardInterrupt):
        sites.train(network)
    assert sites.train().checkpoint.used == {"a": 3, "b": 2, "c": 3, "d": 3}
    assert sites.rosters() == [4, 4, 3, 4] and sites.charges() == [4, 3, 4, 4]


def test_a_site_that_a_peer_has_not_pinned_is_left_out_and_wastes_no_round(sites):
    set_rules(sites.folders[1], peers=sites.folders[1].policy().peers[1:])
    with pytest.raises(SottovoceError, match="a: it and b have not both pinned each other's keys"):
        sites.train(quorum=4)
    assert sites.charges() == [0] * 4
    assert sites.train().checkpoint.used == dict.fromkeys("bcd", 4) and sites.charges() == [0, 4, 4, 4]


def test_a_sum_whose_masks_do_not_cancel_is_discarded(sites):
    def network(site, number, reply):
        if (site, number) != ("b", 1):
            return reply
        arrays = {name: np.asarray(words ^ np.uint64(2**40)) for name, words in arrays_of(reply).items()}
        return Message(
            RecordDict({CONSTANTS: ConfigRecord({PACKED: packed(arrays)})}), reply_to=sites.request
        )

    assert sites.train(network).checkpoint.used == dict.fromkeys("abcd", 3)
    assert sites.asked[1][0] == sites.asked[2][0] and "Round 2 of adapt is discarded" in sites.warnings[0]
