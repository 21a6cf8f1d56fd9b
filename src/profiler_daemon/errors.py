"""Errors and warnings that users see. Each message names the cause and the remedy."""

import contextlib
import difflib
import re
import sys
import warnings
from collections.abc import Iterable


class ProfilerError(Exception):
    """Something that profiler-daemon was asked to do cannot be done."""


class ProfilerWarning(UserWarning):
    """A result is missing something that was asked for."""


def warn(message: str) -> None:
    """Under a general filter such as `-W error` it is shown. It raises only if a filter names our class or text."""
    warning = ProfilerWarning(f"profiler-daemon: {message}")
    caller = sys._getframe(1)
    while caller.f_back and caller.f_globals.get("__name__", "").startswith("profiler_daemon."):
        caller = caller.f_back
    place = (caller.f_code.co_filename, caller.f_lineno)
    try:
        registry = caller.f_globals.setdefault("__warningregistry__", {})
        warnings.warn_explicit(warning, ProfilerWarning, *place, caller.f_globals.get("__name__", ""), registry)
    except ProfilerWarning:
        for action, pattern, category, *_ in warnings.filters:
            is_by_text = isinstance(pattern, re.Pattern) and pattern.pattern and pattern.match(str(warning))
            if action == "error" and (category is ProfilerWarning or is_by_text):
                raise
        warnings.showwarning(warning, ProfilerWarning, *place)


def warn_quietly(message: str) -> None:
    """For where the job has not called us, and nothing at all may be raised."""
    with contextlib.suppress(Exception):
        warn(message)


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word[:100].lower(), list(known), n=1, cutoff=cutoff)), None)


def describe(error: BaseException) -> str:
    """One line for any exception."""
    if isinstance(error, ProfilerError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"{type(error).__name__}: {error}"


def printable(text: str, replacement: str | None = None, keep: str = "") -> str:
    """Someone else's text, made safe to show. What is not printable, and not in `keep`, is escaped or replaced."""
    return "".join(
        char if char.isprintable() or char in keep else replacement or char.encode("unicode_escape").decode()
        for char in text
    )


def encodable(text: str) -> str:
    """For a format that holds only UTF-8. A path's or a name's other bytes become "?", as they do in a record."""
    return text.encode(errors="replace").decode()
