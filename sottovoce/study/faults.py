"""A setting that is wrong, in words that say how to put it right."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from sottovoce.storage.document import Place

Settings = TypeVar("Settings", bound=BaseModel)


class SettingError(Exception):
    """A fault at one place in a study. The loader adds the file and the line."""

    def __init__(self, place: Place, fault: str) -> None:
        super().__init__(fault)
        self.place = place


def unknown(place: Place, kind: str, known: Iterable[str], name: str | None = None) -> SettingError:
    """Describe a name that is not known, with the nearest one that is."""
    name, choices = (name or str(place[-1]))[:60], list(known)
    if nearest := get_close_matches(name, choices, n=1):
        return SettingError(place, f"there is no {kind} named {name}. Did you mean {nearest[0]}?")
    cure = f"Choose from {', '.join(choices)}." if choices else "Remove it."
    return SettingError(place, f"there is no {kind} named {name}. {cure}")


def validated(schema: type[Settings], data: Any, place: Place = ()) -> Settings:
    """Check ``data``, which stands at ``place`` in the study, and raise its first fault."""
    try:
        return schema.model_validate(_tidied(schema, data))
    except ValidationError as error:
        first = error.errors()[0]
    where = (*place, *first["loc"])
    if first["type"] == "extra_forbidden":
        raise _unknown_key(schema, first["loc"], where)
    name = next((str(key) for key in reversed(where) if isinstance(key, str)), "the study")
    raise SettingError(where, f"{name} {_rule(first['type'], first['msg'])}{_given(first['input'])}")


def _rule(kind: str, message: str) -> str:
    if kind in ("model_type", "dict_type"):
        return "must hold lines of key: value, indented under it"
    if kind == "tuple_type":
        return "must be a list, with a dash before each item"
    message = re.sub(r", unable to .*|, got a number.*| after validation.*", "", message)
    return re.sub(r"^Value error, ", "", re.sub(r"^\w+ should", "must", message)).replace("valid ", "")


def _given(value: object) -> str:
    if isinstance(value, dict | list | tuple):
        return "."
    if value is None:
        return ", but is blank."
    text = f"{value:g}" if isinstance(value, float) else str(value)[:60]
    hint = (
        " Write numbers with a decimal point and no commas." if re.fullmatch(r"[\d.]+,[\d,.]+", text) else ""
    )
    return f", not {text}.{hint}"


def _section_of(annotation: Any) -> type[BaseModel] | None:
    inner = {tuple: get_args(annotation)[:1], dict: get_args(annotation)[1:]}.get(
        get_origin(annotation), [annotation]
    )[0]
    return inner if isinstance(inner, type) and issubclass(inner, BaseModel) else None


def _tidied(schema: type[BaseModel], data: Any) -> Any:
    """Accept choices in any letter case, YAML's own spelling of infinity, and sections left empty."""
    if isinstance(data, list):
        return [_tidied(schema, item) for item in data]
    if not isinstance(data, dict):
        return {} if data is None else data
    tidy = dict(data)
    for key in data.keys() & schema.model_fields.keys():
        annotation, value = schema.model_fields[key].annotation, data[key]
        section = _section_of(annotation)
        if section and get_origin(annotation) is dict and isinstance(value, dict):
            tidy[key] = {name: _tidied(section, settings) for name, settings in value.items()}
        elif section:
            tidy[key] = _tidied(section, value)
        elif isinstance(value, str):
            choices = {str(c): c for c in get_args(annotation) if isinstance(c, str | int)} | {".inf": "inf"}
            tidy[key] = choices.get(value.lower(), value)
    return tidy


def _unknown_key(schema: type[BaseModel], inside: Place, where: Place) -> SettingError:
    section = schema
    for key in inside[:-1]:
        if key in section.model_fields:
            section = _section_of(section.model_fields[str(key)].annotation) or section
    for name, field in schema.model_fields.items():
        home = _section_of(field.annotation)
        if home and inside[-1] in home.model_fields and get_origin(field.annotation) is not dict:
            return SettingError(where, f"{inside[-1]} belongs under {name}. Move it there, indented.")
    return unknown(where, "setting", section.model_fields)
