"""Durations and sizes as people write them."""

import re

MICROSECOND = 1_000
MILLISECOND = 1_000_000
SECOND = 1_000_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_DURATIONS = {
    spelling: size
    for size, spellings in (
        (1, "ns"),
        (MICROSECOND, "us µs μs usec microsecond microseconds"),
        (MILLISECOND, "ms msec millisecond milliseconds"),
        (SECOND, "s sec secs second seconds"),
        (MINUTE, "m min mins minute minutes"),
        (HOUR, "h hr hrs hour hours"),
        (24 * HOUR, "d day days"),
    )
    for spelling in spellings.split()
}
# As in systemd and Docker, memory comes in powers of two however the unit is spelt.
_SIZES = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: 1 << 10 * power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b", "i", "ib")
}
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_TERM = re.compile(rf"({_NUMBER})\s*([^\W\d]+)\s*")


def parse_duration(text: str) -> int:
    """Nanoseconds in `500ms`, `1 s` or `1m30s`."""
    return _parse(text, _DURATIONS, "duration", ("s", "ms"), "500ms, 2s or 5m")


def parse_size(text: str) -> int:
    """Bytes in `64MB` or `64 MiB`."""
    return _parse(text, _SIZES, "size", ("MB", "KB"), "512KB, 64MB or 1GB")


def _parse(text: str, units: dict[str, int], what: str, likely: tuple[str, str], examples: str) -> int:
    text = text.strip()
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{text} needs a unit. Write {text}{likely[0]} or {text}{likely[1]}, say")
    total = position = 0
    while (term := _TERM.match(text, position)) and (unit := units.get(term[2].lower())):
        whole, _, fraction = term[1].partition(".")
        total += int(whole + fraction) * unit // 10 ** len(fraction)
        position = term.end()
    if not text or position < len(text):
        raise ValueError(f'"{text[:60]}" is not a {what}. Write it as {examples}')
    if total >= 1 << 62:
        raise ValueError(f'"{text[:60]}" is too large for a {what}. Write it as {examples}')
    return total


def format_duration(nanoseconds: int) -> str:
    days = {"d": 24 * HOUR} if nanoseconds > 7 * 24 * HOUR else {}
    return _format(
        nanoseconds, days | {"h": HOUR, "m": MINUTE, "s": SECOND, "ms": MILLISECOND, "us": MICROSECOND, "ns": 1}
    )


def rough_duration(nanoseconds: int) -> str:
    """To two or three digits, for people."""
    units = (("d", 24 * HOUR), ("h", HOUR), ("min", MINUTE), ("s", SECOND))
    name, size = next((unit for unit in units if nanoseconds >= 2 * unit[1]), units[-1])
    return f"{nanoseconds / size:.0f} {name}"


def long_duration(nanoseconds: int) -> str:
    """As in "9 h 12 min"."""
    for large, small, names in (
        (24 * HOUR, HOUR, ("d", "h")),
        (HOUR, MINUTE, ("h", "min")),
        (MINUTE, SECOND, ("min", "s")),
    ):
        if nanoseconds >= large:
            return f"{nanoseconds // large} {names[0]} {nanoseconds % large // small} {names[1]}"
    return f"{nanoseconds / SECOND:.0f} s"


def format_size(size: int) -> str:
    return _format(size, {"GB": GIB, "MB": MIB, "KB": KIB, "B": 1})


def _format(value: int, units: dict[str, int]) -> str:
    return next(f"{value // size}{name}" for name, size in units.items() if value % size == 0)
