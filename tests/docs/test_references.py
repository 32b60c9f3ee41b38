"""Every command, flag, target, file and link that a page names exists, and the manual builds."""

import re
import runpy
import shutil

import pytest
import typer
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

from sottovoce import __version__
from sottovoce.cli.main import app
from tests.support.pages import PAGES, ROOT, commands, prose

TOP = typer.main.get_command(app)
every_page = pytest.mark.parametrize("page", PAGES)


def flags_of(command):
    return {
        flag for option in command.params for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-"
    }


def unknown_in(words):
    command = TOP
    for word in words:
        if hasattr(command, "commands") and re.fullmatch("[a-z]+", word):
            if word not in command.commands:
                return [word]
            command = command.commands[word]
    return sorted(set(re.findall(r"--[a-z-]+", " ".join(words))) - flags_of(command) - {"--help"})


def test_a_wrong_command_or_flag_is_noticed():
    assert unknown_in(["site", "joyn"]) == ["joyn"] and unknown_in(["score", "[--window]"]) == ["--window"]


@every_page
def test_commands_and_flags_exist(page):
    quoted = [span.split() for span in re.findall(r"`sottovoce ([^`]+)`", prose(page))]
    assert [words for words in quoted + commands(page) if unknown_in(words)] == []


@every_page
def test_targets_and_files_exist(page):
    text = PAGES[page].read_text()
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE)) <= targets
    files = re.findall(r"(?<![\w/])((?:tests|benchmarks|deploy|\.ci)/[\w./-]*\w)", text)
    assert [name for name in files if not (ROOT / name).exists()] == []


@pytest.fixture
def manual(tmp_path):
    """A copy of the pages, and a function that builds it."""
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    places = {"docs_dir": str(tmp_path / "docs"), "site_dir": str(tmp_path / "site")}
    return lambda: build(load_config(str(ROOT / "mkdocs.yml"), **places))


@pytest.fixture(scope="module")
def stale_pages():
    return runpy.run_path(str(ROOT / "docs/generate.py"))["stale_pages"]


def test_the_generated_reference_is_current(stale_pages):
    stale = [path.name for path in stale_pages()]
    assert not stale, f"Out of date: {', '.join(stale)}. Run `python docs/generate.py`, and commit the pages."


def test_a_stale_reference_is_noticed(stale_pages, tmp_path):
    page = tmp_path / "reference.md"
    page.write_text(PAGES["reference"].read_text().replace("--overdue-minutes", "--overdue"))
    assert "--overdue-minutes" in stale_pages(tmp_path)[page]


def test_the_version_is_the_same_everywhere():
    assert re.search(r"(?m)^## (.+)", (ROOT / "CHANGELOG.md").read_text())[1] == __version__
    assert f"\nversion: {__version__}\n" in (ROOT / "CITATION.cff").read_text()


def test_the_site_builds_with_its_generated_reference(manual, tmp_path):
    manual()
    for page, parts in {
        "reference": [
            "sottovoce hub alert",
            "--overdue-minutes",
            "A new or empty folder",
        ],
        "python": [
            "Run.save(folder",
            "predictions_frame",
            "Scorer.score(audio, rate=None, *, progress=True)",
        ],
        "study": ["noise_drift", "tasks.NAME", "DP-SGD steps"],
        "site": ["confirmed_ids"],
        "formats": ["noise_multiplier"],
    }.items():
        html = (tmp_path / f"site/{page}.html").read_text()
        assert [part for part in parts if part not in html] == []


@pytest.mark.parametrize("link", ["nowhere.md", "privacy.md#nowhere"])
def test_a_broken_link_fails_the_build(manual, tmp_path, link):
    (tmp_path / "docs/glossary.md").write_text(f"# Glossary\n\n[A link]({link})\n")
    with pytest.raises(Abort):
        manual()
