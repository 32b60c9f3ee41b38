"""A YAML file read with the line of every key, so that a fault can be pointed at."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sottovoce.errors import SottovoceError
from sottovoce.storage.files import read_text

Place = tuple[str | int, ...]

_MAX_BYTES = 1_000_000
_MAX_DEPTH = 20
_MAX_VALUES = 20_000  # counted with aliases expanded
_TYPED_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:bool")


@dataclass(frozen=True)
class Document:
    """Settings, and where each was written."""

    path: Path
    data: dict[str, Any]
    lines: dict[Place, int]

    def locate(self, place: Place) -> str | None:
        """Name the file and the line of a setting, or of the nearest section around it."""
        for length in range(len(place), 0, -1):
            if place[:length] in self.lines:
                return f"{self.path}, line {self.lines[place[:length]]}"
        return None


def read_document(path: Path, *, as_written: bool = False) -> Document:
    """Read a YAML mapping. Keys may be in any letter case, with spaces or hyphens for underscores.

    Args:
        as_written: Keep every key and value as text, for a file in which they are a table's own words.
    """
    text = read_text(path, max_bytes=_MAX_BYTES).replace("\xa0", " ").expandtabs(2)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except RecursionError as error:
        raise _too_large(path) from error
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        raise SottovoceError(
            f"{where}: is not valid YAML ({problem or 'a stray character'}). "
            "Write each setting as key: value, indent with spaces and no tabs, and check the quotes."
        ) from error
    if root is None:
        raise SottovoceError(f"{path}: is empty. Write at least one setting, as key: value.")
    if not isinstance(root, yaml.MappingNode):
        raise SottovoceError(
            f"{path}, line {root.start_mark.line + 1}: the file must be lines of key: value."
        )
    reader = _Reader(path, as_written)
    return Document(path, reader.value(root, ()), reader.lines)


def _too_large(path: Path) -> SottovoceError:
    return SottovoceError(
        f"{path}: is nested more than {_MAX_DEPTH} deep or, with its aliases, holds more than "
        f"{_MAX_VALUES:,} values. Check that it is the right file."
    )


class _Reader:
    def __init__(self, path: Path, as_written: bool) -> None:
        self._path = path
        self._as_written = as_written
        self._count = 0
        self.lines: dict[Place, int] = {}

    def value(self, node: yaml.Node, place: Place) -> Any:
        self._count += 1
        if self._count > _MAX_VALUES or len(place) > _MAX_DEPTH:
            raise _too_large(self._path)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        if isinstance(node, yaml.SequenceNode):
            self.lines |= {(*place, n): item.start_mark.line + 1 for n, item in enumerate(node.value)}
            return [self.value(item, (*place, index)) for index, item in enumerate(node.value)]
        # Numbers stay text for the schema to read, since YAML takes 010 for eight and 1:30 for ninety.
        is_text = self._as_written or "classes" in place[:-1]  # a class may be called no
        if node.tag in _TYPED_TAGS and not is_text:
            return yaml.SafeLoader.bool_values.get(node.value.lower())
        return node.value.strip()

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        written: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode):
                raise SottovoceError(f"{self._path}, line {line}: a key must be a plain word.")
            if key_node.value == "<<" and isinstance(value_node, yaml.MappingNode):
                merged |= self.value(value_node, (*place, "<<"))
                continue
            if key_node.value.isdecimal() and node.flow_style and value_node.value == "":
                raise SottovoceError(
                    f"{self._path}, line {line}: between braces a comma ends a value. Use a decimal point."
                )
            key = "_".join(key_node.value.lower().replace("-", " ").split())
            if self._as_written or place == ("outside_models",):  # whose keys are names and folders
                key = key_node.value.strip()
            if key in written:
                raise SottovoceError(
                    f"{self._path}, line {line}: {key} is already set on line {self.lines[(*place, key)]}. "
                    "Keep one of the two."
                )
            self.lines[(*place, key)] = line
            written[key] = self.value(value_node, (*place, key))
        return merged | written
