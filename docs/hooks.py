"""MkDocs hooks: the README as the first page, and the reference generated from the code.

A line that is only a titled link to a source file, as ``[Study](../sottovoce/study/schema.py "settings")``,
gives way to what the title names. So a page read in the repository still leads to the facts.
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
from mkdocs.structure.files import File, Files
from pydantic import BaseModel

from sottovoce.study.load import load_study
from sottovoce.study.schema import Study

ROOT = Path(__file__).resolve().parents[1]
_INCLUDE = re.compile(r'^\[(\S+)\]\(\.\./(\S+)\.py "(\w+)"\)$', re.MULTILINE)
_BOUNDS = {"ge": "at least", "gt": "over", "le": "at most", "lt": "under"}


def on_files(files: Files, config: Any) -> Files:
    """Add the files at the top of the repository."""
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    for name in ("LICENSE", "CITATION.cff"):
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Fill in a page's generated parts."""

    def generated(link: re.Match[str]) -> str:
        name, path, kind = link.groups()
        if kind == "docstring":
            return ast.get_docstring(ast.parse((ROOT / f"{path}.py").read_text())) or ""
        module = importlib.import_module(path.replace("/", "."))
        if kind == "api":
            return "\n\n".join(_api(module))
        if kind == "commands":
            return "\n\n".join(_commands(typer.main.get_command(getattr(module, name)), "sottovoce"))
        section = getattr(module, name)
        return "\n\n".join(_settings(section, "", load_study("default") if section is Study else None))

    return _INCLUDE.sub(generated, markdown)


def _table(head: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [head, ("---",) * len(head), *rows]
    return "\n".join("| " + " | ".join(" ".join(cell.split()) for cell in line) + " |" for line in lines)


def _commands(command: Any, name: str) -> Iterator[str]:
    if hasattr(command, "commands"):
        for part, inner in command.commands.items():
            yield from _commands(inner, f"{name} {part}")
        return
    context = typer.Context(command, info_name=name)
    yield f"### {name.removeprefix('sottovoce ')}"
    yield f"`{' '.join([name, *command.collect_usage_pieces(context)])}`"
    yield command.help
    described = [parameter.get_help_record(context) for parameter in command.params if not parameter.hidden]
    if described:
        yield _table(("Argument", "Meaning"), [(f"`{flag}`", text) for flag, text in described])


def _settings(section: type[BaseModel], prefix: str, defaults: BaseModel | None) -> Iterator[str]:
    """Yield a table of keys, then those of the sections under them. An undocumented key fails the build."""
    body = typing.cast(ast.ClassDef, ast.parse(inspect.getsource(section)).body[0]).body
    meanings = {
        key.target.id: text.value.value
        for key, text in itertools.pairwise(body)
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
    rows, inner = [], []
    for key, field in section.model_fields.items():
        if key not in meanings:
            raise LookupError(f"{section.__name__}.{key} needs a docstring under it, for the manual.")
        default = getattr(defaults, key) if defaults else field.get_default(call_default_factory=True)
        kinds = [field.annotation, *typing.get_args(field.annotation)]
        if nested := next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None):
            step = {dict: ".NAME.", tuple: "[]."}.get(typing.get_origin(field.annotation), ".")
            inner.append((nested, prefix + key + step, default if isinstance(default, nested) else None))
            default = None
        shown = "required" if field.is_required() else _shown(default)
        rows.append((f"`{key}`", shown, f"{meanings[key]} {_allowed(field)}"))
    if prefix:
        yield f"### {prefix.rstrip('.')}"
    yield _table(("Key", "Default", "Meaning"), rows)
    for nested, path, values in inner:
        yield from _settings(nested, path, values)


def _shown(value: object) -> str:
    return "" if value in (None, "", (), {}) else "`" + json.dumps(value).replace('"', "") + "`"


def _allowed(field: Any) -> str:
    if typing.get_origin(field.annotation) is typing.Literal:
        return f"Values: {', '.join(map(_shown, typing.get_args(field.annotation)))}."
    found = {
        word: getattr(rule, key)
        for key, word in _BOUNDS.items()
        for rule in field.metadata
        if hasattr(rule, key)
    }
    return f"Range: {', '.join(f'{word} {bound:,}' for word, bound in found.items())}." if found else ""


def _api(module: ModuleType) -> Iterator[str]:
    for name in module.__all__:
        member = getattr(module, name)
        yield f"### {name}"
        yield from _described(name, member)
        for part, method in vars(member).items():
            if inspect.isfunction(method) and not part.startswith("_"):
                yield from _described(f"{name}.{part}", method)


def _described(name: str, member: Any) -> Iterator[str]:
    if inspect.isfunction(member) or not (
        hasattr(member, "__dataclass_fields__") or issubclass(member, Exception)
    ):
        given = [p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()]
        yield f"`{name}{inspect.Signature([p for p in given if p.name != 'self'])}`"
    yield re.sub(r"\n    (\w+):", r"\n- `\1`:", inspect.getdoc(member) or "").replace("Args:", "")
