"""Where the `args` of a chunk's events open.

A search of the text for each key costs as much as decoding it. So numpy finds the strings that end in the last
letter of any key, which are few, and compares their last eight bytes.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Places = npt.NDArray[np.intp]

_ARGS = b'"args"'
_WORD = 8
_SPACE = ord(" ")  # In strict JSON, every byte up to this one is white space.
_MOST_SPACE = 64


class Openings(NamedTuple):
    """For each key named `args`, in order."""

    places: Places  # Where its value starts.
    is_object: npt.NDArray[np.bool_]
    is_empty: npt.NDArray[np.bool_]


def find_openings(text: bytes, unwanted: Iterable[str]) -> Openings | None:
    """`text` is strict JSON. None if it may have one of the `unwanted` keys, or has very long runs of white space."""
    if len(text) < 2 * _WORD:
        return None
    quoted = {f'"{key}"'.encode()[-_WORD:] for key in unwanted}
    data = np.frombuffer(text, np.uint8)
    is_last = data[:-1] == _ARGS[-2]
    for letter in {key[-2] for key in quoted} - {_ARGS[-2]}:
        is_last |= data[:-1] == letter
    is_last &= data[1:] == ord('"')
    ends = np.flatnonzero(is_last) + 2
    tails = _words_before(text, ends)
    if any(_ends_with(tails, key).any() for key in quoted):
        return None
    if (after := _skip_space(data, ends[_ends_with(tails, _ARGS)])) is None:
        return None
    if (places := _skip_space(data, after[data[after] == ord(":")] + 1)) is None:
        return None
    is_object = data[places] == ord("{")
    if (contents := _skip_space(data, places + is_object)) is None:
        return None
    return Openings(places, is_object, data[contents] == ord("}"))


def _words_before(text: bytes, ends: Places) -> npt.NDArray[np.uint64]:
    starts = ends - _WORD
    words: npt.NDArray[np.uint64] = np.ndarray(len(text) - _WORD + 1, "<u8", text, strides=(1,))[starts.clip(0)]
    early = np.flatnonzero(starts[:_WORD] < 0)
    words[early] <<= (-8 * starts[early]).astype(np.uint64)
    return words


def _ends_with(words: npt.NDArray[np.uint64], tail: bytes) -> npt.NDArray[np.bool_]:
    if len(tail) < _WORD:
        words = words >> np.uint64(8 * (_WORD - len(tail)))
    matches: npt.NDArray[np.bool_] = words == np.uint64(int.from_bytes(tail, "little"))
    return matches


def _skip_space(data: npt.NDArray[np.uint8], places: Places) -> Places | None:
    """Moves each place on to what is not white space, as the text's last bracket is not."""
    moving = np.flatnonzero(data.take(places) <= _SPACE)
    for _ in range(_MOST_SPACE):
        if not len(moving):
            return places
        places[moving] = moved = places[moving] + 1
        moving = moving[data.take(moved) <= _SPACE]
    return None
