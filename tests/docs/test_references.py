"""Every command, flag, target, file and link that a page names exists, and every flag is on some page."""

import re

import pytest
import typer

from sottovoce.cli.main import app
from tests.docs.pages import PAGES, ROOT, commands, prose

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


def leaves(command, name=""):
    if not hasattr(command, "commands"):
        return {name.strip(): command}
    return {k: v for part, sub in command.commands.items() for k, v in leaves(sub, f"{name} {part}").items()}


def undocumented(name, command):
    """The flags that stand on no page that names their command. Either of --x and --no-x will do."""
    named = re.compile(rf"(`|sottovoce |^){name}\b", re.MULTILINE)
    pages = [text for path in PAGES.values() if named.search(text := path.read_text())]
    shown = set(re.findall(r"--[a-z0-9-]+", " ".join(pages)))
    options = [[*p.opts, *p.secondary_opts] for p in command.params if not getattr(p, "hidden", False)]
    return [flags[0] for flags in options if flags[0].startswith("--") and not shown & set(flags)]


def test_every_flag_is_on_a_page_about_its_command():
    assert {n: flags for n, command in leaves(TOP).items() if (flags := undocumented(n, command))} == {}
    assert "--crops" in undocumented("hub publish", TOP.commands["pretrain"])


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


@every_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


def test_the_reference_lists_every_command():
    rows = PAGES["reference"].read_text().splitlines()
    for name, command in TOP.commands.items():
        own = " ".join(row for row in rows if row.startswith("|") and re.search(rf"`{name}\b", row))
        assert own and all(f"`{part}`" in own for part in getattr(command, "commands", ())), name
