"""A MkDocs hook that adds the files at the top of the repository to the manual."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]


def on_files(files: Files, config: Any) -> Files:
    """Add the README as the first page, and the other top-level files beside it."""
    for path in sorted(ROOT.glob("*.md")):
        name = "index.md" if path.name == "README.md" else path.name
        files.append(File.generated(config, name, content=path.read_text().replace("](docs/", "](")))
    for name in ("LICENSE", "CITATION.cff"):
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point links to top-level files at their copies in the manual."""
    return re.sub(r"\]\(\.\./([A-Z]+\b)", r"](\1", markdown)
