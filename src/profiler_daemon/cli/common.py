"""Arguments and output that several commands share."""

import argparse
import datetime
import os
import pwd
import re
import sys
import time
from collections.abc import Callable
from typing import TextIO, TypeVar

from profiler_daemon import records, units
from profiler_daemon.errors import printable
from profiler_daemon.events import parse_events

T = TypeVar("T")
PARTLY_DONE = 3  # The exit status when only some files, processes or hosts gave a result.
HOW_TO_ATTACH = "Call profiler_daemon.attach() in the job, or start it with `profiler-daemon run`."


def say(message: str) -> None:
    """Progress, warnings and errors."""
    write(sys.stderr, "".join(f"{printable(line)}\n" for line in message.split("\n")))


def write(stream: TextIO | None, text: str) -> None:
    """In one piece, from any thread. A reader that has gone must neither stop a capture nor change the exit status."""
    if stream is None:  # It was closed when we started.
        return
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        discard(stream)


def discard(stream: TextIO) -> None:
    """All that is written to it from now on. Python would otherwise fail to flush it, and exit with 120."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def argument(parse: Callable[[str], T]) -> Callable[[str], T]:
    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


@argument
def duration(text: str) -> int:
    if not (nanoseconds := units.parse_duration(text)):
        raise ValueError("it must be longer than zero")
    return nanoseconds


@argument
def events(text: str) -> list[str]:
    return [event.name for event in parse_events(text)]


@argument
def pid(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text) < 1 << 31):
        raise ValueError(f'"{text}" is not a process id')
    return int(text)


@argument
def whole(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) < 1 << 31):
        raise ValueError(f'"{text}" is not a whole number')
    return int(text)


@argument
def positive(text: str) -> int:
    if not 0 < whole(text) <= 1_000_000:
        raise ValueError("it must be from 1 to 1000000")
    return int(text)


@argument
def moment(text: str) -> int:
    """Unix nanoseconds. A time with no zone is local, and one with no date is today's."""
    now = time.time_ns()
    if text.startswith("+"):
        return now + units.parse_duration(text[1:])
    iso = re.sub("[zZ]$", "+00:00", text.strip())
    try:
        dated = iso if re.match(r"\d{4}-?\d\d", iso) else f"{datetime.date.today()}T{iso}"
        found = round(datetime.datetime.fromisoformat(dated).timestamp() * 1000) * units.MILLISECOND
    except (ValueError, OverflowError):
        raise ValueError(f'"{text}" is not a time. Write it as 2030-01-31T14:00:00, 14:00 or +10s') from None
    if found >= 1 << 62:
        raise ValueError(f"{text} is too far off")
    if found < now - 2 * units.SECOND:
        raise ValueError(f"{text} has passed. It is now {datetime.datetime.now().astimezone():%FT%T%z}")
    return found


def add_socket(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--socket",
        metavar="PATH",
        default=argparse.SUPPRESS,
        help=f"the daemon's socket (default: ${records.SOCKET_VARIABLE}, else {records.DEFAULT_SOCKET})",
    )
