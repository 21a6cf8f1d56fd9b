"""Fitting text to the terminal."""

import re
import shutil
import textwrap

from profiler_daemon.errors import printable

_MOST_NOTES = 12
_BEFORE_UNIT = re.compile(r"(?<=[0-9]) (?=(us|ms|s)\b)")


def terminal_width() -> int:
    return max(40, min(shutil.get_terminal_size((100, 24)).columns, 120))


def wrapped(text: str, width: int, first_indent: str, indent: str) -> list[str]:
    """A number stays on the line of its unit."""
    joined = _BEFORE_UNIT.sub("\0", printable(text))
    lines = textwrap.wrap(joined, width, initial_indent=first_indent, subsequent_indent=indent, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def shortened(name: str, room: int) -> str:
    room = max(room, 12)
    return name if len(name) <= room else f"{name[: room - 3]}..."


def notes(found: list[str], width: int) -> list[str]:
    """After an empty line, if there are any."""
    return [""] * bool(found) + [
        line for note in found[:_MOST_NOTES] for line in wrapped(note, width, "Note: ", " " * 6)
    ]
