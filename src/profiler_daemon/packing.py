"""Typed values as compressed msgpack."""

import zlib
from typing import TypeVar

import msgspec

T = TypeVar("T")


def pack(value: object) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(value), 3)


def unpack(data: bytes, decoder: "msgspec.msgpack.Decoder[T]", most_bytes: int) -> T:
    """Raises ValueError."""
    try:
        inflater = zlib.decompressobj()
        plain = inflater.decompress(data, most_bytes)
        if not inflater.eof:
            raise ValueError("it is cut short, or too large")
        return decoder.decode(plain)
    except (zlib.error, msgspec.DecodeError) as error:
        raise ValueError(str(error)) from None
