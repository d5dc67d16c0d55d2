"""Reads a YAML or JSON file into a typed value, or says exactly what is wrong with it."""

import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import msgspec.inspect as types
import yaml

from gpulet.errors import InputError, suggest

MAX_BYTES = 1 << 20
MAX_VALUES = 50_000
MAX_DEPTH = 32

T = TypeVar("T")


def read_document(path: Path, kind: type[T]) -> T:
    try:
        return convert(_parse(read_text(path)), kind)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError("the file is over the limit of 1 MiB")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError("the file is not UTF-8 text; save it as UTF-8") from error


def convert(document: object, kind: type[T]) -> T:
    _check_names(document, types.type_info(kind), "")
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        raise InputError(_at(place.strip(".`"), problem.replace("`", ""))) from error


def _at(key: str, problem: str) -> str:
    return f"{key}: {problem}" if key else problem


def _parse(text: str) -> object:
    if re.match(r'\s*\{\s*"', text):
        # JSON may be indented with tabs. In it a bare tab is only ever white space.
        text = text.replace("\t", " ")
    try:
        _check_extent(text)
        document = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        tabbed = re.match(r" *\t", "".join(text.splitlines()[line : line + 1]))
        problem = "YAML cannot be indented with tabs; use spaces" if tabbed else error.problem
        explanation = " ".join(filter(None, [None if tabbed else error.context, problem]))
        raise InputError(f"line {line + 1}: {explanation}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"not valid YAML or JSON: {str(error).splitlines()[0]}") from error
    return {} if document is None else document


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a repeated key, of which PyYAML would silently keep the last."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise InputError(f"line {line}: {key.value} is given twice; remove one")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _check_extent(text: str) -> None:
    """Measures the document as if its aliases were expanded, without expanding them."""
    size = values = 0
    anchors: dict[str | None, tuple[int, int]] = {}
    open_collections: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in open_collections):
                raise InputError(f"the alias *{event.anchor} contains itself")
            alias_size, alias_values = anchors.get(event.anchor, (0, 0))
            size, values = size + alias_size, values + alias_values
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (len(event.value), 1)
            size, values = size + len(event.value), values + 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, size, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size_before, values_before = open_collections.pop()
            anchors[anchor] = (size - size_before, values - values_before)
        if size > MAX_BYTES or values > MAX_VALUES:
            raise InputError(
                f"with its aliases expanded, the file is over the limit of 1 MiB "
                f"or {MAX_VALUES:,} values"
            )
        if len(open_collections) > MAX_DEPTH:
            raise InputError(f"the file nests deeper than the limit of {MAX_DEPTH} levels")


def _check_names(value: object, expected: types.Type, key: str) -> None:
    """Finds unknown keys and choices, for which msgspec has no suggestion to offer."""
    match value, expected:
        case _, types.Metadata():
            _check_names(value, expected.type, key)
        case _, types.UnionType():
            for member in expected.types:
                _check_names(value, member, key)
        case list(), types.CollectionType():
            for position, item in enumerate(value):
                _check_names(item, expected.item_type, f"{key}[{position}]")
        case dict(), types.DictType():
            for name, item in value.items():
                _check_names(item, expected.value_type, f"{key}.{name}")
        case dict(), types.StructType():
            fields = {field.encode_name: field.type for field in expected.fields}
            for name, item in value.items():
                child = f"{key}.{name}".lstrip(".")
                if name not in fields:
                    raise InputError(f"{child}: unknown key; {suggest(str(name), fields)}")
                _check_names(item, fields[name], child)
        case str() | int(), types.LiteralType():
            _check_choice(value, list(expected.values), key)
        case str(), types.EnumType():
            _check_choice(value, [member.value for member in expected.cls], key)


def _check_choice(value: object, choices: list[object], key: str) -> None:
    if value not in choices:
        remedy = suggest(str(value), map(str, choices))
        raise InputError(_at(key, f"{value!r} is not a valid value; {remedy}"))
