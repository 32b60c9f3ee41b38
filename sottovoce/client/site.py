"""A site's answer to one request: check, charge, compute, add noise, store.

``Site.answer`` is the whole of a round at a site. The release (``strategies.releases``) gives the clipped sum
of its people's contributions, and the aggregation (``strategies.aggregation``) adds the noise and any masks.

Whether a request is refused depends on the request, the policy and the ledger, and never on a participant.
"""

import hashlib

from sottovoce.client import SITE_LOG
from sottovoce.client.eligibility import refuse_outside_policy
from sottovoce.client.folder import SiteFolder
from sottovoce.client.own_report import OwnReport
from sottovoce.methods.site_data import SiteData
from sottovoce.privacy.budget import Group
from sottovoce.privacy.ledger import OverBudgetError, Receipt, ReplyLostError
from sottovoce.privacy.masks import Masks, context_of, public_key, roster_fault
from sottovoce.privacy.randomness import Randomness, randomness_for
from sottovoce.protocol.messages import (
    Arrays,
    Refusal,
    RefusedError,
    RoundRequest,
    Shapes,
    SiteCard,
    SiteKeys,
    array_fault,
    packed,
    unpacked,
)
from sottovoce.protocol.sites import printable
from sottovoce.strategies.aggregation import Aggregation
from sottovoce.strategies.aggregations import aggregation_for
from sottovoce.strategies.plan import Part, in_running_order, plan_of
from sottovoce.strategies.releases.base import RunState, SiteStep
from sottovoce.strategies.releases.evaluation import Evaluation
from sottovoce.study.schema import Study

_NO_SUCH_ROUND = "The study has no such round for this site."


class Site:
    """The only way out of a site's data. It takes the noise and the number of rounds from its own study.

    No round is charged twice, even if a crash took its reply or it is asked for with other weights.
    """

    def __init__(self, study: Study, data: SiteData, folder: SiteFolder) -> None:
        refuse_outside_policy(folder.policy(), study, data.card)
        self.card = data.card
        self.folder = folder
        self.faults = 0  # times that a person's part could not be computed; it never leaves the site
        self._evaluated_weights: Arrays | None = None
        self._study = study
        self._digest = study.digest()
        self._data = data
        self._parts = {part.number: part for part in in_running_order(plan_of(study))}
        self._aggregations = {
            number: aggregation_for(part, data.model) for number, part in self._parts.items()
        }

    def declare(self) -> SiteCard:
        """Return the site's public facts, if its policy still allows the study."""
        refuse_outside_policy(self.folder.policy(), self._study, self.card)
        return self.card

    def keys(self) -> SiteKeys | None:
        """Return the site's public key and those that it has pinned, if the study masks its sums."""
        if not self._study.privacy.shares_noise:
            return None
        return SiteKeys(key=public_key(self.folder.ledger.mask_key()), peers=self.folder.policy().pinned)

    def answer(self, request: RoundRequest) -> Arrays:
        """Return one round's noised reply, or raise ``RefusedError`` before any data is touched."""
        part = self._checked_part(request)
        aggregation = self._aggregations[part.number]
        masks = self._masks(request, aggregation.sent(self.card)) if part.is_masked else None
        receipt = self._charge(part, request, masks)
        reply = receipt.stored
        if reply is None:
            reply = packed(self._noised_reply(part, aggregation, request, masks, receipt.withdrawn))
            self.folder.ledger.store(receipt, reply)
        return unpacked(reply)

    def take_own_report(self) -> OwnReport | None:
        """Return, once, what the site's own report needs, after it has answered the private evaluation."""
        weights = self._evaluated_weights
        self._evaluated_weights = None
        if weights is None:
            return None
        people = self._data.people_in(tuple(Group), self.folder.ledger.state().withdrawn)
        return OwnReport(self.folder, self._study, self._data.model.scorer(weights), people)

    def _checked_part(self, request: RoundRequest) -> Part:
        """Return the part of the plan that a request asks for, if the request is well formed."""
        if request.study != self._digest:
            reason = f"The request is not for the study {printable(self._study.name)}."
            raise RefusedError(Refusal.OTHER_STUDY, reason)
        part = self._parts.get(request.part)
        if part is None or request.round not in range(part.release.steps):
            raise RefusedError(Refusal.MALFORMED, _NO_SUCH_ROUND)
        if not self._aggregations[part.number].sent(self.card):
            raise RefusedError(Refusal.MALFORMED, _NO_SUCH_ROUND)
        expected = part.release.inputs(self._data.model, RunState())
        fault = array_fault(request.weights, {name: value.shape for name, value in expected.items()})
        if fault:
            raise RefusedError(Refusal.MALFORMED, f"The request is malformed: {fault}.")
        return part

    def _masks(self, request: RoundRequest, shapes: Shapes) -> Masks:
        """Return the masks for a request, if every site of its roster is pinned."""
        private = self.folder.ledger.mask_key()
        largest = self._study.privacy.largest_roster or 0
        fault = roster_fault(request.roster, public_key(private), self.folder.policy().pinned, largest)
        if fault:
            raise RefusedError(Refusal.BAD_ROSTER, f"The round's roster cannot be used: {fault}.")
        context = context_of(
            study=self._digest,
            part=request.part,
            round_number=request.round,
            roster=request.roster,
            tasks=self._data.model.tasks,
            shapes=shapes,
            weights=request.weights,
        )
        return Masks(private=private, roster=request.roster, context=context)

    def _charge(self, part: Part, request: RoundRequest, masks: Masks | None) -> Receipt:
        """Pay for a round, unless the ledger has the reply to this very request. A round is paid for once."""
        policy = self.folder.policy()
        refuse_outside_policy(policy, self._study, self.card)
        round_id = _hashed(f"{self._digest} {part.number} {request.round}", {})
        request_id = round_id + (masks.context.hex() if masks else self._request_hash(request.weights))
        try:
            return self.folder.ledger.charge(
                request_id, *part.charges, planned=part.release.steps, cap=policy.cap, once=round_id
            )
        except OverBudgetError as error:
            raise RefusedError(Refusal.OVER_BUDGET, f"It is over budget: {error}.") from error
        except ReplyLostError as error:
            raise RefusedError(Refusal.ROUND_SPENT, f"The site sits this round out: {error}.") from error

    def _request_hash(self, weights: Arrays) -> str:
        """Return the hash by which an unmasked round's reply is stored, so its text must not change."""
        card = f"SiteCard(name={self.card.name!r}, size={self.card.size}, tasks={self.card.tasks})"
        return _hashed(f"{self._data.model.tasks} {card}", weights)

    def _noised_reply(
        self,
        part: Part,
        aggregation: Aggregation,
        request: RoundRequest,
        masks: Masks | None,
        withdrawn: frozenset[str],
    ) -> Arrays:
        """Compute a round that has been paid for. This is the only step that reads anyone's data."""
        release = part.release
        randomness = self._randomness(part.number, request.round)
        step = SiteStep(
            data=self._data,
            number=request.round,
            inputs=request.weights,
            key=randomness.take(32),
            on_fault=self._fault,
        )
        people = self._data.people_in(release.groups, withdrawn)
        sampled = [people[index] for index in randomness.sample(len(people), release.sample_rate)]
        total = release.site_sum(step, sampled)
        if isinstance(release, Evaluation):
            self._evaluated_weights = request.weights
        return aggregation.reply(total, self.card, randomness, masks)

    def _randomness(self, part: int, number: int) -> Randomness:
        return randomness_for(self._study.seed, f"{self.card.name} {part} {number}")

    def _fault(self, what: str) -> None:
        self.faults += 1
        SITE_LOG.exception(what)


def _hashed(context: str, weights: Arrays) -> str:
    """Hash a text and some weights. The text fixes their names and shapes, so their bytes are enough."""
    digest = hashlib.sha256(context.encode())
    for name in sorted(weights):
        digest.update(weights[name].tobytes())
    return digest.hexdigest()[:32]
