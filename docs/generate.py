"""Writes the generated parts of the manual from the code: ``python docs/generate.py``.

A generated part of a page stands between two comments, of which the first says what it is made from::

    <!-- generated: settings sottovoce/study/schema.py Study -->
    <!-- end generated -->

The kinds are ``docstring`` (a module's), ``api`` (a module's public names), ``commands`` (a Typer app's) and
``settings`` (a pydantic model's keys, from the docstring under each).
"""

import ast
import importlib
import inspect
import itertools
import json
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import typer
from pydantic import BaseModel

from sottovoce.api import load_study
from sottovoce.study.section import AUTO

ROOT = Path(__file__).resolve().parents[1]
_PART = re.compile(
    r"^(<!-- generated: ([^\n]+) -->)\n.*?^(<!-- end generated -->)$", re.MULTILINE | re.DOTALL
)
_BOUNDS = {"ge": "at least", "gt": "over", "le": "at most", "lt": "under"}


def filled_in(page: str) -> str:
    """Return a page's text with every generated part made afresh."""
    return _PART.sub(lambda part: f"{part[1]}\n\n{_generated(*part[2].split())}\n\n{part[3]}", page)


def stale_pages(folder: Path = ROOT / "docs") -> dict[Path, str]:
    """Return the right text of each page that is out of date."""
    pages = {path: filled_in(path.read_text()) for path in sorted(folder.glob("*.md"))}
    return {path: text for path, text in pages.items() if text != path.read_text()}


def _generated(kind: str, path: str, name: str = "") -> str:
    if kind == "docstring":
        docstring = ast.get_docstring(ast.parse((ROOT / path).read_text())) or ""
        return docstring.replace("``", "`")
    module = importlib.import_module(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    if kind == "api":
        paragraphs = _api(module)
    elif kind == "commands":
        paragraphs = _commands(typer.main.get_command(getattr(module, name)), "sottovoce")
    elif kind == "settings":
        defaults = load_study("default") if name.startswith("Study") else None
        paragraphs = _settings(getattr(module, name), "", defaults)
    else:
        raise ValueError(f"There is no kind of generated part named {kind}.")
    return "\n\n".join(paragraphs).replace("``", "`")


def _table(head: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(head), "|---" * len(head) + "|", *map(line, rows)])


def _commands(command: Any, name: str) -> Iterator[str]:
    if hasattr(command, "commands"):
        for word, inner in command.commands.items():
            if not inner.hidden:
                yield from _commands(inner, f"{name} {word}")
        return
    context = typer.Context(command, info_name=name)
    yield f"### {name.removeprefix('sottovoce ')}"
    yield f"`{' '.join([name, *command.collect_usage_pieces(context)])}`"
    yield command.help
    described = [parameter.get_help_record(context) for parameter in command.params if not parameter.hidden]
    if described:
        # A table's code span cannot hold the bar between choices.
        rows = [(f"`{flag.replace('|', ', ')}`", text) for flag, text in described]
        yield _table(("Argument", "Meaning"), rows)


def _settings(section: type[BaseModel], prefix: str, defaults: BaseModel | None) -> Iterator[str]:
    """Yield a table of a section's keys, and then those of the sections under them."""
    meanings = _key_docstrings(section)
    rows = []
    subsections = []
    for key, field in section.model_fields.items():
        if key not in meanings:
            raise LookupError(f"{section.__name__}.{key} needs a docstring under it, for the manual.")
        if defaults is not None and hasattr(defaults, key):
            default = getattr(defaults, key)
        else:
            default = field.get_default(call_default_factory=True)
        if subsection := _section_in(field.annotation):
            step = {dict: ".NAME.", tuple: "[]."}.get(typing.get_origin(field.annotation), ".")
            values = default if isinstance(default, subsection) else None
            subsections.append((subsection, prefix + key + step, values))
            default = None
        if AUTO in field.metadata:
            default = AUTO
        shown = "required" if field.is_required() else _shown(default)
        rows.append((f"`{key}`", shown, f"{meanings[key]} {_allowed(field)}"))
    if prefix:
        yield f"### {prefix.rstrip('.')}"
    yield _table(("Key", "Default", "Meaning"), rows)
    for subsection, path, values in subsections:
        yield from _settings(subsection, path, values)


def _key_docstrings(section: type[BaseModel]) -> dict[str, str]:
    """Return the docstring under each key of a section, and of the sections that it inherits from."""
    meanings = {}
    for kind in reversed(section.__mro__[: section.__mro__.index(BaseModel)]):
        body = typing.cast(ast.ClassDef, ast.parse(inspect.getsource(kind)).body[0]).body
        for key, text in itertools.pairwise(body):
            if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr):
                meanings[key.target.id] = text.value.value
    return meanings


def _section_in(annotation: Any) -> type[BaseModel] | None:
    kinds = [annotation, *typing.get_args(annotation)]
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def _shown(value: object) -> str:
    if value in (None, "", (), {}):
        return ""
    return "`" + json.dumps(value).replace('"', "") + "`"


def _allowed(field: Any) -> str:
    if typing.get_origin(field.annotation) is typing.Literal:
        return f"Values: {', '.join(map(_shown, typing.get_args(field.annotation)))}."
    bounds = [
        f"{word} {getattr(rule, key):,}"
        for key, word in _BOUNDS.items()
        for rule in field.metadata
        if hasattr(rule, key)
    ]
    return f"Range: {', '.join(bounds)}." if bounds else ""


def _api(module: ModuleType) -> Iterator[str]:
    for name in module.__all__:
        member = getattr(module, name)
        yield f"### {name}"
        yield from _described(name, member)
        public = {part: value for part, value in vars(member).items() if not part.startswith("_")}
        properties = [(part, value) for part, value in public.items() if isinstance(value, property)]
        if properties:
            yield _table(
                ("Property", "Meaning"), [(f"`{part}`", value.__doc__) for part, value in properties]
            )
        for part, value in public.items():
            if inspect.isfunction(value):
                yield from _described(f"{name}.{part}", value)


def _described(name: str, member: Any) -> Iterator[str]:
    """Yield a member's signature if users call it, and then its docstring."""
    only_returned = inspect.isclass(member) and (
        hasattr(member, "__dataclass_fields__") or issubclass(member, Exception)
    )
    if not only_returned:
        parameters = inspect.signature(member).parameters.values()
        plain = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
        yield f"`{name}{inspect.Signature(plain)}`"
    listed = re.sub(r"\n    (\w+):", r"\n- `\1`:", inspect.getdoc(member) or "")
    yield re.sub(r"(Args|Attributes):\n", "", listed)


def main() -> None:
    """Rewrite each page that is out of date."""
    for path, text in stale_pages().items():
        path.write_text(text)
        print(f"Wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
