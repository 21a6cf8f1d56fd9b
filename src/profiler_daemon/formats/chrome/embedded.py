"""What a merged trace holds as data, under `profilerDaemon.profile`. docs/traces.md describes it."""

import base64
import zlib
from typing import Annotated, Any

import msgspec
import numpy as np
import numpy.typing as npt
from msgspec import Meta, Struct

from profiler_daemon import packing
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.recording import wire
from profiler_daemon.hangs.model import Snapshot
from profiler_daemon.units import MIB

VERSION = 1
_MOST_BYTES = 512 * MIB  # Unpacked.
Index = Annotated[int, Meta(ge=0)]


class Owner(Struct):
    role: str
    name: str = ""
    pid: int | None = None
    is_own: bool = False


class Thread(Struct):
    owner: Index
    tid: int
    name: str
    is_main: bool
    knots: bytes  # Times.
    kinds: bytes  # uint8.
    reasons: bytes = b""  # int8. Empty without eBPF.
    tasks: bytes = b""  # int32.
    names: list[str] = []
    mixture: list[bytes] = []  # Values: the shares runnable, blocked, unknown and on the disk.


class Series(Struct):
    owner: Index
    name: str
    title: str
    unit: str
    is_rate: bool
    times: bytes
    values: bytes
    labels: dict[str, str] = {}


class Spans(Struct):
    name: str
    title: str
    pid: int | None
    starts: bytes
    ends: bytes
    columns: dict[str, bytes] = {}


class Leaves(Struct):
    symbols: list[tuple[str, str]]
    times: bytes
    tids: bytes  # Values.
    indices: bytes


class Data(Struct):
    start: int  # The `ts` that times count from.
    owners: list[Owner]
    threads: list[Thread]
    series: list[Series]
    spans: list[Spans]
    master_port: int | None = None
    launcher: int | None = None
    stacks: wire.Stacks | None = None  # Its times are nanoseconds from `start`.
    leaves: Leaves | None = None
    settings: dict[str, str] = {}
    snapshot: Snapshot | None = None


class Packed(Struct):
    version: int
    data: str = ""


def pack(data: Data) -> dict[str, object]:
    return {"version": VERSION, "data": base64.b64encode(zlib.compress(msgspec.msgpack.encode(data), 1)).decode()}


def unpack(packed: Packed) -> Data:
    """Raises ValueError."""
    return packing.unpack(base64.b64decode(packed.data), msgspec.msgpack.Decoder(Data), _MOST_BYTES)


def _by_byte(column: npt.NDArray[Any]) -> bytes:
    """All first bytes, then all second bytes, and so on. That compresses to a third."""
    return column.view(np.uint8).reshape(-1, column.itemsize).T.tobytes()


def _from_bytes(data: bytes, kind: str) -> npt.NDArray[Any]:
    return np.frombuffer(data, np.uint8).reshape(np.dtype(kind).itemsize, -1).T.copy().view(kind).ravel()


def pack_times(times: Floats, start: int) -> bytes:
    """Each as the nanoseconds since the one before."""
    return _by_byte(np.diff(np.rint((times - start).clip(-1e15, 1e15) * 1000).astype("<i8"), prepend=0))


def unpack_times(data: bytes, start: int) -> Floats:
    times: Floats = start + np.cumsum(_from_bytes(data, "<i8")) / 1000
    return times


def pack_values(values: Floats, kind: str = "<f4") -> bytes:
    return _by_byte(values.astype(kind))


def unpack_values(data: bytes, kind: str = "<f4") -> Floats:
    with np.errstate(invalid="ignore"):
        values: Floats = _from_bytes(data, kind).astype(float)
    return np.where(np.abs(values) <= 1e31, values, np.nan)
