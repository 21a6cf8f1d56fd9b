"""Events' `args`, decoded many at a time."""

import math
from typing import Any, TypeGuard

import msgspec
import numpy as np

from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.chrome.reader import Event


def arguments_of(events: list[Event]) -> list[dict[str, Any]]:
    try:
        found = msgspec.json.decode(b"[%b]" % b",".join([event.args or b"{}" for event in events]))
    except (msgspec.DecodeError, RecursionError):  # A number out of range.
        return [{}] if len(events) == 1 else [arguments_of([event])[0] for event in events]
    return [each if isinstance(each, dict) else {} for each in found]


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) < 1e30


def numbers_of(arguments: list[dict[str, Any]], key: str) -> Floats:
    values = (each.get(key, math.nan) for each in arguments)
    return np.array(
        [value if type(value) in (int, float) and abs(value) < 1e30 else math.nan for value in values], float
    )
