"""A real site's worker, spoken to through Flower's messages, with no network between."""

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from sottovoce.audit.rig import arrays_of, flat, nudged_weights
from sottovoce.client.decisions import Decisions
from sottovoce.client.deployed_app import DeployedSite
from sottovoce.methods.ensemble import Ensemble
from sottovoce.protocol.flower.simulation_grids import InProcessGrid
from sottovoce.protocol.messages import CONSTANTS, PACKED, packed
from sottovoce.strategies.plan import plan_of
from sottovoce.strategies.releases.base import RunState
from tests.support.offers import connect, offer_of


class Worker:
    """A site that has approved one study. Its marks must be in the usual place."""

    def __init__(self, folder, study, corpus):
        self.folder = folder
        self.study = study
        connect(folder)
        Decisions(folder.path).record(offer_of(study), approved=True)
        self.deployed = DeployedSite(folder.path, corpus)
        self._grid = InProcessGrid(self.deployed.app, 1)
        self._weights = nudged_weights(study)

    def send(self, kind, **constants):
        record = ConfigRecord(
            {"study": self.study.digest(), "tasks": list(self.study.task_names), **constants}
        )
        message = Message(RecordDict({CONSTANTS: record}), self._grid.get_node_ids()[0], kind)
        return self._grid.send_and_receive([message])[0]

    def train(self, number):
        """Return the reply to a round of the first stage, in clip norms."""
        reply = self.send(MessageType.TRAIN, part=0, round=number, **{PACKED: packed(self._weights)})
        return flat(arrays_of(reply)) * self.folder.policy().declared_size / self.study.stages[0].clip_norm

    def release(self, name):
        """Return the reply to the first round of another release."""
        part = next(part for part in plan_of(self.study) if part.release.name == name)
        inputs = part.release.inputs(Ensemble(self.study, self.study.task_names), RunState())
        reply = self.send(MessageType.TRAIN, part=part.number, round=0, **{PACKED: packed(inputs)})
        return flat(arrays_of(reply))
