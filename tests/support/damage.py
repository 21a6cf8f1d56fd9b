"""Seeded damage to an input: to its bytes, or to the values inside it, which its outer parser then lets through."""

import base64
import contextlib
import math
import struct
import zlib

import msgpack

_BYTES = [b"\xff" * 8, bytes(8), b"\xdd\xff\xff\xff\xff", b"\x91" * 99, b"[" * 2000, b'"', b"\\", b"1e999", b"-"]
_BYTES.append(b"9" * 30)
_INTEGERS = [0, 1, -1, 2, 200, 1 << 20, (1 << 31) - 1, 1 << 32, 1 << 53, (1 << 62) - 1, (1 << 63) - 1, -(1 << 63)]
_FLOATS = [0.0, -1.0, 0.5, 1e-300, 1e9, 1e18, -1e18, 1e29, 1e308, math.inf, -math.inf, math.nan]
_TEXTS = ["", " ", "0", "-1", "9" * 30, "a/b", "</script>", "\0\n\x1b", "é\u202e", "%s{0}", "x" * 3000]
_OTHER_TYPES = [None, True, 7, 1.5, "x", [], {}, [[]]]


def mutate(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        new = chance.choice([chance.randbytes(1), chance.randbytes(1), chance.choice(_BYTES), data[other : other + 40]])
        data[at : at + chance.choice([len(new), len(new), 0, 7])] = new
    return bytes(data)


class _Packed(list):
    """Holds one value, which is stored as compressed msgpack."""


class _Base64(list):
    """Holds one value, whose bytes are stored as base64."""


def _opened(value):
    if isinstance(value, dict):
        return {key: _opened(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_opened, value))
    with contextlib.suppress(TypeError, ValueError, zlib.error):
        if isinstance(value, str) and isinstance(inner := _opened(base64.b64decode(value, validate=True)), _Packed):
            return _Base64([inner])
        return _Packed([_opened(msgpack.unpackb(zlib.decompress(value)))])
    return value


def _closed(value):
    if isinstance(value, _Base64):
        return base64.b64encode(_closed(value[0])).decode()
    if isinstance(value, _Packed):
        return zlib.compress(msgpack.packb(_closed(value[0])), 1)
    if isinstance(value, dict):
        return {key: _closed(each) for key, each in value.items()}
    return list(map(_closed, value)) if isinstance(value, list) else value


class Values:
    """Dicts and lists, and what is packed inside them. Each field is as likely to be hit, however often it occurs."""

    def __init__(self, value):
        self._value, self._paths, self._texts = _opened(value), {}, set()
        self._walk(self._value, (), ())

    def _walk(self, value, path, field):
        if path and not isinstance(value, _Packed | _Base64):
            self._paths.setdefault(field, []).append(path)
        if isinstance(value, dict):
            kind = [str(value[key]) for key in ("type", "ph", "cat") if key in value]
            for key, each in value.items():
                self._walk(each, (*path, key), (*field, *kind, key))
        elif isinstance(value, list):
            for index, each in enumerate(value):
                self._walk(each, (*path, index), (*field, type(each)))
        elif isinstance(value, str):
            self._texts.add(value)

    def damaged(self, chance):
        value = self._value
        for paths in chance.sample(list(self._paths.values()), chance.choice([1, 1, 2, 3])):
            seed = chance.getstate()
            for path in paths[:200] if chance.random() < 0.25 else [chance.choice(paths)]:
                chance.setstate(seed)  # The same change to each.
                with contextlib.suppress(LookupError, TypeError):  # An earlier change has removed it.
                    value = self._replaced(value, path, chance)
        return _closed(value)

    def _replaced(self, value, path, chance):
        if not path:
            return self._changed(value, chance)
        if not isinstance(value, dict | list):
            raise TypeError
        copy = type(value)(value)
        copy[path[0]] = self._replaced(value[path[0]], path[1:], chance)
        return copy

    def _changed(self, value, chance):
        if chance.random() < 0.05:
            return chance.choice(_OTHER_TYPES)
        if isinstance(value, bool):
            return not value
        if isinstance(value, int):
            return chance.choice([*_INTEGERS, value - 1, value + 1, value // 2, -abs(value) // 2])
        if isinstance(value, float):
            return chance.choice([*_FLOATS, value * 1000, -value])
        if isinstance(value, str):
            return chance.choice(chance.choice([_TEXTS, sorted(self._texts)]))
        if isinstance(value, bytes):
            return _changed_column(value, chance)
        if isinstance(value, list):
            return chance.choice([[], value[:1], value[1:], value[::-1], value * 2])
        if isinstance(value, dict):
            dropped = chance.choice([None, *value])
            return {key: each for key, each in value.items() if dropped not in (None, key)}
        return chance.choice([*_INTEGERS, *_TEXTS])


def _changed_column(column, chance):
    """Mostly of the same length, which is the first thing that a reader checks."""
    items = [struct.pack("<q", chance.choice(_INTEGERS)), struct.pack("<d", chance.choice(_FLOATS))]
    items += [struct.pack("<i", chance.choice(_INTEGERS[:7])), chance.randbytes(1)]
    item = chance.choice([each for each in items if len(column) % len(each) == 0])
    count = len(column) // len(item)
    at = chance.randrange(count or 1) * len(item)
    one = column[:at] + item + column[at + len(item) :]
    return chance.choice([one, one, one, item * count, column[at:] + column[:at], column[:at]])
