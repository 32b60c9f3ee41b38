"""Tell a corpus's layout and read it.

A layout is a module with ``NAME``, ``matches(tree) -> bool`` and ``read(tree, options) -> Cohort``, listed
in ``LAYOUTS``. It gives recordings the study's labels with a ``labels.LabelReader`` and ``joins.joined``.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from sottovoce.audio.decode import AUDIO_SUFFIXES
from sottovoce.corpora import androids, bridge2ai, cremad, daic, transcripts
from sottovoce.corpora.cohort import Cohort, ReadOptions
from sottovoce.corpora.columns import column_warnings, require_columns
from sottovoce.corpora.dictionary import Dictionary, dictionary_for
from sottovoce.corpora.faults import misfit
from sottovoce.corpora.ids import id_warnings
from sottovoce.corpora.label_table import with_label_table
from sottovoce.corpora.manifest import read_manifest
from sottovoce.corpora.memory_tables import memory_table
from sottovoce.corpora.recorded_tasks import require_recorded_tasks, with_chosen_tasks
from sottovoce.corpora.sites import kept_apart, site_warnings, with_mapped_sites
from sottovoce.corpora.table_copies import table_source
from sottovoce.corpora.tables import TABLE_SUFFIXES
from sottovoce.corpora.text import listed, plain
from sottovoce.corpora.tree import SYNTHETIC_MARKER, Tree
from sottovoce.errors import SottovoceError
from sottovoce.tasks import DataSpec

LAYOUTS = (bridge2ai, androids, daic, cremad)
_DEFAULT = DataSpec()
_ARCHIVES = (".zip", ".gz", ".tgz", ".tar", ".7z", ".rar")


def read_corpus(
    path: Path,
    *,
    spec: DataSpec = _DEFAULT,
    needed: Collection[str] | None = None,
    sites: Path | None = None,
    dictionary: Path | None = None,
    time_corrections: bool = True,
) -> Cohort:
    """Read a manifest, or a folder in any known layout. No audio is loaded.

    Args:
        spec: The tasks and attributes to read, any table of labels, and the recorded tasks to use.
        needed: For one site of many, the names of the tasks and attributes whose columns it must have. It
            may then lack the others, and some of the recorded tasks. By default it must have everything.
        sites: A table of participant and site. The default is a ``sites.csv`` at the top of the folder.
        dictionary: A data dictionary. The default is a ``dictionary.yaml`` beside the manifest, or at the top
            of the folder.
        time_corrections: Whether the known offsets are added to DAIC-WOZ transcripts.
    """
    return _read_all([(path, _open(path))], ReadOptions(spec, sites, time_corrections), needed, dictionary)[0]


def read_corpora(
    paths: Iterable[Path],
    *,
    spec: DataSpec = _DEFAULT,
    needed: Collection[str] | None = None,
    sites: Path | None = None,
    dictionary: Path | None = None,
    time_corrections: bool = True,
) -> list[Cohort]:
    """Read corpora that are to train together, under distinct names. Refuses any that share people.

    A folder that holds several corpora, each in a folder of its own, stands for all of them. A column or a
    recorded task that ``spec`` names need only be in one.
    """
    found = [corpus for path in paths for corpus in _each_corpus(path)]
    if sites and len(found) > 1:
        raise SottovoceError(
            f"{sites}: a site mapping is for one corpus. Put it in that corpus's folder as sites.csv."
        )
    cohorts = (
        _read_all(found, ReadOptions(spec, sites, time_corrections), needed, dictionary) if found else []
    )
    names = Counter(cohort.name for cohort in cohorts)
    return [
        replace(cohort, name=f"{cohort.name} {number}") if names[cohort.name] > 1 else cohort
        for number, cohort in enumerate(cohorts, 1)
    ]


def _read_all(
    found: list[tuple[Path, Path | Tree]],
    options: ReadOptions,
    needed: Collection[str] | None,
    named_dictionary: Path | None,
) -> list[Cohort]:
    dictionaries = [dictionary_for(path, named_dictionary) for path, _ in found]
    corpora = [
        (path, _read(path, corpus, replace(options, dictionary=dictionary)))
        for (path, corpus), dictionary in zip(found, dictionaries, strict=True)
    ]
    cohorts = [
        replace(cohort, distinct_ids=dictionary.distinct_ids)
        for cohort, dictionary in zip(kept_apart(corpora), dictionaries, strict=True)
    ]
    place = " and ".join(str(corpus if isinstance(corpus, Path) else path) for path, corpus in found)
    if labels := options.spec.labels:
        own = dictionary_for(labels, named_dictionary)
        dictionaries.append(dictionaries[0] if len(found) == 1 and not own.path else own)
        cohorts = with_label_table(cohorts, labels, dictionaries[-1])
    for dictionary in {one.path.resolve(): one for one in dictionaries if one.path}.values():
        cohorts[0] = _with_dictionary(cohorts[0], dictionary, [title for c in cohorts for title in c.columns])
    cohorts = [_only_recorded(cohort) for cohort in cohorts]
    require_columns(cohorts, place, needed)
    if needed is None:
        require_recorded_tasks(cohorts, place)
    return [
        _with_warnings(with_chosen_tasks(cohort, path))
        for cohort, (path, _) in zip(cohorts, found, strict=True)
    ]


def _with_dictionary(cohort: Cohort, dictionary: Dictionary, titles: Iterable[str]) -> Cohort:
    """Note what a dictionary declares, and name the columns that it expects and no table has."""
    known = set(map(plain, titles))
    expected = (title for entry in dictionary.entries.values() for title in (*entry.titles, *entry.items))
    if absent := [title for title in expected if plain(title) not in known]:
        cohort = cohort.passing_over(
            f"{dictionary.path} names columns that none of these tables has: {listed(absent)}. Check their "
            "spelling, or give their table with --labels."
        )
    mapping = (*cohort.mapping, f"From {dictionary.path}:", *dictionary.described())
    return replace(cohort, mapping=mapping).passing_over(*dictionary.doubts())


def _only_recorded(cohort: Cohort) -> Cohort:
    """Drop people with no recording. They stay until here, so that nobody else is given their rows."""
    return replace(
        cohort,
        participants=tuple(person for person in cohort.participants if person.recordings),
        without_recordings=tuple(person.id for person in cohort.participants if not person.recordings),
    )


def _with_warnings(cohort: Cohort) -> Cohort:
    warnings, notes = id_warnings(cohort.suspect_ids)
    cohort = cohort.warned(*column_warnings(cohort.unused_columns), *warnings, *site_warnings(cohort))
    return replace(cohort, local_notes=(*notes, *cohort.local_notes))


def _open(path: Path) -> Path | Tree:
    """Return a manifest, or else the folder's files."""
    try:
        if memory_table(path) or table_source(path) != path:
            return path
        if not path.exists():
            raise SottovoceError(f"{path}: does not exist. Give a corpus folder or a manifest.")
        if path.is_dir():
            return _table_in(path, "manifest") or Tree(path)
        if path.suffix.lower() in (*AUDIO_SUFFIXES, *_ARCHIVES) or _is_features(path) or not path.is_file():
            raise SottovoceError(f"{path}: is not a manifest. Give the folder of the unpacked corpus.")
        return path
    except OSError as error:
        raise SottovoceError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from error


def manifest_of(path: Path) -> Path | None:
    """Return the manifest that a path is or holds; ``None`` for a folder in another layout."""
    corpus = _open(path)
    return corpus if isinstance(corpus, Path) else None


def _is_features(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and "spectrogram" in path.name.lower()


def _table_in(folder: Path, stem: str) -> Path | None:
    names = [stem + suffix for suffix in TABLE_SUFFIXES]
    found = sorted(path for path in folder.iterdir() if path.name.lower() in names)
    if len(found) > 1:
        raise SottovoceError(
            f"{folder}: holds both {found[0].name} and {found[1].name}. Remove or rename one."
        )
    return found[0] if found else None


def _layouts(tree: Tree) -> list[ModuleType]:
    return [layout for layout in LAYOUTS if layout.matches(tree)]


def _each_corpus(path: Path) -> list[tuple[Path, Path | Tree]]:
    corpus = _open(path)
    if isinstance(corpus, Path) or len(_layouts(corpus)) < 2:
        return [(path, corpus)]
    tops = {path / name.split("/")[0] for name in map(corpus.name_of, corpus.files) if "/" in name}
    inside = (found for folder in sorted(tops) for found in _each_corpus(folder))
    return [(at, part) for at, part in inside if isinstance(part, Path) or _layouts(part)] or [(path, corpus)]


def _read(path: Path, corpus: Path | Tree, options: ReadOptions) -> Cohort:
    if isinstance(corpus, Path):
        cohort = read_manifest(corpus, options.spec, options.dictionary)
        synthetic = corpus.with_name(SYNTHETIC_MARKER).is_file()
    else:
        options = replace(options, sites=options.sites or _table_in(path, "sites"))
        cohort = _only_layout(path, corpus).read(corpus, options)
        synthetic = bool(corpus.named(SYNTHETIC_MARKER))
    if not cohort.recordings:
        example = "".join(f" For example, {skip.item}: {skip.reason}" for skip in cohort.skipped[:1])
        misfit(SottovoceError(f"{path}: has no usable recording.{example}"))
    if options.sites:
        cohort = with_mapped_sites(cohort, options.sites, options.dictionary)
    return replace(transcripts.with_transcripts(cohort, path), synthetic=synthetic, spec=options.spec)


def _only_layout(path: Path, tree: Tree) -> ModuleType:
    layouts = _layouts(tree)
    if len(layouts) > 1:
        raise SottovoceError(f"{path}: holds several corpora. Give the folder of one of them.")
    if layouts:
        return layouts[0]
    if manifests := [file for file in tree.files if file.stem.lower() == "manifest"]:
        cure = f"Give the manifest itself, such as {path / tree.name_of(manifests[0])}."
    elif any(file.suffix.lower() in _ARCHIVES for file in tree.files):
        cure = "Unpack its archives first."
    else:
        cure = "Describe it in a manifest.csv with the columns path and participant."
    raise SottovoceError(f"{path}: is none of {', '.join(layout.NAME for layout in LAYOUTS)}. {cure}")
