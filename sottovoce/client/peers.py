"""The keys of the sites that this one shares noise with.

Operators exchange them without the coordinator, which could otherwise invent sites and know their noise.
"""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from sottovoce.client.folder import POLICY, SiteFolder
from sottovoce.client.policy import POLICY_VERSION, checked_policy, edited
from sottovoce.errors import SottovoceError
from sottovoce.privacy.masks import key_fault, public_key
from sottovoce.protocol.sites import printable
from sottovoce.storage.files import read_text, write_atomically
from sottovoce.study.errors import SettingError

_MAX_BYTES = 1_000_000
_LINE = re.compile(r"([\w.-]{1,100})=([0-9a-f]{64})")


def key_line(folder: SiteFolder) -> str:
    """Return ``NAME=KEY``, one word that the other operators pin."""
    name = re.sub(r"[^\w.]+", "-", folder.ledger.opening.cohort.lower())[:100].strip("-") or "site"
    return f"{name}={public_key(folder.ledger.mask_key())}"


def lines_in(given: Sequence[str]) -> list[str]:
    """Return the words that were given, and for each that is a file, its words."""
    words = []
    for argument in given:
        words += _words_of(Path(argument)) if os.path.lexists(argument) else argument.split()
    return words


def _words_of(path: Path) -> list[str]:
    words = read_text(path, max_bytes=_MAX_BYTES).split()
    if not words:
        raise SottovoceError(f"{path}: is empty, so nothing was pinned. Put each site's NAME=KEY in it.")
    return words


def pin(folder: SiteFolder, lines: Sequence[str]) -> list[str]:
    """Add peers to the policy, and return the names of those that are new. This site's line is skipped.

    A new key for a name that is pinned already replaces the old one.

    The first pin also writes down the trusted cap, so that raising ``lifetime_epsilon`` leaves it as it was.
    """
    policy = folder.policy()
    new = {}  # each line, with its name
    known = {public_key(folder.ledger.mask_key()), *policy.pinned}
    for line in lines:
        found = _LINE.fullmatch(line.strip().strip("\"'`,").lower())
        if not found:
            raise SottovoceError(
                f"{printable(line)}: is not NAME=KEY with 64 hex digits, so nothing was pinned. "
                "Give the whole line that sottovoce site key prints at the other site."
            )
        name, key = found.groups()
        if key in known:
            continue
        fault = key_fault([*known, key])
        if fault:
            raise SottovoceError(f"{name}: cannot be pinned, since {fault}. Ask its operator for it again.")
        known.add(key)
        new[f"{name}={key}"] = name
    if new:
        changes: dict[str, object] = {"version": POLICY_VERSION}
        if policy.trusted_lifetime_epsilon is None and math.isfinite(policy.lifetime_epsilon):
            changes["trusted_lifetime_epsilon"] = policy.lifetime_epsilon
        # A site that has rotated its key must not stay pinned under the old one, which may be stolen.
        kept = [peer for peer in policy.peers if peer.rpartition("=")[0] not in new.values()]
        set_rules(folder, **changes, colluders=policy.colluders, peers=(*kept, *new))
    return list(new.values())


def set_rules(folder: SiteFolder, **changes: object) -> None:
    """Change some rules in the policy's file, and keep the operator's comments."""
    path = folder.path / POLICY
    try:
        checked_policy(folder.policy().model_dump() | changes)
        text = edited(read_text(path, max_bytes=_MAX_BYTES).replace("\xa0", " ").expandtabs(2), changes)
        yaml.compose(text, yaml.SafeLoader)
    except SettingError as error:
        raise SottovoceError(f"{path}: {error}") from None
    except yaml.YAMLError:
        raise SottovoceError(
            f"{path}: nothing was pinned, since its layout cannot be added to. Start each rule on a new line."
        ) from None
    write_atomically(path, text.encode(), private=True)
