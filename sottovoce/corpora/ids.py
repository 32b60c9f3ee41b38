"""Participant ids, and the ways in which a spreadsheet damages them.

One person under two ids would be protected less than is claimed, so ``units`` merges ids that look alike.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from sottovoce.corpora.text import counted, plain, same_text, shown

_MONTH = (  # as spreadsheets shorten them in English, German, Spanish, Italian and French
    "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mrz|mär|mai|okt|dez|ene|abr|ago|dic"
    "|gen|mag|giu|lug|set|ott|janv|févr|mars|avr|juin|juil|août|sept|déc)"
)
_DAY = r"(0?[1-9]|[12]\d|3[01])"
_SCIENTIFIC = re.compile(r"\d(?:[.,](\d{1,20}))?e\+\d{2,3}", re.I | re.A)
_DAMAGE = {
    "in scientific notation, and may have lost digits": _SCIENTIFIC,
    "longer than the 15 digits that a spreadsheet keeps, and may have lost the rest": re.compile(
        r"[1-9]\d{14}0+"
    ),
    "like a date, which a spreadsheet may have made of it": re.compile(
        rf"(?i:{_DAY}(-|\. ?){_MONTH}(-\d\d)?)|(?=[A-Z]?[a-z])(?i:{_MONTH})[- ]\d\d"
        rf"|((19|20)\d\d[-/]{_DAY}[-/]{_DAY}|{_DAY}/{_DAY}/(19|20)?\d\d"
        rf"|{_DAY}[-.]{_DAY}[-.](19|20)\d\d)( [\d:]+)?"
    ),
    "a spreadsheet's error value": re.compile(r"#(N/A|NV|[A-Z/0]{3,9}[!?]|#+)"),
}
_ALIKE = "the same but for case, spaces or zeros"


def person_key(written: str) -> str:
    """Return an id as other tables and BIDS folders may give it."""
    return same_text(written).casefold().removeprefix("sub-")


def lenient_id(written: str) -> str:
    """Return what ``007``, ``7``, ``7.0`` and ``'007`` have in common."""
    text = re.sub(r"\s|^'", "", plain(written))
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        text = text.replace(",", "")
    return re.sub(r"(?<!\d)0+(?=\d)|[.,]00?$", "", text)


def canonical_id(written: str) -> str:
    """Return the form in which every usual respelling of an id is equal, with or without BIDS's ``sub-``."""
    return lenient_id(written).removeprefix("sub-")


def suspect_ids(ids: Iterable[str]) -> tuple[tuple[str, ...], ...]:
    """Return groups of ids that may be one person's. A damaged id that resembles no other stands alone."""
    groups: dict[str, list[str]] = defaultdict(list)
    written = sorted(ids)
    rounded = {
        _rounded(text, len(match[1] or "")): len(match[1] or "")
        for text in written
        if (match := _SCIENTIFIC.fullmatch(text))
    }
    precisions = sorted(set(rounded.values()), reverse=True)
    for text in written:
        is_number = _SCIENTIFIC.fullmatch(text) or (text.isascii() and text.isdecimal())
        forms = (_rounded(text, digits) for digits in precisions if is_number)
        groups[next((form for form in forms if form in rounded), None) or lenient_id(text)].append(text)
    return tuple(tuple(group) for group in groups.values() if len(group) > 1 or _damage(group))


def _rounded(number: str, digits: int) -> str:
    return f"{float(number.replace(',', '.')):.{digits}E}"


def _damage(group: Iterable[str]) -> str | None:
    return next((how for how, form in _DAMAGE.items() if any(map(form.fullmatch, group))), None)


def id_warnings(groups: Iterable[tuple[str, ...]]) -> tuple[list[str], list[str]]:
    """Return warnings, which name nobody, and notes for the site, which name each group."""
    by_damage: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for group in groups:
        by_damage[_damage(group) or _ALIKE].append(group)
    warnings = [
        f"{counted(sum(map(len, found)), 'participant id is', 'participant ids are')} {how}. "
        "Restore the ids, and have the spreadsheet treat that column as text."
        for how, found in by_damage.items()
    ]
    notes = [
        f"Check the id {' and '.join(map(shown, group[:10]))}: {how}."
        for how, found in by_damage.items()
        for group in found
    ]
    return warnings, notes
