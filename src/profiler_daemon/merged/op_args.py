"""Writing the counts into the ops' `args`. They go first, where viewers show them first."""

import functools
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.chrome.args_scan import Places, find_openings
from profiler_daemon.formats.chrome.events import ALL_THREADS, ENERGY_KEY, STATE_KEYS, is_time
from profiler_daemon.formats.chrome.reader import NO_ARGS, Chunk, raw_map
from profiler_daemon.merged.ops import Ops

_encoder = msgspec.json.Encoder()


def annotate(ops: Ops) -> bytes | memoryview:
    """The chunk's events, parted by commas."""
    chunk = ops.chunk
    shown = {key: mask for key in ops.values if (mask := _is_shown(key, ops.values)).any()}
    if not shown:
        return memoryview(chunk.text)[1:-1]
    has_any = np.any(list(shown.values()), axis=0)
    places = ops.places[has_any]
    additions = _additions({key: (ops.values[key][has_any], mask[has_any]) for key, mask in shown.items()})
    if spliced := _spliced(chunk, places, additions, ops.values):
        return spliced
    texts: list[bytes | msgspec.Raw] = list(chunk.texts())
    for place, addition in zip(places.tolist(), additions, strict=True):
        texts[place] = _rebuilt(texts[place], addition)
    return b",\n".join(texts)


def _additions(shown: dict[str, tuple[Floats, Any]]) -> list[bytes]:
    """For each op, `{"key":value,"key":value,` with the keys whose mask is set."""
    columns = []
    for key, (values, mask) in shown.items():
        numbers = values[mask] if is_time(key) or key == ENERGY_KEY else values[mask].astype(np.int64)
        if len(numbers) < len(mask):
            numbers, present = np.empty(len(mask), object), numbers  # All None.
            numbers[mask] = present
        columns.append(numbers.tolist())
    # One call formats them all, an object to a line. Each line's closing brace then becomes a comma.
    lines = np.frombuffer(_encoder.encode_lines(map(_row_type(tuple(shown)), *columns)), np.uint8).copy()
    lines[np.flatnonzero(lines == ord("\n")) - 1] = ord(",")
    return lines[:-1].tobytes().split(b"\n")


def _is_shown(key: str, values: dict[str, Floats]) -> Any:
    column = values[key]
    shown = ~np.isnan(column)
    if key.endswith(ALL_THREADS):
        shown &= column != values.get(key.removesuffix(ALL_THREADS))
    elif is_time(key) and key != STATE_KEYS[0]:
        shown &= column != 0
    return shown


@functools.lru_cache(maxsize=256)
def _row_type(keys: tuple[str, ...]) -> type[msgspec.Struct]:
    names = {f"field{index}": key for index, key in enumerate(keys)}
    return msgspec.defstruct(
        "Row", [(name, object, None) for name in names], rename=names, omit_defaults=True, gc=False
    )


def _spliced(chunk: Chunk, places: Places, additions: list[bytes], keys: Iterable[str]) -> bytes | None:
    """The quick way, which keeps every byte. It needs `args` in each op and named nowhere else, and no `keys`."""
    text = chunk.text
    has_args = np.frombuffer(bytes([event.args is not NO_ARGS for event in chunk.events]), bool)
    openings = find_openings(text, keys) if has_args[places].all() else None
    if not openings or len(openings.places) != np.count_nonzero(has_args):
        return None
    ours = np.cumsum(has_args)[places] - 1
    if not openings.is_object[ours].all():
        return None
    braces = openings.places[ours]
    pieces = [b""] * (2 * len(braces) + 1)
    starts, ends = [1, *(braces + 1).tolist()], [*braces.tolist(), -1]
    pieces[::2], pieces[1::2] = [text[start:end] for start, end in zip(starts, ends, strict=True)], additions
    for index in np.flatnonzero(openings.is_empty[ours]).tolist():
        pieces[2 * index + 1] = additions[index][:-1]  # No comma may come before the end of an object.
    return b"".join(pieces)


def _rebuilt(text: bytes | msgspec.Raw, addition: bytes) -> bytes:
    """The slow way, for any event. A key that it has already is left alone."""
    event = raw_map.decode(text)
    held = bytes(event.get("args", b"null"))
    if held != b"null" and not held.startswith(b"{"):
        return bytes(text)
    args = {} if held == b"null" else raw_map.decode(held)
    added = raw_map.decode(addition[:-1] + b"}")
    if not args.keys().isdisjoint(STATE_KEYS):  # Ours would not add up with theirs.
        added = {key: value for key, value in added.items() if key not in STATE_KEYS}
    return msgspec.json.format(msgspec.json.encode(event | {"args": added | args}), indent=0)
