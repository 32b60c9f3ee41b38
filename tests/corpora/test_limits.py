"""Each limit on a table, a YAML file or a bundle, at its real value, under a cap on memory and CPU time."""

import json
import subprocess
import sys
import zipfile
import zlib

import openpyxl
import pytest

from sottovoce.corpora import delimited, tables, workbooks

pytestmark = pytest.mark.slow

pytest.importorskip("resource")

HEADER = "path,participant\n"
READ = """
import json, resource, sys
from pathlib import Path
from sottovoce.corpora.read import read_corpus
from sottovoce.errors import SottovoceError
from sottovoce.runtime.bundle import load_bundle
from sottovoce.storage.document import read_document

mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 350_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
results = {}
for path in Path(sys.argv[1]).iterdir():
    try:
        reader = {".yaml": read_document, ".sottovoce": load_bundle}.get(path.suffix)
        found = reader(path) if reader else len(read_corpus(path).recordings)
        results[path.name] = str(found)
    except SottovoceError as error:
        results[path.name] = f"{error} {error.__cause__!r}"
print(json.dumps(results))
"""
EXPECTED = {
    "bytes.csv": "limit of 200 MB",
    "lines.csv": "limit of 2,000,000 lines",
    "cells.csv": "20,000,000 cells",
    "columns.csv": "limit of 16,384 columns",
    "widest.csv": "1",
    "name.csv": "over the limit of 4,096",
    "digits.csv": "Write a number",
    "late.csv": "to 1",
    "preamble.csv": "header is on line 31, past the limit of 30",
    "styled.xlsx": "1",
    "far.xlsx": "1",
    "merged.xlsx": "1",
    "diagonal.xlsx": "20,000,000 cells",
    "tags.xlsx": "10,000,000 XML tags",
    "unpacked.xlsx": "200 MB, unpacked",
    "understated.xlsx": "1",
    "bytes.yaml": "limit of 1 MB",
    "deep.yaml": "nested more than 20 deep",
    "aliases.yaml": "20,000 values",
    "unpacked.sottovoce": "too large for a model",
    "understated.sottovoce": "Bad CRC-32",
    "bzip2.sottovoce": "another compression",
}


def write_workbooks(folder):
    book = openpyxl.Workbook()
    book.active.append(["path", "participant"])
    book.active.append(["a.wav", "1"])
    book.save(plain := folder.parent / "plain.xlsx")
    with zipfile.ZipFile(plain) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}

    def write(name, rows="", after="", padded=None, understate=False):
        with zipfile.ZipFile(folder / name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for part, data in parts.items():
                with archive.open(part, "w") as file:
                    file.write(data.replace(b"</sheetData>", f"{rows}</sheetData>{after}".encode()))
                    for _ in range(padded if padded and part == "xl/styles.xml" else 0):
                        file.write(b" " * 1_000_000)
            if understate:
                stated, data = archive.getinfo("xl/styles.xml"), parts["xl/styles.xml"]
                stated.file_size, stated.CRC = len(data), zlib.crc32(data)

    letter = openpyxl.utils.get_column_letter
    write("styled.xlsx", "".join(f'<row r="{n}"><c r="XFD{n}" s="0"/></row>' for n in range(3, 20_003)))
    write("far.xlsx", '<row r="1048576"><c r="XFD1048576" t="inlineStr"><is><t> </t></is></c></row>')
    write("merged.xlsx", after='<mergeCells><mergeCell ref="B2:XFD1048576"/></mergeCells>')
    write(
        "diagonal.xlsx",
        "".join(f'<row r="{n}"><c r="{letter(n)}{n}"><v>1</v></c></row>' for n in range(3, 5000)),
    )
    write("tags.xlsx", "<row/>" * workbooks.MOST_XML_TAGS)
    write("unpacked.xlsx", padded=201)
    write("understated.xlsx", padded=400, understate=True)


def write_bundles(folder):
    def write(name, megabytes, compression=zipfile.ZIP_DEFLATED, stated=None):
        with zipfile.ZipFile(folder / name, "w", compression, compresslevel=1) as archive:
            with archive.open("manifest.json", "w") as file:
                for _ in range(megabytes):
                    file.write(b" " * 1_000_000)
            if stated:
                archive.getinfo("manifest.json").file_size = stated

    write("unpacked.sottovoce", 65)
    write("understated.sottovoce", 400, stated=1000)  # more than the cap on memory
    write("bzip2.sottovoce", 1, zipfile.ZIP_BZIP2)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on memory")
    (folder := tmp_path_factory.mktemp("limits") / "inputs").mkdir()
    texts = {
        "lines.csv": HEADER + "a,1\n" * delimited.MOST_LINES,
        "cells.csv": HEADER + "," * tables.MOST_CELLS,
        "columns.csv": "x," * tables.MOST_COLUMNS + HEADER,
        "widest.csv": "".join(f"item_{n}," for n in range(tables.MOST_COLUMNS - 2))
        + HEADER
        + "1," * (tables.MOST_COLUMNS - 1)
        + "1",
        "name.csv": HEADER + "a" * 5_000_000 + ",1",
        "digits.csv": "path,participant,age\na,1," + "1" * 1_000_000 + "x",
        "late.csv": "path,participant,start\na,1,1000001",
        "preamble.csv": "a,note\n" * 30 + HEADER + "a,1",
        "bytes.yaml": "#" * 1_000_001,
        "deep.yaml": "a: " + "[" * 900_000,
        "aliases.yaml": "a0: &a0 [x]\n"
        + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 15)),
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    with (folder / "bytes.csv").open("wb") as file:
        file.truncate(10 * tables.LARGEST_TABLE_BYTES)
    write_workbooks(folder)
    write_bundles(folder)
    done = subprocess.run([sys.executable, "-c", READ, folder], capture_output=True, text=True, check=False)
    (folder / "bytes.csv").unlink()
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("name", "expected"), EXPECTED.items())
def test_it_is_read_or_refused_within_the_caps(results, name, expected):
    assert results[name] == expected if expected == "1" else expected in results[name]
    assert len(results[name]) < 600
