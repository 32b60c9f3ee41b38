"""What a release's user docs show, and what of that is gone today.

A release's ``surface.json`` has:

- ``commands``: each command's documented ``flags``, and how many parameters it ``requires``.
- ``variables``: environment variables.
- ``python``: each public name, with its documented parameters or attributes.
- ``keys``: for each JSON output, the paths of its documented keys, as ``privacy.sites.epsilon``.
- ``units``: the commands that its systemd units start.

A name may go if CHANGELOG.md has it in backticks under the newest "Upgrade steps".
"""

import ast
import dataclasses
import inspect
import json
import pkgutil
import re
import runpy
from functools import cache

import typer

from tests.support.released import rig

# Where 5fa8724 describes each output. Its manual includes these modules' docstrings.
DESCRIBED_IN = {
    "check": ["sottovoce/corpora/survey.py"],
    "plan": ["sottovoce/planning/forecast.py"],
    "simulate": ["sottovoce/evaluation/report.py", "sottovoce/privacy/statement.py"],
    "deployed report": ["sottovoce/evaluation/report.py", "sottovoce/privacy/statement.py"],
    "compare": ["sottovoce/compare/table.py"],
    "server status": ["sottovoce/server/status.py"],
    "site status": ["sottovoce/client/status.py"],
    "site ledger": ["sottovoce/client/status.py"],
    "doctor": ["docs/formats.md"],
    "hub status": ["docs/formats.md"],
    "edge run": ["docs/devices.md"],
}
PYTHON_NAMES = (
    *("api:load_study", "api:simulate", "api:Run", "api:Run.save", "api:Score", "api:SottovoceError"),
    *("api:Scorer", "api:Scorer.score", "methods:Objective", "methods:Settings", "methods:Person"),
)
# Examples of what the docs call TASK and PREDICTOR.
_EXAMPLES = {"agitation", "model"}
# What a report has under these keys depends on its study and its numbers.
_VARYING = {
    *("attacks", "calibration", "constant", "differences", "groups", "loudness", "maps", "private_results"),
    *("not_measurable", "quality_by_label", "quality_by_site", "roc", "sites_alone", "voice_similarity"),
}


def commands():
    """Return every command of the Sottovoce that is imported, by its words."""
    from sottovoce.cli.main import app

    def under(words, command):
        if not hasattr(command, "commands"):
            yield " ".join(words), command
        for word, inner in getattr(command, "commands", {}).items():
            yield from under([*words, word], inner)

    return dict(under([], typer.main.get_command(app)))


def flags_of(command):
    spellings = [name for parameter in command.params for name in parameter.opts + parameter.secondary_opts]
    return sorted(name for name in spellings if name.startswith("-"))


def required_count(command):
    return sum(parameter.required for parameter in command.params)


def members_of(name):
    """Return a function's parameters in order, or a class's public attributes."""
    found = pkgutil.resolve_name(f"sottovoce.{name}")
    if inspect.isfunction(found):
        return [parameter for parameter in inspect.signature(found).parameters if parameter != "self"]
    fields = [field.name for field in dataclasses.fields(found)] if dataclasses.is_dataclass(found) else []
    return sorted(member for member in {*fields, *vars(found)} if not member.startswith("_"))


def keys_of(value, prefix=""):
    """Return the path of every key in some JSON. The items of a list share its path."""
    if isinstance(value, list):
        return {path for item in value for path in keys_of(item, prefix)}
    if not isinstance(value, dict):
        return set()
    paths = set()
    for key, item in value.items():
        paths |= {prefix + key} | keys_of(item, f"{prefix}{key}.")
    return paths


def code_words(text):
    """Return the words that a page or a docstring sets as code."""
    spans = re.findall(r"```.*?```|``.+?``|`[^`]+`", text, re.DOTALL)
    return set(re.findall(r"[\w-]+", " ".join(spans)))


def documented_keys(paths, text):
    words = code_words(text) | _EXAMPLES
    documented = []
    for path in paths:
        keys = path.split(".")
        varies = _VARYING.intersection(keys[:-1]) or re.search(r"held_out\.\w*releases\.", path)
        if words.issuperset(keys) and not varies:
            documented.append(path)
    return sorted(documented)


def documented_members(names, manual):
    """Return each name's members that the manual has in its part on Python, or on adding an objective."""
    parts = re.findall(r"(?ms)^## (?:Python|Add an objective)$.*?(?=^##? |\Z)", manual)
    words = code_words("\n".join(parts)) - {"model"}  # there it is part of a file's name
    return {name: [member for member in members_of(name) if member in words] for name in names}


def shown_in_docs(source, outputs):
    """Return the surface of the imported release, given its folder and an example of each JSON output."""

    def description(path):
        text = (source / path).read_text()
        if path.endswith(".py"):
            return ast.get_docstring(ast.parse(text))
        return text.rpartition("## The coordinator")[2]  # formats.md has the bundle's keys before that

    fill_in = runpy.run_path(str(source / "docs/hooks.py"))["on_page_markdown"]
    manual = "\n".join(
        fill_in(page.read_text()) for page in [source / "README.md", *source.glob("docs/*.md")]
    )
    words = code_words(manual)
    variables = set(re.findall(r"SOTTOVOCE_[A-Z_]+", manual))
    for command in commands().values():
        variables |= {parameter.envvar for parameter in command.params if parameter.envvar}
    units = "".join(path.read_text() for path in sorted(source.glob("deploy/*/*.service")))
    return {
        "commands": {
            name: {
                "flags": sorted(words.intersection(flags_of(command))),
                "requires": required_count(command),
            }
            for name, command in commands().items()
        },
        "variables": sorted(variables & set(re.findall(r"\w+", manual))),
        "python": documented_members(PYTHON_NAMES, manual),
        "keys": {
            output: documented_keys(keys_of(outputs[output]), "\n".join(map(description, paths)))
            for output, paths in DESCRIBED_IN.items()
        },
        "units": re.findall(r"(?m)^ExecStart=\S+/sottovoce (.*)", units),
    }


def as_json(surface):
    """Write a surface with a line for each command, name and output."""
    topics = []
    for topic, items in surface.items():
        if isinstance(items, dict):
            lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(item)}" for name, item in items.items())
            topics.append(f' "{topic}": {{\n{lines}\n }}')
        else:
            topics.append(f' "{topic}": {json.dumps(items)}')
    return "{\n" + ",\n".join(topics) + "\n}\n"


@cache
def pinned(release):
    return rig.read_json(rig.HERE / release / "surface.json")


def unexplained(names):
    """Return those of some removed names that the changelog gives no upgrade step for."""
    changelog = (rig.CHECKOUT / "CHANGELOG.md").read_text()
    steps = changelog.split("### Upgrade steps")[1].split("\n##")[0]
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", steps)]

    def explained(name):
        return any(re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", span) for span in spans)

    return sorted(name for name in names if not explained(name))


def lost_keys(release, output, value):
    """Return the documented keys of an output that ``value`` lacks, and that no upgrade step explains."""
    lost = set(pinned(release)["keys"][output]) - keys_of(value)
    return unexplained(path for path in lost if path.rpartition(".")[0] not in lost)
