"""A first data dictionary, guessed from a hospital's tables or from REDCap's own data dictionary.

This is the only place that guesses. Each guess is marked, for a person to confirm.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sottovoce.audio.decode import AUDIO_SUFFIXES
from sottovoce.corpora.columns import meant_for, phq_items
from sottovoce.corpora.dictionary import NO_DICTIONARY, PHQ8_ITEM_COUNT, REPEAT_INSTANCE, VERSION
from sottovoce.corpora.labels import columns_of, targets_of
from sottovoce.corpora.manifest import AUDIO_COLUMNS, OTHER_COLUMNS
from sottovoce.corpora.phenotype import PHQ_POINTS
from sottovoce.corpora.rows import Header, row_of
from sottovoce.corpora.tables import Table, read_table, sheets_of
from sottovoce.corpora.text import nearest, plain, printable, value_key
from sottovoce.corpora.values import PHQ8, PHQ_ITEM_RANGE, SEX, Target, reading_of
from sottovoce.errors import SottovoceError
from sottovoce.tasks import DataSpec, Score

GUESS = "# GUESS"
_SHORT_NAME = 7  # letters, up to which a name is spelt like too many other words
_MOST_CODES = 30
_MOST_OTHER_COLUMNS = 200
_REDCAP = {  # as its web page and its API head a data dictionary
    "name": ("Variable / Field Name", "field_name"),
    "type": ("Field Type", "field_type"),
    "label": ("Field Label", "field_label"),
    "choices": ("Choices, Calculations, OR Slider Labels", "select_choices_or_calculations"),
}
_WORDS = {
    "female": "mujer femenino feminino mulher femme féminin weiblich frau femmina donna vrouw",
    "male": "hombre varón masculino homem homme masculin männlich mann maschio uomo",
    "yes": "ja si sí sì sim oui present positive case",
    "no": "nein nee non não absent negative control",
    "0": "none nil absent",
}
_SEX_LETTERS = {  # which two letters a column has tells its language
    frozenset("hm"): {"h": "male", "m": "female"},
    frozenset("hf"): {"h": "male", "f": "female"},
    frozenset("mw"): {"m": "male", "w": "female"},
}
_PERHAPS_MISSING = re.compile(
    r"-\d+|[789]{2,4}|.*(unknown|missing|refused|declined|not (done|asked)|n.t know).*"
)
_CHECKS = {
    "phq8": "It must be the total of PHQ-8, not of PHQ-9.",
    "start": "It must be seconds from the start of the file.",
    "end": "It must be seconds from the start of the file, not a duration.",
}
_PREAMBLE = f"""\
# A data dictionary for Sottovoce. It quotes your tables, so keep it at the site.
# Check each line that is marked GUESS, and complete any line with a question. Then delete the line
# "draft: true". Until you do, every command warns, and a real site refuses the dictionary.
version: {VERSION}
draft: true

columns:"""


@dataclass
class _Field:
    """A column, as a table or REDCap's data dictionary shows it."""

    title: str
    label: str = ""
    values: list[str] = field(default_factory=list)  # each once
    choices: dict[str, str] = field(default_factory=dict)  # what REDCap says that each code means


def draft_dictionary(manifest: Path | None, others: Sequence[Path], spec: DataSpec) -> str:
    """Return the text of a dictionary for a manifest and for tables of labels.

    Any of the files may instead be a REDCap data dictionary, which gives the others' codes their meanings.
    """
    paths = [manifest, *others] if manifest else others
    tables = [_any_table(path) for path in paths]
    described = {one.title: one for table in tables if _is_redcap(table) for one in _redcap_fields(table)}
    targets = {target.column: target for target in (*targets_of(spec), PHQ8)}
    labels = list(dict.fromkeys(columns_of(*targets_of(spec))))

    sources = []  # each table's fields, and the names to look for among them
    for table in tables:
        if not _is_redcap(table):
            names = [*AUDIO_COLUMNS, *OTHER_COLUMNS] if table.path == manifest else ["participant", "session"]
            sources.append((_table_fields(table, described), [*names, *labels]))
    if all(table.path == manifest or _is_redcap(table) for table in tables) and described:
        sources.append((list(described.values()), ["participant", *labels]))

    lines = [_PREAMBLE]
    found = _match(sources)
    for name, (fields, guess) in found.items():
        lines += _entry(name, fields, guess, targets.get(name))
    for name in ("path", "participant", *labels):
        if name not in found:
            lines.append(f"  # {_scalar(name)}:  # Which column holds this, if any?")
    lines += _other_columns(sources, found)
    lines += _sheets(tables)
    for speaker in found["speaker"][0] if "speaker" in found else ():
        lines.append(f"\n# speakers: {_sequence(speaker.values[:_MOST_CODES])}  # Which is the participant?")
    return "\n".join(lines) + "\n"


def _any_table(path: Path) -> Table:
    """Read a table whose columns are not known, from each sheet that has the first one's header."""
    sheets = [sheet for sheet in sheets_of(path) if sheet.top]
    tops = [(sheet, record.cells) for sheet in sheets for record in sheet.top if not record.fault]
    if not tops:
        raise SottovoceError(f"{path}: is not a table. Give a CSV, TSV, Excel or Parquet file.")

    def merit(cells: list[str]) -> tuple[bool, int]:
        """A header has an id that we know, or else more words than any other row."""
        is_known = Header("", "", cells).column("participant") is not None
        return is_known, sum(any(map(str.isalpha, cell)) for cell in cells)

    titles = max((cells for _, cells in tops), key=merit)
    required = [title for title in titles if title and titles.count(title) == 1][:2]
    names = tuple(sheet.name for sheet, cells in tops if sheet.name and set(required) <= set(cells))
    return read_table(path, required, replace(NO_DICTIONARY, sheets=names))


def _is_redcap(table: Table) -> bool:
    return all(any(map(table.has, _REDCAP[key])) for key in ("name", "type"))


def _redcap_fields(table: Table) -> Iterator[_Field]:
    for row in table.rows:
        cell = {key: row.text(titles[0]) or row.text(titles[1]) or "" for key, titles in _REDCAP.items()}
        pairs = (choice.partition(",") for choice in cell["choices"].split("|") if "," in choice)
        choices = {code.strip(): meaning.strip() for code, _, meaning in pairs}
        if cell["type"] == "checkbox":
            for code, meaning in choices.items():
                yield _Field(f"{cell['name']}___{re.sub('[-.]', '_', code.lower())}", meaning)
        elif cell["type"] in ("radio", "dropdown"):
            yield _Field(cell["name"], cell["label"], list(choices), choices)
        elif cell["type"] != "descriptive":
            yield _Field(cell["name"], cell["label"])


def _table_fields(table: Table, described: dict[str, _Field]) -> list[_Field]:
    fields = []
    for title in table.titles:
        known = described.get(title, _Field(title))
        cells = (row.cell(row.header.titled(title)) for row in table.rows)
        fields.append(replace(known, values=list(dict.fromkeys([*known.values, *filter(None, cells)]))))
    return fields


_Sources = Sequence[tuple[list[_Field], list[str]]]
_Found = dict[str, tuple[list[_Field], str | None]]  # by name: its fields, and why they are a guess


def _match(sources: _Sources) -> _Found:
    """Find each name's column in each table. Only the ids and the sessions may be in several."""
    found: _Found = {}
    for fields, names in sources:
        header = Header("", "", [one.title for one in fields])
        exact = {name: fields[column.position] for name in names if (column := header.column(name))}
        spare = [one for one in fields if one not in exact.values()]
        items = phq_items(one.title for one in spare)
        if "phq8" in names and "phq8" not in exact and len(items) >= PHQ8_ITEM_COUNT:
            summed = [one for title in items[:PHQ8_ITEM_COUNT] for one in spare if one.title == title]
            found.setdefault("phq8", (summed, "PHQ-8 is the sum of the first eight items."))
        spare = [one for one in spare if one.title not in items]
        for name in sorted(names, key=lambda name: name not in ("path", "participant")):
            earlier, why = found.get(name, ([], None))
            one = exact.get(name)
            if earlier and name not in ("participant", "session"):
                continue
            if one is None and (one := _likeliest(name, spare)):
                spare.remove(one)
                why = _CHECKS.get(name, "")
            if one and one.title in REPEAT_INSTANCE:
                why = "Its numbers must be those of the visits."
            if one and one.title not in [other.title for other in earlier]:
                found[name] = ([*earlier, one], why)
    return found


def _likeliest(name: str, fields: Sequence[_Field]) -> _Field | None:
    if name == "path":
        audio = [one for one in fields if one.values and Path(one.values[0]).suffix.lower() in AUDIO_SUFFIXES]
        if audio:
            return audio[0]
    if name == "end":
        fields = [one for one in fields if not re.search("dur|length", plain(one.title))]
    by_title = [one for one in fields if meant_for(one.title, [name])]
    by_label = [one for one in fields if one.label and meant_for(one.label, [name])]
    by_spelling = [one for one in fields if len(name) > _SHORT_NAME and nearest(one.title, [name], 0.7)]
    first_column = fields[:1] if name == "participant" else []  # tables begin with the id
    return next(iter([*by_title, *by_label, *by_spelling, *first_column]), None)


def _entry(name: str, fields: Sequence[_Field], guess: str | None, target: Target | None) -> Iterator[str]:
    titles = [one.title for one in fields]
    is_sum = name == "phq8" and len(fields) > 1
    source = _sequence(titles) if len(titles) > 1 else _scalar(titles[0])
    mark = "" if guess is None else f"  {GUESS} {guess}".rstrip()
    codes = list(_codes(fields, replace(PHQ8, range=PHQ_ITEM_RANGE) if is_sum else target)) if target else []
    if codes or is_sum:
        yield f"  {_scalar(name)}:"
        yield f"    {'sum' if is_sum else 'column'}: {source}{mark}"
        yield from codes
    else:
        yield f"  {_scalar(name)}: {source}{mark}"


def _codes(fields: Sequence[_Field], target: Target) -> Iterator[str]:
    """Yield the lines that give a meaning to the values that are not understood as they stand."""
    values = list({value_key(value): value for one in fields for value in one.values}.values())
    choices = {value_key(code): meaning for one in fields for code, meaning in one.choices.items()}
    letters = _SEX_LETTERS.get(frozenset(plain(value) for value in values if value.isalpha()), {})
    codes = {}
    missing = []
    for value in values:
        label = choices.get(value_key(value))
        if target is SEX and plain(value) in letters:
            codes[value] = letters[plain(value)]
        elif isinstance(target, Score) and label and _PERHAPS_MISSING.fullmatch(plain(label)):
            missing.append(value)
        elif _is_understood(target, value) and (not label or isinstance(target, Score)):
            continue
        elif meaning := _meaning(target, label or value):
            codes[value] = meaning
        elif _PERHAPS_MISSING.fullmatch(value_key(label or value)):
            missing.append(value)
        elif not _is_understood(target, value) or label:
            codes[value] = ""
    if target is SEX and any(codes.values()):  # once there are codes, F and M must be among them
        usual = {"f": "female", "m": "male"}
        codes = {value: usual[plain(value)] for value in values if plain(value) in usual} | codes
    if codes:
        yield "    codes:"
    for value, meaning in list(codes.items())[:_MOST_CODES]:
        label = choices.get(value_key(value))
        note = f" REDCap calls it {printable(label, 100)}." if label else ""
        if meaning:
            yield f"      {_scalar(value)}: {_scalar(meaning)}  {GUESS}{note}"
        else:
            yield f"      # {_scalar(value)}:  # What does this mean?{note}"
    if missing:
        yield f"    missing: {_sequence(missing[:_MOST_CODES])}  {GUESS}"


def _is_understood(target: Target, value: str) -> bool:
    row = row_of("", "", {target.column: value})
    try:
        return not reading_of(row, target, row.header.columns(target.column)).doubt
    except SottovoceError:
        return False


def _meaning(target: Target, text: str) -> str | None:
    """Return a value that the target understands, and that a word in some language may stand for."""
    translations = [meaning for meaning, words in _WORDS.items() if plain(text) in words.split()]
    candidates = [plain(text), PHQ_POINTS.get(plain(text), "?"), *translations]
    return next((meaning for meaning in candidates if _is_understood(target, meaning)), None)


def _other_columns(sources: _Sources, found: _Found) -> list[str]:
    used = {one.title for fields, _ in found.values() for one in fields}
    others = {one.title: one for fields, _ in sources for one in fields if one.title not in used}
    lines = ["\n  # Other columns. To read one, give it the name that a study uses."] if others else []
    for one in list(others.values())[:_MOST_OTHER_COLUMNS]:
        codes = [f"{_scalar(code)}: {_scalar(meaning)}" for code, meaning in one.choices.items()][
            :_MOST_CODES
        ]
        entry = (
            f"{{column: {_scalar(one.title)}, codes: {{{', '.join(codes)}}}}}"
            if codes
            else _scalar(one.title)
        )
        lines.append(f"  # NAME: {entry}" + (f"  # {printable(one.label, 100)}" if one.label else ""))
    return lines


def _sheets(tables: Sequence[Table]) -> Iterator[str]:
    if any(len(table.headers) > 1 or table.unread_sheets for table in tables):
        read = [name for table in tables for name in table.read_sheets]
        yield f"\nsheets: {_sequence(read)}  {GUESS} Keep those that should be read."
    if unread := [name for table in tables for name in table.unread_sheets]:
        yield f"ignore: {_sequence(unread)}  {GUESS} These sheets have other columns."


def _scalar(text: str) -> str:
    """Write a table's text so that YAML reads it back, and on one line."""
    text = text[:200]
    if re.fullmatch(r"-?\w[\w.]*( [\w.]+)*", text) and text.isprintable():
        return text
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _sequence(texts: Sequence[str]) -> str:
    return f"[{', '.join(map(_scalar, texts))}]"
