"""Ledgers, charges and keys, and an accountant that is not ours."""

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from sottovoce.privacy.budget import Cap, Charge, Group, PrivacyFilter
from sottovoce.privacy.ledger import create_ledger
from sottovoce.privacy.masks import public_key

CAP = Cap(epsilon=8, delta=1e-5)
PRIVATE_KEYS = [X25519PrivateKey.from_private_bytes(bytes([number]) * 32) for number in range(1, 31)]
KEYS = tuple(map(public_key, PRIVATE_KEYS))


def charge(noise=10.0, **changes):
    usual = {
        "study": "s",
        "name": "study",
        "group": Group.TRAINING,
        "part": 0,
        "sample_rate": 1.0,
        "seeded": False,
    }
    return Charge(noise_multiplier=noise, **usual | changes)


def new_ledger(folder, cohort="clinic"):
    path = folder / f"{cohort}.sqlite"
    return create_ledger(path, folder / "marks", cohort=cohort, holdout=0.2, privacy_filter=PrivacyFilter())


def independent_epsilon(releases, delta=1e-5, accountant=None):
    """Return the epsilon of some releases, by Google's dp-accounting."""
    import dp_accounting

    accountant = accountant or dp_accounting.pld.PLDAccountant(value_discretization_interval=2e-3)
    for release in releases:
        step = dp_accounting.GaussianDpEvent(release.noise_multiplier)
        if release.sample_rate < 1:
            step = dp_accounting.PoissonSampledDpEvent(release.sample_rate, step)
        accountant.compose(step, release.steps)
    return accountant.get_epsilon(delta)
