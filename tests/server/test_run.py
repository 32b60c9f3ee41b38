"""The ServerApp and the ClientApp together, with every message recorded."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Error, Message, MessageType, RecordDict

from sottovoce.audio.cache import FeatureCache
from sottovoce.audit.rig import Probe, arrays_of, nudged_weights
from sottovoce.client import app
from sottovoce.client.prepare import People
from sottovoce.corpora.speech import find_speech
from sottovoce.errors import SottovoceError
from sottovoce.methods.site_gradients import SiteGradients
from sottovoce.privacy.budget import Group, epsilon_spent
from sottovoce.progress import SILENT, Progress
from sottovoce.protocol.messages import (
    CONSTANTS,
    PACKED,
    Refusal,
    RefusedError,
    RoundRequest,
    SiteCard,
    packed,
)
from sottovoce.server.app import server_app
from sottovoce.server.checkpoints import CheckpointFile
from sottovoce.server.transport import Transport
from sottovoce.simulations.local_engine import PARTITION, InProcessGrid, federate
from sottovoce.simulations.training import throwaway_sites
from sottovoce.tasks import TASKS
from tests.support.studies import compact_study

pytestmark = pytest.mark.slow

STUDY = compact_study()
EXACT = compact_study(privacy={"epsilon": math.inf}, seed=0)
SECRET = "patient-0042.wav"


@pytest.fixture(scope="module")
def speakers(small_cohort):
    return find_speech(small_cohort.participants, STUDY.front_end.frames, FeatureCache(), SILENT)[0]


@pytest.fixture
def sites(speakers):
    """Make a site of three people, who declare ten, for each list of tasks."""

    def made(study, *tasks):
        return [
            make(
                study,
                TASKS,
                SiteCard(name=f"site-{index}", size=10, tasks=own),
                People(
                    training=speakers[index * 3 :][:3],
                    held_out=speakers[9 + index :][:1],
                    cache=FeatureCache(),
                ),
            )
            for index, own in enumerate(tasks)
        ]

    with throwaway_sites() as make:
        yield made


class Run(InProcessGrid, Progress):
    """Trains, and keeps what each side saw. ``tamper`` may change the last site's replies on their way."""

    def __init__(self, study, sites, tamper=lambda request, reply: reply):
        super().__init__(app.client_app(lambda context: sites[context.node_config[PARTITION]]), len(sites))
        self.study, self.tamper = study, tamper
        self.requests, self.replies, self.warnings = [], [], []

    def train(self, **options):
        results = []
        self.serve(server_app(self.study, results.append, self, **options))
        return results[0]

    def send_and_receive(self, messages, *, timeout=None):
        *replies, last = super().send_and_receive(messages)
        self.requests += deepcopy(messages)
        self.replies += [*replies, last]
        return list(filter(None, [*replies, self.tamper(messages[-1], last)]))

    def warn(self, text):
        self.warnings.append(text)


def weights_of(trained, member=0):
    return {name: value.numpy().tobytes() for name, value in trained.speech[member].state_dict().items()}


def test_only_arrays_and_the_declared_constants_leave_a_site(sites):
    study = compact_study(privacy={"private_evaluation": True})
    run = Run(study, sites(study, TASKS, ("agitation",)))
    run.train()
    cards, others = run.replies[:2], run.replies[2:]
    assert [dict(reply.content[CONSTANTS]) for reply in cards] == [
        {"name": "site-0", "size": 10, "tasks": list(TASKS)},
        {"name": "site-1", "size": 10, "tasks": ["agitation"]},
    ]
    assert [list(reply.content) for reply in cards + others] == [[CONSTANTS]] * 10
    assert [list(reply.content[CONSTANTS]) for reply in others] == [[PACKED]] * 8
    assert not any("depression" in name for reply in others[1::2] for name in arrays_of(reply))
    assert {array.dtype.name for reply in others for array in arrays_of(reply).values()} == {"float32"}


@pytest.mark.parametrize(
    "error", [ValueError(SECRET), SottovoceError(SECRET), RefusedError(Refusal.MALFORMED, SECRET)]
)
@pytest.mark.parametrize("guarded", [True, False])
def test_no_exception_text_leaves_a_site(sites, monkeypatch, caplog, error, guarded):
    def fail(request):
        raise error

    def as_flower_does(message, content):
        try:
            return Message(content(), reply_to=message)
        except Exception as raised:
            return Message(Error(2, str(raised)), reply_to=message)

    own = sites(STUDY, TASKS, TASKS)
    own[1].answer = fail
    if not guarded:
        monkeypatch.setattr(app, "_reply", as_flower_does)
    run = Run(STUDY, own)
    run.train()
    sent = {reply.error.reason for reply in run.replies if reply.has_error()}
    assert (sent <= set(Refusal.__members__), SECRET in caplog.text) == (guarded, guarded)
    assert sent and len(run.warnings) == 1 and SECRET not in run.warnings[0]


def changed(change):
    def tamper(request, reply):
        if request.metadata.message_type == MessageType.QUERY:
            return reply
        arrays = {name: change(a) for name, a in arrays_of(reply).items()}
        return Message(RecordDict({CONSTANTS: ConfigRecord({PACKED: packed(arrays)})}), reply_to=request)

    return tamper


def declining(request, reply):
    at_roll_call = request.metadata.message_type == MessageType.QUERY
    return Message(Error(int(Refusal.OUTSIDE_POLICY), "no"), reply_to=request) if at_roll_call else reply


def in_training(instead):
    return lambda request, reply: (
        reply if request.metadata.message_type == MessageType.QUERY else instead(request)
    )


@pytest.mark.parametrize(
    ("tamper", "said"),
    [
        (changed(lambda values: values * np.nan), "not finite"),
        (changed(lambda values: values + 1e3), "larger than clipping and noise"),
        (changed(lambda values: values.ravel()[:1]), "wrong shape"),
        (in_training(lambda request: Message(RecordDict(), reply_to=request)), "cannot be read"),
        (in_training(lambda request: None), "did not reply in time"),
        (
            declining,
            "takes no part: it gave no result (outside policy)",
        ),
    ],
)
def test_a_bad_reply_counts_for_nothing(sites, tamper, said):
    run = Run(EXACT, sites(EXACT, TASKS, TASKS), tamper)
    assert weights_of(run.train()) == weights_of(Run(EXACT, sites(EXACT, TASKS)).train())
    assert len(run.warnings) == 1 and said in run.warnings[0]


def test_a_good_reply_does_count(sites):
    both, alone = (Run(EXACT, sites(EXACT, *[TASKS] * count)).train() for count in (2, 1))
    assert weights_of(both) != weights_of(alone)


def test_a_task_that_no_reply_has_trained_is_an_error_and_not_a_model(sites):
    both = sites(STUDY, ("agitation",), ("depression",))
    with pytest.raises(SottovoceError, match="No site that has depression labels was in any round"):
        Run(STUDY, both, in_training(lambda request: None)).train()


def test_no_usable_reply_is_an_error_and_not_a_model(sites):
    with pytest.raises(SottovoceError, match="No site gave a usable reply in round 1"):
        Run(STUDY, sites(STUDY, TASKS), in_training(lambda request: None)).train()
    with pytest.raises(SottovoceError, match="No site takes part"):
        Run(STUDY, sites(STUDY, TASKS), lambda request, reply: None).train()


def test_two_sites_cannot_share_a_name(sites):
    with pytest.raises(SottovoceError, match="a name of its own"):
        Run(STUDY, sites(STUDY, TASKS) * 2).train()


def test_a_simulation_stops_at_a_fault_that_a_site_would_hide(sites, monkeypatch):
    monkeypatch.setattr(SiteGradients, "clipped_sum", lambda *_: 1 / 0)
    with pytest.raises(SottovoceError, match="A computation failed at site-0"):
        federate(STUDY, sites(STUDY, TASKS), SILENT)


def test_rounds_that_sample_nobody_are_noised_and_charged(speakers, monkeypatch):
    study, drawn, real = (
        compact_study(stage={"rounds": 50, "sample_rate": 0.1}, seed=0),
        [],
        SiteGradients.clipped_sum,
    )
    monkeypatch.setattr(SiteGradients, "clipped_sum", lambda *args: drawn.append(len(args[4])) or real(*args))
    with throwaway_sites() as make:
        people = People(training=speakers[:10], cache=FeatureCache())
        site = make(study, TASKS, SiteCard(name="ten", size=10, tasks=TASKS), people)
        run = Run(study, [site])
        run.train()
        assert site.folder.ledger.state().charges.total() == len(drawn) == 50
    assert 0 in drawn and max(drawn) > 1 and not run.warnings
    assert all(array.all() for reply in run.replies[1:] for array in arrays_of(reply).values())


def test_one_site_serves_round_after_round_with_the_same_names_and_a_growing_epsilon(sites):
    (site,) = sites(STUDY, TASKS)
    probe, weights, spent = Probe(STUDY, site), nudged_weights(STUDY), []
    for number in range(3):
        assert probe.train(weights, number).keys() == weights.keys()
        spent.append(epsilon_spent(site.folder.ledger.state().charges, Group.TRAINING, 1e-5))
    assert 0 < spent[0] < spent[1] < spent[2] == pytest.approx(3, abs=1e-4)


@pytest.mark.parametrize(
    "value", [np.array(7, np.int64), np.array(0.5, np.float32), np.ones((1, 0, 2), np.float32)]
)
def test_shape_and_type_survive_the_round_trip(value):
    class Echo:
        card = SiteCard(name="echo", size=1, tasks=())

        def declare(self):
            return self.card

        def keys(self):
            return None

        def answer(self, request):
            return request.weights

    transport = Transport(InProcessGrid(app.client_app(lambda _: Echo()), 1))
    transport.roll_call(TASKS, pytest.fail)
    replies = dict(transport.ask(["echo"], RoundRequest(study="", part=0, round=0, weights={"w": value})))
    back = replies["echo"]["w"]
    assert (back.shape, back.dtype, back.tolist()) == (value.shape, value.dtype, value.tolist())


@pytest.mark.parametrize("own_statistics", [False, True])
def test_after_a_round_two_unlike_sites_give_the_same_output_for_the_same_input(sites, own_statistics):
    study = compact_study(stage={"rounds": 2, "train": {"encoder": 1, "state": 1, "heads": 1}})
    own = sites(study, TASKS, TASKS)
    models = [site._data.gradients._learners[0].model for site in own]
    for site, mean in zip(own, (0, 10), strict=True):
        for person in site._data._people[:3]:
            person.speech.read = lambda rows, read=person.speech.read, mean=mean: read(rows) + mean
    if own_statistics:  # what an unshared running mean would come to
        models[1].encoder.register_forward_pre_hook(lambda _, inputs: inputs[0] - 10)
    run = Run(study, own)
    run.train()
    window = torch.randn(1, study.front_end.window_frames, study.front_end.mels)
    outputs = [model.encoder(window).embedding for model in models]
    assert not run.warnings and torch.equal(*outputs) != own_statistics


@pytest.mark.parametrize("count", [1e6, -1e6, np.nan])
def test_impossible_histograms_are_left_out(sites, count):
    def tamper(request, reply):
        evaluating = request.content.config_records.get(CONSTANTS, {}).get("part") == 1
        return changed(lambda values: values + np.float32(count))(request, reply) if evaluating else reply

    study = compact_study(privacy={"private_evaluation": True}, stage={"rounds": 1})
    run = Run(study, sites(study, TASKS, TASKS), tamper)
    assert run.train().private_results["agitation"]["sites"] == ["site-0"]
    assert "site-1 was left out" in run.warnings[0]


@pytest.mark.parametrize("rounds_done", [1, 3, 4, 11])
def test_a_run_goes_on_from_its_checkpoint_to_the_same_weights(sites, tmp_path, rounds_done):
    stages = [EXACT.stages[0], EXACT.stages[0].model_copy(update={"optimizer": "adam"})]
    study = compact_study(stages=stages, voting={"seeds": 2}, seed=0)
    own, checkpoints = sites(study, TASKS), CheckpointFile(tmp_path / "checkpoint")

    def crash(request, reply):
        if len(cut_short.requests) > 1 + rounds_done:
            raise KeyboardInterrupt
        return reply

    cut_short, resumed = Run(study, own, crash), Run(study, own)
    with pytest.raises(KeyboardInterrupt):
        cut_short.train(checkpoints=checkpoints)
    trained, whole = resumed.train(checkpoints=checkpoints), Run(study, sites(study, TASKS)).train()
    assert [weights_of(trained, member) for member in (0, 1)] == [
        weights_of(whole, member) for member in (0, 1)
    ]
    assert len(resumed.requests) == 1 + 12 - rounds_done
    assert own[0].folder.ledger.state().charges.total() == 12


def test_a_checkpoint_is_refused_for_another_study_other_sites_or_damage(sites, tmp_path):
    checkpoints = CheckpointFile(tmp_path / "checkpoint")
    Run(STUDY, sites(STUDY, TASKS)).train(checkpoints=checkpoints)
    with pytest.raises(SottovoceError, match="other sites"):
        Run(STUDY, sites(STUDY, TASKS, TASKS)).train(checkpoints=checkpoints)
    with pytest.raises(SottovoceError, match="another study's"):
        checkpoints.load(EXACT)
    whole = checkpoints.path.read_bytes()
    for data, said in [
        (whole[:-9], "damaged"),
        (whole.replace(b'version\\": 3', b'version\\": 4'), "Upgrade"),
    ]:
        checkpoints.path.write_bytes(data)
        with pytest.raises(SottovoceError, match=said):
            checkpoints.load(STUDY)
