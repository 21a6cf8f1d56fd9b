"""Making numbers and names small enough to embed. Peaks are kept, since they are what the reader looks for."""

import math

import numpy as np

from profiler_daemon.errors import printable
from profiler_daemon.formats.arrays import Floats, Ints

Json = dict[str, object]
SENTENCE = 1500  # The most characters of one.


def text(name: object, most: int = 300) -> str:
    """What UTF-8 cannot hold, or would be invisible or reorder its neighbours, becomes U+FFFD."""
    whole = str(name)
    if len(whole) > most:
        whole = f"{whole[: most * 2 // 3]}…{whole[-(most // 3) :]}"
    return printable(whole, "\ufffd", keep="\t\n")


def numbers(values: Floats, digits: int = 6) -> list[float | None]:
    """Rounded to significant digits, but never left of the point."""
    return [_number(value, digits) for value in np.asarray(values, float).tolist()]


def _number(value: float, digits: int) -> float | None:
    if not math.isfinite(value):
        return None
    if abs(value) >= 2**53:
        return value
    return round(value) if value.is_integer() or abs(value) >= 10 ** (digits - 1) else float(f"{value:.{digits}g}")


def bin_size(count: int, most: int) -> int:
    return max(1, -(-count // most))


def peaks(values: Floats, firsts: Ints) -> Ints:
    """The index of the largest value in each bin. A bin runs from its entry in `firsts` to the next."""
    known = np.where(np.isnan(values), -np.inf, values)
    tops = np.repeat(np.maximum.reduceat(known, firsts), np.diff(firsts, append=len(values)))
    places = np.flatnonzero(known == tops)
    return places[np.searchsorted(places, firsts)]


def thinned(times: Floats, values: Floats, most: int) -> Ints:
    """At most `most` indices: of the highest, lowest and last value in each stretch of time, and of its first gap."""
    if len(values) <= most:
        return np.arange(len(values))
    edges = np.linspace(times[0], times[-1], max(1, (most - 1) // 4), endpoint=False)
    firsts = np.union1d([0], np.searchsorted(times[:-1], edges))
    lasts = np.append(firsts[1:], len(values)) - 1
    gaps = peaks(np.isnan(values).astype(float), firsts)
    kept = [firsts[:1], peaks(values, firsts), peaks(-values, firsts), lasts, gaps[np.isnan(values[gaps])]]
    return np.unique(np.concatenate(kept))
