"""protobuf's integers, for the formats that write some of their bytes without that library."""


def varint(value: int) -> bytes:
    found, value = bytearray(), value % (1 << 64)
    while value > 127:
        found.append(value & 127 | 128)
        value >>= 7
    return bytes([*found, value])


def field_head(number: int, size: int) -> bytes:
    """What comes before a field of `size` bytes."""
    return varint(number << 3 | 2) + varint(size)
