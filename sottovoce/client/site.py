"""A site's answer to one request: check, charge, compute, add noise, store.

Whether a request is refused depends on the request, the policy and the ledger, never on a participant.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from sottovoce.client import SITE_LOG
from sottovoce.client.folder import SiteFolder
from sottovoce.client.gradients import Gradients, People
from sottovoce.client.policy import Policy
from sottovoce.client.scoring import Scoring, exact_results, summed_histograms
from sottovoce.privacy.ledger import OverBudgetError, ReplyLostError
from sottovoce.privacy.masks import Masks, context_of, public_key, roster_fault
from sottovoce.privacy.randomness import Randomness, SeededRandomness
from sottovoce.protocol.messages import (
    Arrays,
    EvaluationRequest,
    Purpose,
    Refusal,
    RefusedError,
    RoundRequest,
    Shapes,
    SiteCard,
    SiteKeys,
    array_fault,
    packed,
    unflattened,
    unpacked,
)
from sottovoce.protocol.sites import printable
from sottovoce.strategies import aggregation_for
from sottovoce.strategies.aggregation import Aggregation
from sottovoce.strategies.plan import charges_of, histogram_mechanism, histogram_parts, mechanism_for
from sottovoce.study.schema import Study


def refuse_outside_policy(policy: Policy, study: Study) -> None:
    """Raise if the site's policy does not allow this study."""
    if objections := policy.objections(study, policy.card(study)):
        raise RefusedError(
            Refusal.OUTSIDE_POLICY,
            f"The policy of {policy.cohort} does not allow the study {printable(study.name)}: "
            f"{'; '.join(objections)}.",
        )


class Site:
    """The only way out of a site's data. It takes the noise and the number of rounds from its own study.

    The study's model has heads for ``tasks``. No round is charged twice, even if a crash took its reply or it
    is asked with other weights. Each person is computed alone, which is safe against crafted weights; a
    simulation, whose coordinator is the user's own, opts out with ``shared_batches``.
    """

    def __init__(
        self,
        study: Study,
        tasks: Sequence[str],
        people: People,
        folder: SiteFolder,
        *,
        shared_batches: bool = False,
        device: str = "cpu",
    ) -> None:
        refuse_outside_policy(folder.policy(), study)
        self.card = folder.policy().card(study)
        self.folder = folder
        self.faults = 0  # times that a person's part could not be computed; it never leaves the site
        self._study, self._digest, self._tasks = study, study.digest(), tuple(tasks)
        self._stage_runs = study.stage_runs()
        self._plan = list(charges_of(study).items())
        self._people, self._shared_batches, self._device = people, shared_batches, device
        self._leave_out(folder.ledger.book().withdrawn)
        self._scoring = (
            Scoring(study, tasks, people.cache) if histogram_parts(study) and self.card.tasks else None
        )

    def declare(self) -> SiteCard:
        """Return the site's public facts, if its policy still allows the study."""
        refuse_outside_policy(self.folder.policy(), self._study)
        return self.card

    def keys(self) -> SiteKeys | None:
        """Return the site's public key and those that it has pinned, if the study masks its sums."""
        if not self._study.privacy.shares_noise:
            return None
        return SiteKeys(key=public_key(self.folder.ledger.mask_key()), peers=self.folder.policy().pinned)

    def answer(self, request: RoundRequest) -> Arrays:
        """Return one round's noised reply, or raise ``RefusedError`` before any data is touched."""
        self._check_study(request.study)
        part, no_round = request.stage_run, "The study has no such round for this site."
        if part not in range(len(self._stage_runs)):
            raise RefusedError(Refusal.MALFORMED, no_round)
        stage_run = self._stage_runs[part]
        aggregation = aggregation_for(self._study, part, partial(self._gradients.trains, stage_run))
        if not (request.round in range(stage_run.stage.rounds) and (shapes := aggregation.sent(self.card))):
            raise RefusedError(Refusal.MALFORMED, no_round)
        _check_weights(request.weights, self._gradients.received(stage_run))
        masks = self._masks(request, shapes) if self._study.privacy.shares_noise else None
        asked = masks.context.hex() if masks else self._asked(request.weights)
        return self._release(part, request.round, asked, partial(self._step, request, aggregation, masks))

    def evaluate(self, request: EvaluationRequest) -> Arrays:
        """Return a noised histogram for each of the site's tasks, charged to the people who are in it."""
        self._check_study(request.study)
        part, scoring = histogram_parts(self._study).get(request.purpose), self._scoring
        if part is None or scoring is None:
            raise RefusedError(
                Refusal.MALFORMED, f"The study has no private {request.purpose} for this site."
            )
        _check_weights(request.weights, scoring.received(request.purpose))
        return self._release(
            part, 0, self._asked(request.weights), partial(self._histograms, scoring, request)
        )

    def _check_study(self, digest: str) -> None:
        if digest != self._digest:
            raise RefusedError(
                Refusal.OTHER_STUDY, f"The request is not for the study {printable(self._study.name)}."
            )

    def _masks(self, request: RoundRequest, shapes: Shapes) -> Masks:
        private, largest = self.folder.ledger.mask_key(), self._study.privacy.largest_roster or 0
        if fault := roster_fault(request.roster, public_key(private), self.folder.policy().pinned, largest):
            raise RefusedError(Refusal.BAD_ROSTER, f"The round's roster cannot be used: {fault}.")
        context = context_of(
            study=self._digest,
            stage_run=request.stage_run,
            round_number=request.round,
            roster=request.roster,
            tasks=self._tasks,
            shapes=shapes,
            weights=request.weights,
        )
        return Masks(private=private, roster=request.roster, context=context)

    def _asked(self, weights: Arrays) -> str:
        """A stored reply is found by this hash, so its text is spelt out as the first release had it."""
        card = f"SiteCard(name={self.card.name!r}, size={self.card.size}, tasks={self.card.tasks})"
        return _hashed(f"{self._tasks} {card}", weights)

    def _release(self, part: int, number: int, asked: str, compute: Callable[[Randomness], Arrays]) -> Arrays:
        """Compute each round once, ever. ``asked`` is a hash of the rest of the request."""
        policy, (charge, planned) = self.folder.policy(), self._plan[part]
        if objections := policy.objections(self._study, self.card):
            raise RefusedError(Refusal.OUTSIDE_POLICY, f"The policy now forbids it: {'; '.join(objections)}.")
        round_ = _hashed(f"{self._digest} {part} {number}", {})
        request = round_ + asked
        try:
            receipt = self.folder.ledger.charge(request, charge, planned=planned, cap=policy.cap, once=round_)
        except OverBudgetError as error:
            raise RefusedError(Refusal.OVER_BUDGET, f"It is over budget: {error}.") from error
        except ReplyLostError as error:
            raise RefusedError(Refusal.ROUND_SPENT, f"The site sits this round out: {error}.") from error
        if (reply := receipt.stored) is None:
            if receipt.withdrawn != self._withdrawn:
                self._leave_out(receipt.withdrawn, refill=True)
            reply = packed(compute(self._randomness(part, number)))
            self.folder.ledger.store(receipt, reply)
        return unpacked(reply)

    def _leave_out(self, withdrawn: frozenset[str], *, refill: bool = False) -> None:
        """Prepare the people afresh, so that nothing of anyone who has left stays in use."""
        pseudonym = self.folder.ledger.pseudonym
        hidden = [task for task in self._study.task_names if task not in self.card.tasks]
        people = self._people.allowed(hidden, lambda person: pseudonym(person) in withdrawn)
        if refill:  # a withdrawal may have emptied the whole cache
            people = people.read_again(self._study.front_end.frames)
        self._gradients = Gradients(
            self._study,
            self._tasks,
            self.card,
            people.training,
            people.cache,
            self._device,
            shared_batches=self._shared_batches,
        )
        self._people, self._withdrawn = people, withdrawn

    def _randomness(self, part: int, number: int) -> Randomness:
        seed = self._study.seed
        return Randomness() if seed is None else SeededRandomness(seed, f"{self.card.name} {part} {number}")

    def _step(
        self, request: RoundRequest, aggregation: Aggregation, masks: Masks | None, randomness: Randomness
    ) -> Arrays:
        stage_run, key = self._stage_runs[request.stage_run], randomness.take(32)
        mechanism = mechanism_for(stage_run.stage, aggregation.release, self.card)
        chosen = mechanism.sample(self._gradients.people, randomness).tolist()
        total = self._clipped_sum(request, chosen, key) if self._gradients.sent(stage_run) else torch.zeros(0)
        return aggregation.reply(total, self.card, randomness, masks)

    def _clipped_sum(self, request: RoundRequest, chosen: list[int], key: bytes) -> torch.Tensor:
        """Someone whose gradient raises an error adds zero, since a refusal would show that they are here."""
        stage_run = self._stage_runs[request.stage_run]
        try:
            return self._gradients.clipped_sum(stage_run, request.round, request.weights, chosen, key)
        except Exception:
            if len(chosen) <= 1:
                self._fault("A participant's gradient failed")
                size = sum(math.prod(shape) for shape in self._gradients.sent(stage_run).values())
                return torch.zeros(size, dtype=torch.float64)
        half = len(chosen) // 2
        return self._clipped_sum(request, chosen[:half], key) + self._clipped_sum(request, chosen[half:], key)

    def _histograms(self, scoring: Scoring, request: EvaluationRequest, randomness: Randomness) -> Arrays:
        scorer, held_out, scored = scoring.scorer(request.weights), request.purpose is Purpose.EVALUATION, []
        tasks = [task for task in scorer.settings.task_list if task.name in self.card.tasks]
        for speaker in self._people.held_out if held_out else self._people.training:
            try:
                scored.append((speaker, scoring.scores(scorer, speaker)))
            except Exception:
                self._fault("A participant's scoring failed")
        try:
            if held_out:
                report = {"study": self._study.name, "results": exact_results(tasks, scored)}
                self.folder.keep_report(self._digest, report)
        except Exception:  # it depends on the data, so it must not decide whether there is a reply
            self._fault("The site's own report failed")
        totals = summed_histograms(tasks, request.purpose, scored)
        total = torch.tensor(np.concatenate(list(totals.values()), axis=None))
        noised = histogram_mechanism(self._study, request.purpose, self.card).release(total, randomness)
        return unflattened(noised, {name: counts.shape for name, counts in totals.items()})

    def _fault(self, what: str) -> None:
        self.faults += 1
        SITE_LOG.exception(what)


def _check_weights(weights: Arrays, shapes: Shapes) -> None:
    if fault := array_fault(weights, shapes):
        raise RefusedError(Refusal.MALFORMED, f"The request is malformed: {fault}.")


def _hashed(context: str, weights: Arrays) -> str:
    """The context fixes the weights' names and shapes, so their bytes are enough."""
    digest = hashlib.sha256(context.encode())
    for name in sorted(weights):
        digest.update(weights[name].tobytes())
    return digest.hexdigest()[:32]
