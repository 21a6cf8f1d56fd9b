"""A quick search of a trace for what the merge must know before it reads the first op."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from msgspec import Raw

from profiler_daemon.formats.source import Source
from profiler_daemon.records import FOREVER, MARK_PREFIX

_BASE_KEY = b'"baseTimeNanoseconds"'
_BASE = re.compile(_BASE_KEY + rb'\s*:\s*"?([0-9]{1,19}(?:\.[0-9]{1,19})?(?:[eE]\+?1?[0-9])?)"?\s*[,}]')
_MARK = f'"{MARK_PREFIX}'.encode()
_REACH = 2048  # More than a mark's event takes.
_MOST_MARKS = 10_000


class Prescan(NamedTuple):
    base: int  # Unix nanoseconds at `ts` 0. Older traces have none, and count from the epoch.
    marks: dict[str, list[tuple[float, float]]]  # By name: `ts` and `dur`, in order.
    has_rank: bool = False
    has_steps: bool = False


def prescan(
    source: Source, keys: dict[str, Raw], *, marks: bool = False, rank: bool = False, steps: bool = False
) -> Prescan:
    """Each search is a pass over the trace, so it seeks only what is asked for and is not in the top-level `keys`."""
    base = _base_in(b"%b:%b}" % (_BASE_KEY, keys.get("baseTimeNanoseconds", b"")))
    seeks_base, has_rank, has_steps = base is None, "distributedInfo" in keys, False
    found: set[tuple[str, float, float]] = set()
    for data in _overlapping(source) if seeks_base or marks or steps or (rank and not has_rank) else ():
        if seeks_base and (later := _base_in(data)) is not None:
            base = later
        has_rank = has_rank or (rank and b'"distributedInfo"' in data)
        has_steps = has_steps or (steps and b'"ProfilerStep#' in data)
        at = len(data)
        # CPython searches backwards twice as fast as forwards.
        while marks and len(found) < _MOST_MARKS and (at := data.rfind(_MARK, 0, at)) >= 0:
            start = max(0, at - _REACH)
            found.update(_mark_around(data[start : at + _REACH].decode("latin-1"), at - start))
    by_name: dict[str, list[tuple[float, float]]] = {}
    for name, ts, dur in sorted(found):
        by_name.setdefault(name, []).append((ts, dur))
    return Prescan(base or 0, by_name, has_rank, has_steps)


def _overlapping(source: Source) -> Iterator[bytes]:
    """The blocks, and before each the seam that joins it to the last. Joining them whole would copy the trace."""
    tail = b""
    for block in source.blocks():
        yield (seam := tail + block[: 2 * _REACH])
        yield block
        tail = (block if len(block) > 2 * _REACH else seam)[-2 * _REACH :]


def _base_in(data: bytes) -> int | None:
    if (at := data.rfind(_BASE_KEY)) >= 0 and (match := _BASE.match(data, at)):
        return min(int(Decimal(match[1].decode())), FOREVER)  # jq and JavaScript may save it as 1.79e+18.
    return None


def _mark_around(text: str, at: int) -> list[tuple[str, float, float]]:
    start = at
    for _ in range(4):
        if (start := text.rfind("{", 0, start)) < 0:
            break
        try:
            event, end = json.JSONDecoder().raw_decode(text, start)
            if end > at and event["ph"] == "X" and event["cat"] in ("cpu_op", "user_annotation"):
                return [(str(event["name"]), float(event["ts"]), float(event["dur"]))]
        except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
            continue
    return []
