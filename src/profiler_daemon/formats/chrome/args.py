"""Events' `args`, decoded many at a time."""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeGuard

import msgspec
import numpy as np

from profiler_daemon.formats.arrays import LARGEST_MEASURE, Floats, plausible
from profiler_daemon.formats.chrome.reader import Event, raw_map

_raw_maps = msgspec.json.Decoder(list[dict[str, msgspec.Raw]])
_numbers = msgspec.json.Decoder(list[float | None])


def arguments_of(events: list[Event]) -> list[dict[str, Any]]:
    if (found := decoded(b"[%b]" % b",".join([event.args or b"{}" for event in events]))) is None:
        return list(map(args_of, events))
    return [each if isinstance(each, dict) else {} for each in found]


def args_of(event: Event) -> dict[str, Any]:
    found = decoded(event.args or b"{}")
    return found if isinstance(found, dict) else {}


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) < LARGEST_MEASURE


def numbers_of(arguments: list[dict[str, Any]], key: str) -> Floats:
    values = (each.get(key, math.nan) for each in arguments)
    return np.array([value if is_number(value) else math.nan for value in values], float)


class Arguments:
    """Decodes only the keys that are asked for, and each distinct value once. Most of a trace is shapes that repeat."""

    def __init__(self, events: list[Event]) -> None:
        try:
            self._each = _raw_maps.decode(b"[%b]" % b",".join([event.args or b"{}" for event in events]))
        except (msgspec.DecodeError, RecursionError):  # One is no object.
            self._each = [raw_map.decode(each.args) if bytes(each.args)[:1] == b"{" else {} for each in events]
        self.keys = list(dict.fromkeys(itertools.chain.from_iterable(self._each)))

    def numbers(self, key: str) -> Floats:
        """NaN where there is none."""
        try:
            found = np.array(
                _numbers.decode(b"[%b]" % b",".join([each.get(key, b"null") for each in self._each])), float
            )
        except msgspec.DecodeError:
            return self.measured(key, lambda value: value if is_number(value) else math.nan)
        return plausible(found)

    def value(self, index: int, *keys: str) -> Any:
        """One event's, under the first of those keys that it has."""
        return next((decoded(bytes(self._each[index][key])) for key in keys if key in self._each[index]), None)

    def measured(self, key: str, measure: Callable[[Any], float]) -> Floats:
        """A number from each value, which is None where there is none."""
        texts = [bytes(each.get(key, b"null")) for each in self._each]
        measures = {text: measure(decoded(text)) for text in set(texts)}
        return np.fromiter(map(measures.__getitem__, texts), float, len(texts))


def decoded(text: bytes | msgspec.Raw) -> Any:
    """None if it cannot be."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):  # A number out of range.
        return None
