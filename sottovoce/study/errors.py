"""Errors in a study's settings, with messages that say how to correct them."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from sottovoce.storage.document import Place

Schema = TypeVar("Schema", bound=BaseModel)

_LONGEST_QUOTE = 60  # characters of a user's text that a message repeats


class SettingError(Exception):
    """An error at one place in a study. The loader adds the file and the line."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(message)
        self.place = place


def unknown(place: Place, kind: str, known: Iterable[str], name: str | None = None) -> SettingError:
    """Return the error for a name that is not known, which suggests the nearest one that is.

    Args:
        name: By default, the last key of ``place``.
    """
    name = (name or str(place[-1]))[:_LONGEST_QUOTE]
    choices = list(known)
    nearest = get_close_matches(name, choices, n=1)
    if nearest:
        hint = f"Did you mean {nearest[0]}?"
    elif choices:
        hint = f"Choose from {', '.join(choices)}."
    else:
        hint = "Remove it."
    return SettingError(place, f"there is no {kind} named {name}. {hint}")


def validated(schema: type[Schema], data: Any, place: Place = ()) -> Schema:
    """Check ``data``, which stands at ``place`` in the study, and raise its first error."""
    try:
        return schema.model_validate(_normalised(schema, data))
    except ValidationError as error:
        first = error.errors()[0]
    where = (*place, *first["loc"])
    if first["type"] == "extra_forbidden":
        raise _unknown_key(schema, first["loc"], where)
    keys = [key for key in where if isinstance(key, str)]
    name = keys[-1] if keys else "the study"
    raise SettingError(where, f"{name} {_rule(first['type'], first['msg'])}{_given(first['input'])}")


def _rule(kind: str, message: str) -> str:
    """Turn pydantic's message into the rest of a sentence that begins with the setting's name."""
    if kind in ("model_type", "dict_type"):
        return "must hold lines of key: value, indented under it"
    if kind == "tuple_type":
        return "must be a list, with a dash before each item"
    message = re.sub(r", unable to .*|, got a number.*| after validation.*", "", message)
    message = re.sub(r"^\w+ should", "must", message)
    return message.removeprefix("Value error, ").replace("valid ", "")


def _given(value: object) -> str:
    """Return the end of that sentence, which quotes what was written."""
    if isinstance(value, dict | list | tuple):
        return "."
    if value is None:
        return ", but is blank."
    text = f"{value:g}" if isinstance(value, float) else str(value)[:_LONGEST_QUOTE]
    if re.fullmatch(r"[\d.]+,[\d,.]+", text):
        return f", not {text}. Write numbers with a decimal point and no commas."
    return f", not {text}."


def _section_of(annotation: Any) -> type[BaseModel] | None:
    """Return the section that a field holds, by itself, in a list or under names."""
    inner = annotation
    if get_origin(annotation) is tuple:
        inner = get_args(annotation)[0]
    elif get_origin(annotation) is dict:
        inner = get_args(annotation)[1]
    is_section = isinstance(inner, type) and issubclass(inner, BaseModel)
    return inner if is_section else None


def _normalised(schema: type[BaseModel], data: Any) -> Any:
    """Accept choices in any letter case, YAML's own spelling of infinity, and sections left empty."""
    if data is None:
        return {}
    if isinstance(data, list):
        return [_normalised(schema, item) for item in data]
    if not isinstance(data, dict):
        return data
    normal = dict(data)
    for key in data.keys() & schema.model_fields.keys():
        normal[key] = _normalised_value(schema.model_fields[key].annotation, data[key])
    return normal


def _normalised_value(annotation: Any, value: Any) -> Any:
    section = _section_of(annotation)
    if section and get_origin(annotation) is dict and isinstance(value, dict):
        return {name: _normalised(section, settings) for name, settings in value.items()}
    if section:
        return _normalised(section, value)
    if not isinstance(value, str):
        return value
    spellings = {str(choice): choice for choice in get_args(annotation) if isinstance(choice, str | int)}
    spellings[".inf"] = "inf"
    return spellings.get(value.lower(), value)


def _unknown_key(schema: type[BaseModel], inside: Place, where: Place) -> SettingError:
    """Return the error for a key that its section lacks. It may belong to another section."""
    for name, field in schema.model_fields.items():
        home = _section_of(field.annotation)
        if home and inside[-1] in home.model_fields and get_origin(field.annotation) is not dict:
            return SettingError(where, f"{inside[-1]} belongs under {name}. Move it there, indented.")
    section = schema
    for key in inside[:-1]:
        if key in section.model_fields:
            section = _section_of(section.model_fields[str(key)].annotation) or section
    return unknown(where, "setting", section.model_fields)
