"""A federation with secure aggregation, as a malicious coordinator sees it with its colluders' keys."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from flwr.app import Message, MessageType

from sottovoce.audit.canaries import CANARY, canary_objective, canary_study
from sottovoce.audit.rig import NoReplyError, Probe, Rig, arrays_of, nudged_weights, varied
from sottovoce.client.folder import SiteFolder
from sottovoce.client.prepare import People, site_of
from sottovoce.corpora.speech import Speaker
from sottovoce.methods.build import build_learner
from sottovoce.privacy.budget import Charge
from sottovoce.privacy.masks import Words, public_key
from sottovoce.protocol.messages import Arrays, SiteCard
from sottovoce.simulations.training import pin_each_other, throwaway_folder
from sottovoce.study.schema import PrivacySettings, Study
from sottovoce.tasks import TASKS

# Only the colluders have the second task, and the study allows for more of them than any policy asks.
CARDS = (
    SiteCard(name="small", size=3, tasks=TASKS[:1]),
    SiteCard(name="large", size=300, tasks=TASKS[:1]),
    SiteCard(name="unlabelled", size=30, tasks=()),
    SiteCard(name="colluder-1", size=30, tasks=TASKS),
    SiteCard(name="colluder-2", size=30, tasks=TASKS),
)
EVERYONE, HONEST, COLLUDERS = (0, 1, 2, 3, 4), (0, 1, 2), (3, 4)
ROUNDS = 6  # more than a ledger keeps replies for


def secure_study(study: Study, *, rounds: int = ROUNDS, **privacy: Any) -> Study:
    """Return a small study for those sites, at this one's epsilon. It trains the heads and the canaries."""
    small = canary_study(study, rounds=rounds, rate=1.0)
    terms = {"train": {CANARY: 1.0, "heads": 1.0}, "objectives": {CANARY: 1.0, "task": 1.0}}
    shared = {"aggregation": "secure", "colluders": len(COLLUDERS), "largest_roster": len(CARDS)}
    only_gradients = dict.fromkeys(PrivacySettings.SHARES, 0.0) | {"private_evaluation": False}
    usual = {"max_sites_per_participant": 1, "no_trust_epsilon": None}
    return varied(
        small,
        privacy=shared | only_gradients | usual | privacy,
        stages=(small.stages[0].model_copy(update=terms),),
        tasks={},
        attributes={},
    )


@contextmanager
def federation(
    rig: Rig, study: Study, people: Mapping[int, Sequence[Speaker]] | None = None
) -> Iterator["Federation"]:
    """Yield new sites that have pinned each other. One that is given no ``people`` sends pure noise."""
    with canary_objective():
        yield Federation(rig, study, people or {})


class Federation:
    """A site is known by its place in ``CARDS``. A reply is one vector, in the order of ``shapes``."""

    def __init__(self, rig: Rig, study: Study, people: Mapping[int, Sequence[Speaker]]) -> None:
        self.study, self.weights = study, nudged_weights(study)
        self.shapes = build_learner(study, TASKS).shapes(study.stages[0])
        self.folders = [throwaway_folder(rig.scratch, study, card) for card in CARDS]
        pin_each_other(self.folders)
        self.keys = [public_key(folder.ledger.mask_key()) for folder in self.folders]
        self._people = [People(training=people.get(site, ()), cache=rig.cache) for site in EVERYONE]
        self._probes: dict[int, Probe] = {}

    def restart(self, site: int) -> None:
        """Have a site forget all but its folder."""
        old = self.folders[site]
        self.folders[site] = SiteFolder(old.path, old.ledger.mark.folder)
        self._probes.pop(site, None)

    def send(self, site: int, number: int, roster: Sequence[str], weights: Arrays | None = None) -> Message:
        """Return a site's whole reply to a round with any keys for a roster."""
        if site not in self._probes:
            opened = site_of(self.study, TASKS, self._people[site], self.folders[site], shared_batches=True)
            self._probes[site] = Probe(self.study, opened)
        constants: dict[str, Any] = {"part": 0, "round": number, "roster": list(roster)}
        return self._probes[site].send(MessageType.TRAIN, weights or self.weights, **constants)

    def ask(
        self, site: int, number: int, roster: Sequence[int] = EVERYONE, weights: Arrays | None = None
    ) -> Words:
        """Return a site's masked reply."""
        reply = arrays_of(self.send(site, number, [self.keys[member] for member in roster], weights))
        if {name: (value.shape, value.dtype) for name, value in reply.items()} != {
            name: (shape, np.uint64) for name, shape in self.shapes.items()
        }:
            raise NoReplyError("A reply does not hold every tensor of the stage as 64-bit integers.")
        return np.concatenate([reply[name] for name in self.shapes], axis=None)

    def unmasked(
        self, reply: Words, site: int, number: int, roster: Sequence[int], known: Sequence[int] = EVERYONE
    ) -> Words:
        """Take off each mask that the ``known`` sites' keys give.

        The protocol is written out a second time here, so that a fault in the sites' code is not repeated.
        """
        context = _digest(
            "sottovoce secure aggregation 1",
            self.study.digest(),
            0,
            number,
            _digest(*sorted(self.keys[member] for member in roster)),
            _digest(*TASKS),
            _digest(*[_digest(name, *shape) for name, shape in self.shapes.items()]),
            _digest(*[_digest(name, *w.shape, w.tobytes()) for name, w in sorted(self.weights.items())]),
        )
        for peer in set(roster) - {site}:
            if holder := {site, peer} & set(known):
                first, second = sorted({site, peer}, key=lambda member: member not in holder)
                public = X25519PublicKey.from_public_bytes(bytes.fromhex(self.keys[second]))
                secret = self.folders[first].ledger.mask_key().exchange(public)
                low, high = sorted(bytes.fromhex(self.keys[member]) for member in (site, peer))
                key = HKDF(SHA256(), 32, None, context + low + high).derive(secret)
                stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()
                mask = np.frombuffer(stream.update(bytes(reply.nbytes)), "<u8")
                reply = reply - mask if low.hex() == self.keys[site] else reply + mask
        return reply

    def attacked(self, number: int, roster: Sequence[int] = EVERYONE) -> tuple[np.ndarray, np.ndarray]:
        """Run a round, and return in clip norms the honest sites' sum, and each site's reply with no mask.

        The first takes only the colluders' keys. The second takes every key.
        """
        replies = {site: self.ask(site, number, roster) for site in roster}
        honest = [self.unmasked(replies[s], s, number, roster, COLLUDERS) for s in roster if s in HONEST]
        bare = [self.unmasked(reply, site, number, roster) for site, reply in replies.items()]
        return in_clip_norms(np.sum(honest, axis=0)), in_clip_norms(np.array(bare))

    def charges(self, site: int) -> int:
        """Return how many releases a site's ledger holds."""
        return self.folders[site].ledger.state().charges.total()

    def charge(self, site: int) -> Charge:
        """Return what a site's ledger records for a round."""
        for charge in self.folders[site].ledger.state().charges:
            return charge
        raise NoReplyError("The site replied and charged nothing.")

    def tensors(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Cut the last axis into the stage's tensors."""
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes.values()])
        return dict(zip(self.shapes, np.split(values, ends[:-1], axis=-1), strict=True))


def in_clip_norms(words: Words) -> np.ndarray:
    """Read integers as signed multiples of 2^-24."""
    return words.view(np.int64) / 2**24


def _digest(*fields: object) -> bytes:
    parts = [field if isinstance(field, bytes) else str(field).encode() for field in fields]
    return hashlib.sha256(b"".join(len(part).to_bytes(8) + part for part in parts)).digest()
