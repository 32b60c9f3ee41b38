"""The list of wards. A wearer, a login or a channel can be given only a ward that is on it."""

import difflib
import json
import re

from sottovoce.hub import audit
from sottovoce.hub.database import Hub
from sottovoce.hub.names import InputError, checked_name, folded, natural

MAX_WARDS = 200
_LIKELY_TYPO = 0.75  # difflib's ratio: North has 0.8 with Nroth, and 0.6 with South


def names(hub: Hub) -> list[str]:
    """Return every ward's name, in order."""
    return sorted((name for (name,) in hub.rows("SELECT name FROM wards")), key=natural)


def find(hub: Hub, given: str) -> str | None:
    """Return a ward as the list spells it, or ``None`` if it is not there."""
    return hub.value("SELECT name FROM wards WHERE folded(name) = ?", folded(checked_name(given, "a ward")))


def listed(hub: Hub, given: str) -> str:
    """Return a ward as the list spells it, or raise if it is not there."""
    ward = find(hub, given)
    if ward is None:
        raise InputError(f"There is no ward {given!r}. The wards are: {', '.join(names(hub)) or 'none'}.")
    return ward


def listed_or_none(hub: Hub, given: str | None) -> str | None:
    """Do as ``listed`` does, and take a blank for no ward."""
    return listed(hub, given) if given and given.strip() else None


def is_plainly_new(hub: Hub, given: str, *, for_wearer: bool) -> bool:
    """Say whether a command may add a ward just by naming it.

    It may not if the name is nearly that of another ward, apart from a number. Nor may it put a wearer in a
    new ward once any login or channel is limited to some wards, because those would not hear of the wearer.
    """
    limited = (
        "SELECT 1 FROM staff WHERE wards IS NOT NULL UNION SELECT 1 FROM channels WHERE ward IS NOT NULL"
    )
    if for_wearer and hub.row(limited):
        return False
    numbers = re.findall(r"\d+", given)
    rivals = [folded(name) for name in names(hub) if re.findall(r"\d+", name) == numbers]
    return not difflib.get_close_matches(folded(given), rivals, cutoff=_LIKELY_TYPO)


def add(hub: Hub, given: str) -> str:
    """Put a ward on the list, unless it is there. Return it as the list spells it."""
    with hub.changing():
        if not find(hub, given):
            if len(names(hub)) >= MAX_WARDS:
                raise InputError(
                    f"There are already {MAX_WARDS} wards, which is the limit. Remove one first."
                )
            hub.insert("wards", name=checked_name(given, "a ward"))
            audit.record(hub, "added a ward", detail=listed(hub, given))
        return listed(hub, given)


def rename(hub: Hub, given: str, new_name: str, *, merge: bool = False) -> str:
    """Rename a ward for its wearers, logins and channels. With ``merge``, the new name may be in use."""
    with hub.changing():
        old = listed(hub, given)
        new = checked_name(new_name, "a ward")
        other = find(hub, new)
        if other and other != old:
            if not merge:
                raise InputError(f"There is already a ward {other!r}. Choose another name, or merge the two.")
            new = other
            hub.change("DELETE FROM wards WHERE name = ?", old)
        hub.change("UPDATE wards SET name = ? WHERE name = ?", new, old)
        for table in ("wearers", "channels"):
            hub.change(f"UPDATE {table} SET ward = ? WHERE ward = ?", new, old)
        for login, seen in _logins_of(hub, old).items():
            renamed = sorted((seen - {old}) | {new}, key=natural)
            hub.change("UPDATE staff SET wards = ? WHERE name = ?", json.dumps(renamed), login)
        audit.record(hub, "renamed a ward", detail=f"{old} to {new}")
    return new


def remove(hub: Hub, given: str) -> None:
    """Take a ward off the list, if nothing uses it."""
    with hub.changing():
        ward = listed(hub, given)
        used = "SELECT 1 FROM wearers WHERE ward = ?1 UNION SELECT 1 FROM channels WHERE ward = ?1"
        if hub.row(used, ward) or _logins_of(hub, ward):
            raise InputError(f"{ward} still has wearers, logins or channels. Merge it with another ward.")
        hub.change("DELETE FROM wards WHERE name = ?", ward)
        audit.record(hub, "removed a ward", detail=ward)


def _logins_of(hub: Hub, ward: str) -> dict[str, set[str]]:
    """Return the logins that name a ward, each with all its wards."""
    rows = hub.rows("SELECT name, wards FROM staff WHERE wards IS NOT NULL")
    return {name: set(json.loads(seen)) for name, seen in rows if ward in json.loads(seen)}
