"""Streaming a Chrome trace: its top-level keys, and its events a chunk at a time.

A chunk is cut where one event seems to end and the next to begin, and decoded whole. Only a chunk
that will not decode is read event by event, and repaired.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec import Raw

from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.chrome import repair
from profiler_daemon.formats.source import Source
from profiler_daemon.units import KIB, MIB, format_size

MAX_EVENT = 16 * MIB
MAX_METADATA = 32 * MIB  # Before the events, and again after them.

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BOUNDARY = re.compile(rb'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|args|pid|ts|dur)"\s*:)')
NO_ARGS = Raw(b"")


class Event(msgspec.Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | int | float | None = None
    pid: int | float | str | None = None
    tid: int | float | str | None = None
    ts: float | str | None = None
    dur: float | str | None = None
    args: Raw = NO_ARGS


class Chunk(NamedTuple):
    text: bytes  # A strict JSON array.
    events: list[Event]

    def texts(self) -> list[Raw]:
        return _raw_list.decode(self.text)


_raw_list = msgspec.json.Decoder(list[Raw])
_event_list = msgspec.json.Decoder(list[Event])
raw_map = msgspec.json.Decoder(dict[str, Raw])


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _clean(text: str) -> bytes:
    """Bytes that are not UTF-8 become U+FFFD."""
    return text.encode(errors="surrogateescape").decode(errors="replace").encode()


def _keys(data: bytes) -> dict[str, Raw] | None:
    """Top-level keys, from the text of an object."""
    text = data.decode(errors="replace")
    try:
        strict, end = repair.read_object(text, repair.skip_space(text, 0))
        return None if text[end:].strip() else raw_map.decode(strict.encode())
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None


class TraceReader:
    """`before` is there at once. `after`, `size` and `is_cut_short` are there once `chunks` has ended."""

    def __init__(self, source: Source) -> None:
        self.before: dict[str, Raw] = {}
        self.after: dict[str, Raw] = {}
        self.size = 0
        self.is_cut_short = False
        self._path = source.path
        self._blocks = source.blocks()
        self._buffer = b""
        self._is_bare = False
        self._read_header()

    def _fill(self, least: int = 1) -> bool:
        """Whether anything was added."""
        added = []
        wanted = self.size + least
        for block in self._blocks:
            added.append(block)
            self.size += len(block)
            if self.size >= wanted:
                break
        self._buffer = b"".join([self._buffer, *added])
        return any(added)

    def _not_a_trace(self, why: str) -> ProfilerError:
        return ProfilerError(f"{self._path} is not a trace: {why}. Give the file that export_chrome_trace wrote.")

    def _read_header(self) -> None:
        while len(self._buffer) <= MAX_METADATA and self._fill(len(self._buffer)):
            start = self._buffer.lstrip()[:1]
            if start == b"[":
                self._is_bare = True
                self._buffer = self._buffer.lstrip()[1:]
                return
            if start not in (b"", b"{"):
                raise self._not_a_trace("it is not JSON")
            for match in itertools.islice(_EVENTS_KEY.finditer(self._buffer), 8):
                # A key of that name inside some other value leaves the object unclosed.
                if (keys := _keys(self._buffer[: match.end()] + b"]}")) and "traceEvents" in keys:
                    del keys["traceEvents"]
                    self.before, self._buffer = keys, self._buffer[match.end() :]
                    return
        if not self._buffer.strip():
            raise self._not_a_trace("it is empty")
        if _EVENTS_KEY.search(self._buffer):
            raise ProfilerError(
                f'{self._path}: the metadata before "traceEvents" is not JSON. Check add_metadata_json calls.'
            )
        limit = f" in its first {format_size(MAX_METADATA)}" if len(self._buffer) > MAX_METADATA else ""
        raise self._not_a_trace(f'it has no "traceEvents" list{limit}')

    def chunks(self) -> Iterator[Chunk]:
        more, ended = True, False
        while not ended:
            chunk = self._cut()
            if chunk is None:
                chunk, ended = self._walk(is_all=not more)
            if chunk.events:
                yield chunk
            if not ended:
                if len(self._buffer) > MAX_EVENT:
                    raise self._damaged(f"is not JSON, or is larger than {format_size(MAX_EVENT)}")
                more = self._fill(len(self._buffer))
        if not self.is_cut_short:
            self._read_trailer()

    def _cut(self) -> Chunk | None:
        buffer = self._buffer
        boundaries = list(_BOUNDARY.finditer(buffer, max(0, len(buffer) - 4 * KIB)))
        if not boundaries:
            boundaries = list(_BOUNDARY.finditer(buffer))
        if not boundaries:
            return None
        last = boundaries[-1]
        text = b"".join((b"[", memoryview(buffer)[: last.start() + 1], b"]"))
        try:
            if not text.isascii():
                text.decode()
            events = _event_list.decode(text)
        except (ValueError, RecursionError, msgspec.DecodeError):
            return None
        self._buffer = buffer[last.end() :]
        return Chunk(text, events)

    def _walk(self, is_all: bool) -> tuple[Chunk, bool]:
        """Take the buffer's whole events one by one. Also returns whether the list has ended."""
        text = _text(self._buffer)
        found = []
        at, ended = 0, False
        while True:
            at = repair.skip_space(text, at)
            if text.startswith(",", at):
                at += 1
            elif text.startswith("]", at):
                at, ended = at + 1, True
                break
            elif at < len(text) and text[at] != "{":
                if is_all and not text[at:].strip("\0"):  # What a crash leaves of a file that was not flushed.
                    ended = self.is_cut_short = True
                    break
                self._buffer = text[at:].encode(errors="surrogateescape")
                raise self._damaged("is not a JSON object")
            else:
                try:
                    event, end = repair.read_object(text, at)
                    # With more to come, a repair that reaches the buffer's end may have stopped inside the event.
                    if not is_all and len(text) - end < 4 * KIB:
                        break
                except (repair.UnreadableError, RecursionError):
                    ended = self.is_cut_short = is_all
                    break
                found.append(event)
                at = end
        self._buffer = text[at:].encode(errors="surrogateescape")
        if self.is_cut_short and repair.NEXT_EVENT.search(text, at):
            raise self._damaged("is not JSON, and cannot be repaired")
        strict = _clean(f"[{','.join(found)}]")
        try:
            return Chunk(strict, _event_list.decode(strict)), ended
        except (RecursionError, msgspec.DecodeError) as error:
            raise self._not_a_trace(f"an event is malformed ({error})") from None

    def _damaged(self, how: str) -> ProfilerError:
        offset = self.size - len(self._buffer)
        return ProfilerError(f"{self._path}: the event at byte {offset} {how}. Mend or remove it, or trace again.")

    def _read_trailer(self) -> None:
        while len(self._buffer) <= MAX_METADATA and self._fill(len(self._buffer)):
            pass
        rest = self._buffer.rstrip(b"\0\x1a \t\r\n").lstrip()
        if self._is_bare and not rest:
            return
        keys = None if self._is_bare else _keys(b"{" + rest.removeprefix(b","))
        if keys is not None:
            self.after = keys
            return
        if self._is_bare or len(self._buffer) > MAX_METADATA:
            raise self._not_a_trace("something else follows its events")
        if _EVENTS_KEY.search(rest):
            raise self._not_a_trace("a second trace follows the first")
        # Keep the keys that are whole.
        self.is_cut_short = True
        cuts = [len(rest), *(match.start() for match in reversed(list(re.finditer(rb',\s*"', rest))[-16:]))]
        whole = (_keys(b"{" + rest[:cut].removeprefix(b",") + b"}") for cut in cuts)
        self.after = next(filter(None, whole), {})
