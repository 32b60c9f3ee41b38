"""A simulation's ledger charges and refuses as a real one does."""

import pytest

from sottovoce.privacy.budget import Cap, Charge, Group, PrivacyFilter
from sottovoce.privacy.ledger import OverBudgetError, ReplyLostError, create_ledger
from sottovoce.privacy.memory_ledger import MemoryLedger

CAP = Cap(epsilon=3, delta=1e-5)


def charge(noise, part=0):
    return Charge(
        study="s",
        name="s",
        group=Group.TRAINING,
        part=part,
        noise_multiplier=noise,
        sample_rate=1,
        seeded=False,
    )


@pytest.fixture
def on_disk(tmp_path):
    return create_ledger(
        tmp_path / "ledger", tmp_path / "marks", cohort="a", holdout=0, privacy_filter=PrivacyFilter()
    )


@pytest.mark.parametrize("opened", [lambda ledger: ledger, MemoryLedger], ids=["on disk", "in memory"])
def test_each_round_is_charged_once_within_the_plan_and_the_cap(on_disk, opened):
    ledger = opened(on_disk)

    def ask(round_name, weights, step):
        return ledger.charge(round_name + weights, step, planned=2, cap=CAP, once=round_name)

    receipt = ask("first", "a", charge(10))
    assert receipt.stored is None
    assert ledger.state().charges == {charge(10): 1}  # before anything is computed
    with pytest.raises(ReplyLostError):
        ask("first", "a", charge(10))
    ledger.store(receipt, b"reply")
    assert ask("first", "a", charge(10)).stored == b"reply"
    with pytest.raises(ReplyLostError):
        ask("first", "b", charge(10))
    ask("second", "a", charge(10))
    with pytest.raises(OverBudgetError, match="all 2 releases"):
        ask("third", "a", charge(10))
    with pytest.raises(OverBudgetError, match="lifetime epsilon"):
        ask("costly", "a", charge(0.5, part=1))
    assert ledger.state().charges == {charge(10): 2}


def test_it_starts_as_the_file_is_and_never_writes_to_it(on_disk, tmp_path):
    on_disk.charge("before", charge(10), planned=2, cap=CAP)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    ledger = MemoryLedger(on_disk)
    ledger.charge("after", charge(10), planned=2, cap=CAP)
    assert ledger.state().charges == {charge(10): 2}
    assert ledger.mask_key().private_bytes_raw() == on_disk.mask_key().private_bytes_raw()
    assert {path: path.read_bytes() for path in files} == files
