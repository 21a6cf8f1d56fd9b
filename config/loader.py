"""Between a YAML file and `Settings`."""

import codecs
import re
import typing
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import yaml

from profiler_daemon.config.schema import Section, Settings
from profiler_daemon.config.values import Choice, Flag, Value
from profiler_daemon.errors import ProfilerError, closest
from profiler_daemon.files import StrPath, read_bounded
from profiler_daemon.units import KIB, format_size

SYSTEM_CONFIG = Path("/etc/profiler-daemon/config.yaml")
MAX_BYTES = 256 * KIB
MAX_NODES = 20_000  # With every alias expanded.
MAX_DEPTH = 16

_SYNTAX_HINT = "Check its indentation, colons and brackets."
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


class _MistakeError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line + 1


def find(path: StrPath | None) -> Path | None:
    """The file to use: the one named, else the system's if there is one."""
    if path is not None:
        return Path(path)
    return SYSTEM_CONFIG if SYSTEM_CONFIG.exists() else None


def load(path: StrPath | None) -> Settings:
    """Read a config file. The error lists every mistake in it."""
    if path is None:
        return Settings()
    try:
        data = read_bounded(path, MAX_BYTES)
    except OSError as error:
        raise ProfilerError(f"{path}: cannot read the config: {error.strerror}.") from error
    if data is None:
        raise ProfilerError(f"{path}: a config holds at most {format_size(MAX_BYTES)}. Is this the right file?")
    mistakes: list[_MistakeError] = []
    try:
        root = _compose(data)
        settings: Settings = Settings() if root is None else _section(Settings, root, "", mistakes)
    except _MistakeError as mistake:
        mistakes.append(mistake)
    if mistakes:
        lines = sorted({(mistake.line, str(mistake)): None for mistake in mistakes}, key=lambda item: item[0])
        raise ProfilerError("\n".join(f"{path}:{line}: {message}" for line, message in lines[:20]))
    return settings


def dump(settings: Settings) -> str:
    return yaml.safe_dump(_plain(settings), sort_keys=False, allow_unicode=False)


class _Field(NamedTuple):
    attribute: str
    kind: Value | type[Section]
    is_list: bool  # Of sections.
    is_required: bool


def _plain(section: Section) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, field in _fields(type(section)).items():
        value = getattr(section, field.attribute)
        if isinstance(field.kind, Value):
            found[name] = None if value is None else field.kind.show(value)
        else:
            found[name] = list(map(_plain, value)) if field.is_list else _plain(value)
    return found


def _fields(section: type[Section]) -> dict[str, _Field]:
    """By their names in YAML."""
    fields = {}
    for field in msgspec.structs.fields(section):
        kind: Value | type[Section]
        if field.type is bool:
            kind = Flag()
        elif typing.get_origin(field.type) is Literal:
            kind = Choice(typing.get_args(field.type))
        else:
            kind = getattr(field.type, "__metadata__", [field.type])[0]
        is_list = not isinstance(kind, Value) and kind is not field.type
        fields[field.encode_name] = _Field(field.name, kind, is_list, field.required)
    return fields


class _BoundedLoader(yaml.SafeLoader):
    """Refuses nesting and aliases that would make a small file a large one."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._nodes = self._depth = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        before = self._nodes
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _MistakeError(event.start_mark.line, f"this is nested over {MAX_DEPTH} deep. No setting is.")
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._nodes += self._sizes.get(id(node), MAX_NODES)  # No size yet: the alias is inside its own anchor.
        else:
            self._nodes += 1 + len(getattr(event, "value", "")) // 64
            self._sizes[id(node)] = self._nodes - before
        if self._nodes > MAX_NODES:
            raise _MistakeError(
                event.start_mark.line, f"with its aliases expanded the config has over {MAX_NODES} values. Use fewer."
            )
        return node


def _compose(data: bytes) -> yaml.Node | None:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise _MistakeError(data.count(b"\n", 0, error.start), "this is not UTF-8 text. Save it as UTF-8.") from None
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # As pasted from a web page.
    try:
        node: yaml.Node | None = _BoundedLoader(text).get_single_node()
    except yaml.reader.ReaderError as error:
        raise _MistakeError(
            text.count("\n", 0, error.position), "YAML allows no control characters. Remove it."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        hints = {"'\\t'": "Use spaces, not tabs.", "'`'": "Remove the Markdown fence."}
        hint = next((hints[each] for each in hints if each in str(error.problem)), _SYNTAX_HINT)
        if re.search(r"listen: *(\[.*\])?:[0-9]", "".join(text.splitlines()[line : line + 1])):
            hint = "Put the address in quotes."
        raise _MistakeError(line, f"this is not valid YAML: {error.problem}{context}. {hint}") from None
    except (ValueError, OverflowError):
        raise _MistakeError(0, "a quoted string has an escape that names no character. Use single quotes.") from None
    return node


def _entries(node: yaml.Node, prefix: str, mistakes: list[_MistakeError]) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """A mapping's keys and values, with `<<` merged in."""
    if not isinstance(node, yaml.MappingNode):
        what = prefix.rstrip(".") or "the config"
        hint = " To turn it off, write {enabled: false}." if prefix.startswith("collectors.") else ""
        raise _MistakeError(node.start_mark.line, f'{what} takes settings, written as "name: value".{hint}')
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value:
        if key.tag == _MERGE:
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = _entries(source, prefix, mistakes) | merged
        elif not isinstance(key, yaml.ScalarNode):
            mistakes.append(_MistakeError(key.start_mark.line, "a setting's name is one word."))
        elif key.value in own:
            first = own[key.value][0].start_mark.line + 1
            message = f"{prefix}{key.value[:60]} is already set on line {first}. Keep one of the two."
            mistakes.append(_MistakeError(key.start_mark.line, message))
        else:
            own[key.value] = (key, value)
    return merged | own


def _section(section: type[Section], node: yaml.Node, prefix: str, mistakes: list[_MistakeError]) -> Any:
    """None if it has mistakes."""
    fields, values, before = _fields(section), {}, len(mistakes)
    for name, (key, value) in ({} if node.tag == _NULL else _entries(node, prefix, mistakes)).items():
        try:
            if (field := fields.get(name)) is None:
                hint = _hint(name, section)
                raise _MistakeError(key.start_mark.line, f"{prefix}{name[:60]} is not a setting. {hint}")
            if value.tag == _NULL:
                continue
            if isinstance(field.kind, Value):
                values[field.attribute] = _value(field.kind, value, prefix + name)
                continue
            items = value.value if field.is_list and isinstance(value, yaml.SequenceNode) else [value]
            found = tuple(_section(field.kind, item, f"{prefix}{name}.", mistakes) for item in items)
            values[field.attribute] = found if field.is_list else found[0]
        except _MistakeError as mistake:
            mistakes.append(mistake)
    if len(mistakes) > before:
        return None
    try:
        if missing := [name for name, field in fields.items() if field.is_required and field.attribute not in values]:
            raise ValueError(f"each needs `{'` and `'.join(missing)}`")
        return section(**values)
    except ValueError as error:
        raise _MistakeError(node.start_mark.line, f"{prefix.rstrip('.') or 'the config'}: {error}.") from None


def _value(kind: Value, node: yaml.Node, name: str) -> Any:
    items = []
    item = node
    try:
        for item in node.value if kind.many and isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(item, yaml.ScalarNode):
                raise ValueError("write a list of names" if kind.many else "write one value, not a list or a mapping")
            items.append(kind.read(item.value.strip()))
        return kind.join(items) if kind.many else items[0]
    except ValueError as error:
        stop = "" if str(error).endswith((".", "?")) else "."
        raise _MistakeError(item.start_mark.line, f"{name}: {error}{stop}") from None


def _hint(name: str, section: type[Section]) -> str:
    fields = _fields(section)
    homes = [path for path in _paths(Settings, "") if path.endswith(f".{name}") or path == name]
    if homes:
        return f"Did you mean {' or '.join(homes[:2])}? Check its indentation."
    if guess := closest(name, fields):
        return f'Did you mean "{guess}"?'
    return f"The settings here are {', '.join(fields)}."


def _paths(section: type[Section], prefix: str) -> list[str]:
    paths = []
    for name, field in _fields(section).items():
        paths.append(prefix + name)
        if not isinstance(field.kind, Value):
            paths += _paths(field.kind, f"{prefix}{name}.")
    return paths
