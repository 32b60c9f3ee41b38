"""Which of a manifest's rows are the participant's, where it lists the turns of everyone in the room."""

from collections import defaultdict

from sottovoce.corpora.columns import meant_for
from sottovoce.corpora.dictionary import EVERYONE
from sottovoce.corpora.faults import isolated
from sottovoce.corpora.rows import Row
from sottovoce.corpora.tables import Table
from sottovoce.corpora.text import counted, listed, plain, same_text, shown, value_key
from sottovoce.errors import SottovoceError


def is_participant_speaking(row: Row) -> bool:
    """Say whether the data dictionary keeps a row's speaker. If it names no speakers, all are kept."""
    speakers = row.header.dictionary.speakers
    if not speakers:
        return True
    for whose in (row.text("path"), row.text("participant"), EVERYONE):
        if whose is not None and same_text(whose) in speakers:
            return value_key(row.text("speaker") or "") in speakers[same_text(whose)]
    raise row.error("the data dictionary does not say which speaker this participant is. Add them there.")


def speaker_messages(table: Table) -> list[str]:
    """Name the speakers whom the dictionary leaves out, or else any person who seems to have two voices."""
    dictionary = table.dictionary
    if dictionary.speakers:
        return _left_out(table)
    alike = [title for title in table.titles if meant_for(title, ["age", "sex", "speaker"]) == "speaker"]
    titles = {plain(title): title for title in (*dictionary.entry("speaker").titles, *alike)}
    messages = [_two_voices(table, title) for key, title in titles.items() if key not in dictionary.ignored]
    return [message for message in messages if message]


def _left_out(table: Table) -> list[str]:
    if not table.has("speaker"):
        raise SottovoceError(
            f"{table.path}: has no column 'speaker', though {table.dictionary.path} lists speakers. "
            "Say there which column it is."
        )
    others = []
    for row in table.rows:
        with isolated():
            if row.text("path") and not is_participant_speaking(row):
                others.append(row.text("speaker") or "")
    if not others:
        return []
    rows = counted(len(others), "row")
    return [
        f"In {table.path.name}, other speakers were left out, on {rows}: {listed(dict.fromkeys(others))}."
    ]


def _two_voices(table: Table, title: str) -> str | None:
    voices: dict[str, dict[str, str]] = defaultdict(dict)
    for row in table.rows:
        whose = row.cell(row.header.column("participant") or row.header.column("path"))
        if voice := row.cell(row.header.titled(title)):
            voices[whose][value_key(voice)] = voice
    people = [whose for whose, found in voices.items() if len(found) > 1]
    if not people:
        return None
    return (
        f"In {table.path.name}, the column {shown(title)} gives {listed(people)} two voices or more, such as "
        f"{listed(voices[people[0]].values())}, and all are taken for the participant's. Say which is the "
        "participant under speakers in a data dictionary."
    )
