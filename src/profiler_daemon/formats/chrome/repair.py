"""Reading the JSON that PyTorch writes when it is not JSON.

Kineto pastes names into its output unescaped, and prints floats with printf. So a string may hold
quotes, backslashes and control characters, and a number may be `nan` or `inf`.
"""

import json
import re
from typing import Any

_SPACE = re.compile(r"[ \t\r\n]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,400})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_WORD = re.compile(r"true|false|null|[-+]?(?:nan(?:\(ind\))?|inf(?:inity)?)", re.IGNORECASE)
_WORDS = {"true": True, "false": False, "null": None}
_KEY = re.compile(r'"((?:[^"\\\n]|\\.){0,4096})"\s*:')

# A string ends at the first quote that is followed by what may follow it.
_VALUE_START = r'["{\[0-9-]|true|false|null|(?i:nan|inf)'
_END_IN_OBJECT = re.compile(r'"(?=\s*(?:,\s*"[^"\n]{0,256}"\s*:|(?:,\s*)?\}\s*(?:[,\]}]|\Z)))')
_END_IN_ARRAY = re.compile(rf'"(?=\s*(?:,\s*(?:{_VALUE_START})|\]\s*[,\]}}]))')
# That misreads a name which is itself JSON. An event's name is followed by one of few keys.
_END_OF_NAME = re.compile(r'"(?=\s*,\s*"(?:pid|tid|ts|dur|ph|cat|args|id|s|bp)"\s*:)')
NEXT_EVENT = re.compile(r'\}\s*,\s*\{\s*"(?:ph|name|cat|args|pid|ts|dur)"\s*:')
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_MAX_DEPTH = 100


class UnreadableError(ValueError):
    pass


def _refuse(constant: str) -> None:
    raise UnreadableError(constant)


_strict = json.JSONDecoder(parse_constant=_refuse)
_string = json.JSONDecoder(strict=False)


def skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    assert match is not None
    return match.end()


def read_object(text: str, start: int) -> tuple[str, int]:
    """The object at `start` as strict JSON, and where it ends. One that is strict already keeps its text."""
    try:
        value, end = _strict.raw_decode(text, start)
        if _is_followed_well(text, end):
            original = text[start:end]
            return (_dump(value) if _ESCAPED_SURROGATE.search(original) else original), end
    except (ValueError, RecursionError):
        pass
    for name_end in (_END_OF_NAME, _END_IN_OBJECT):
        try:
            value, end = _Parser(text, name_end).value(start, _END_IN_OBJECT, 0)
        except UnreadableError:
            continue
        if _is_followed_well(text, end):
            return _dump(value), end
    raise UnreadableError("not an object")


def _is_followed_well(text: str, end: int) -> bool:
    end = skip_space(text, end)
    if text.startswith(",", end):
        end = skip_space(text, end + 1)
        return text[end : end + 1] in ("", "{", "]")
    return text[end : end + 1] in ("", "]")


def _dump(value: Any) -> str:
    return _LONE_SURROGATE.sub("\ufffd", json.dumps(_finite(value), ensure_ascii=False))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and value - value != 0 else value


class _Parser:
    def __init__(self, text: str, name_end: re.Pattern[str]) -> None:
        self._text, self._name_end = text, name_end

    def value(self, at: int, string_end: re.Pattern[str], depth: int) -> tuple[Any, int]:
        text = self._text
        at = skip_space(text, at)
        if depth > _MAX_DEPTH:
            raise UnreadableError("nested too deep")
        if text.startswith('"', at):
            return self._string(at, string_end)
        if text.startswith("{", at):
            return self._object(at + 1, depth)
        if text.startswith("[", at):
            return self._array(at + 1, depth)
        if number := _NUMBER.match(text, at):
            return json.loads(number[0]), number.end()
        if word := _WORD.match(text, at):
            return _WORDS.get(word[0].lower(), word[0]), word.end()
        raise UnreadableError("not a value")

    def _string(self, at: int, string_end: re.Pattern[str]) -> tuple[str, int]:
        text = self._text
        try:
            proper, end = _string.raw_decode(text, at)
            if string_end.match(text, end - 1) or (string_end is _END_OF_NAME and _END_IN_OBJECT.match(text, end - 1)):
                return proper, end
        except ValueError:
            pass
        # Whoever wrote this escaped nothing, so every backslash in it is a backslash.
        quote = string_end.search(text, at + 1)
        # A string that ran on into the next event would make that event vanish without a word.
        if quote and not NEXT_EVENT.search(text, at, quote.end()):
            return text[at + 1 : quote.start()], quote.end()
        raise UnreadableError("a string has no end")

    def _object(self, at: int, depth: int) -> tuple[dict[str, Any], int]:
        found: dict[str, Any] = {}
        while not self._text.startswith("}", at := skip_space(self._text, at)):
            if not (key := _KEY.match(self._text, at)):
                raise UnreadableError("not a key")
            try:
                name = _string.decode(f'"{key[1]}"')
            except ValueError:
                name = key[1]
            ending = self._name_end if name == "name" and depth == 0 else _END_IN_OBJECT
            found[name], at = self.value(key.end(), ending, depth + 1)
            at = self._after_item(at, "}")
        return found, at + 1

    def _array(self, at: int, depth: int) -> tuple[list[Any], int]:
        found = []
        while not self._text.startswith("]", at := skip_space(self._text, at)):
            item, at = self.value(at, _END_IN_ARRAY, depth + 1)
            found.append(item)
            at = self._after_item(at, "]")
        return found, at + 1

    def _after_item(self, at: int, closer: str) -> int:
        at = skip_space(self._text, at)
        if self._text.startswith(",", at):
            return at + 1
        if self._text.startswith(closer, at):
            return at
        raise UnreadableError("items are not parted by a comma")
