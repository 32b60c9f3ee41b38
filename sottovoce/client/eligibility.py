"""Whether a site may take part in a study. Only public facts decide, so a refusal reveals nothing."""

from collections import Counter

from sottovoce.client.folder import SiteFolder
from sottovoce.client.policy import Policy
from sottovoce.protocol.messages import Refusal, RefusedError, SiteCard
from sottovoce.protocol.sites import printable
from sottovoce.strategies.plan import charges_of
from sottovoce.study.schema import Study


def refuse_outside_policy(policy: Policy, study: Study, card: SiteCard) -> None:
    """Raise if the policy does not allow this study at a site that has declared this card."""
    objections = policy.objections(study, card)
    if objections:
        raise RefusedError(
            Refusal.OUTSIDE_POLICY,
            f"The policy of {policy.cohort} does not allow the study {printable(study.name)}: "
            f"{'; '.join(objections)}.",
        )


def refuse_if_not_allowed(folder: SiteFolder, study: Study) -> None:
    """Raise if the policy forbids a study, or if it would stop at the cap and so spend for no model."""
    policy = folder.policy()
    refuse_outside_policy(policy, study, policy.card(study))
    privacy_filter = folder.ledger.privacy_filter
    spent = folder.ledger.state().charges
    to_come = Counter(charges_of(study)) - spent
    reason = privacy_filter.refusal(spent, to_come, policy.cap)
    if reason is None:
        return
    message = f"The study {printable(study.name)} does not fit: {reason}."
    if privacy_filter.order is None and any(charge.sample_rate < 1 for charge in to_come):
        message += " This cohort's accountant gives no credit for sampling, so ask for a sample_rate of 1."
    if study.privacy.shares_noise and "their lifetime epsilon" in reason:
        message += (
            " That cap is on the no-trust epsilon. Raise lifetime_epsilon in the policy, or ask for a "
            "study with a smaller privacy.no_trust_epsilon."
        )
    raise RefusedError(Refusal.OVER_BUDGET, message)
