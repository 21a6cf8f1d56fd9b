"""The records of a recording, typed and checked."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import msgpack
import msgspec
from msgspec import Meta, Struct

from profiler_daemon.errors import ProfilerError
from profiler_daemon.pods import Pod
from profiler_daemon.records import FOREVER, VERSION
from profiler_daemon.units import MIB, format_size

MAX_RECORD = 64 * MIB
IDENTITY = ("accelerator", "device", "uuid", "pci")  # The labels that say which accelerator a series is of.

Time = Annotated[int, Meta(ge=-FOREVER, le=FOREVER)]
Id = Annotated[int, Meta(ge=0, lt=1 << 32)]
Size = Annotated[int, Meta(ge=0, le=FOREVER)]
Rows = Annotated[int, Meta(ge=0, le=MAX_RECORD)]


class Message(Struct, tag_field="type", frozen=True):
    pass


class Hello(Message, tag="hello", frozen=True):
    version: int
    host: str = ""


class Series(Message, tag="series", frozen=True):
    id: Id
    name: str
    kind: str
    scope: str
    title: str = ""
    unit: str = ""
    labels: dict[str, str] = {}
    window: Size = 0
    accuracy: str = ""
    user_only: bool = False
    derive: str = ""
    states: list[str] = []
    per_op: str = ""

    @property
    def own_labels(self) -> dict[str, str]:
        """Less those that say which accelerator it is of. A disk's `device` stays."""
        hidden = IDENTITY if "accelerator" in self.labels else ()
        return {label: text for label, text in self.labels.items() if label not in hidden}


class Samples(Message, tag="samples", frozen=True):
    rows: Rows
    series: bytes | Id
    time: bytes | Time
    key: bytes | Id = 0
    value: bytes | float = 1.0
    format: Literal["d", "q", "B"] = "d"
    pid: Id | None = None


class Spans(Message, tag="spans", frozen=True):
    rows: Rows
    series: Id
    start: bytes
    end: bytes
    value: bytes | float | None = None
    pid: Id | None = None
    details: dict[str, bytes] = {}
    track: str = ""
    names: list[str] = []
    rank: Id | None = None
    job_id: str | None = None
    master_port: Id | None = None


class StackProcess(Struct, frozen=True):
    pid: Id
    cpus: list[Id] = []
    idle_elsewhere: float = 0  # Cores, among the others that its cgroup may use.
    born: Time | None = None


class Stacks(Message, tag="stacks", frozen=True):
    pid: Id
    rows: Rows
    interval: Size
    frames: list[tuple[str, str, Id]]
    parents: bytes
    nodes: bytes
    threads: list[tuple[Id, Id, str]]
    first: bytes
    last: bytes
    count: bytes
    thread: bytes
    stack: bytes
    state: bytes
    processes: list[StackProcess] = []
    memory: list[tuple[Id, Time, Size]] = []  # A pid, a time, and its private bytes.
    torn: Size = 0
    skipped: Size = 0
    cut: Size = 0


class Snapshot(Message, tag="snapshot", frozen=True):
    pid: Id
    data: bytes


class Leaves(Message, tag="leaves", frozen=True):
    pid: Id
    rows: Rows
    interval: Size
    files: list[tuple[str, int]]
    time: bytes
    tid: bytes
    file: bytes
    offset: bytes
    lost: Size = 0


class Task(Message, tag="task", frozen=True):
    key: Id
    process: Id
    start: Time | None = None
    end: Time | None = None
    pid: Id | None = None
    tid: Id | None = None
    parent: Id | None = None
    name: str | None = None
    state: str | None = None


class Clock(Message, tag="clock", frozen=True):
    monotonic: Time
    realtime: Time
    uncertainty: Size = 0
    raw: Time | None = None


class Marks(Message, tag="marks", frozen=True):
    name: str
    times: list[Time]
    uncertainty: Size = 0


class Gap(Message, tag="gap", frozen=True):
    source: str
    start: Time
    end: Time
    reason: str = ""
    count: Size | None = None
    series: list[str] | None = None
    key: Id | None = None
    pid: Id | None = None  # Of the attached job whose steps or GC pauses are missing.


class Unavailable(Message, tag="unavailable", frozen=True):
    name: str
    reason: str


class Note(Message, tag="note", frozen=True):
    source: str
    strategy: str | None = None
    rings_shrunk: bool = False
    span: Size = 0
    bound: str = ""
    pid: Id | None = None
    reader_tid: Id | None = None
    devices: dict[str, list[str]] = {}
    renumbered: bool = False  # The trace numbers the devices in some other way than the job does.
    job_id: str | None = None
    rank: Id | None = None
    master_port: Id | None = None
    settings: dict[str, str] = {}


class InPod(Message, tag="pod", frozen=True):
    pid: Id
    pod: Pod
    job_id: str | None = None


class CutShort(Message, frozen=True):
    """Stands for the part of a record that a file ends with."""


_TYPES = {kind.__struct_config__.tag: kind for kind in Message.__subclasses__() if kind is not CutShort}


def messages(blocks: Iterable[bytes], name: str) -> Iterator[Message]:
    """Each block is at most a few megabytes. Types that this version does not know are skipped."""
    unpacker = msgpack.Unpacker(
        max_buffer_size=MAX_RECORD, max_array_len=1 << 16, max_map_len=1 << 16, strict_map_key=False
    )
    size = whole = 0
    not_one = ProfilerError(
        f"{name} is not a recording. After the trace, give a file that `profiler-daemon record` or save() wrote."
    )
    try:
        for block in blocks:
            size += len(block)
            unpacker.feed(block)
            for record in unpacker:
                kind = record.get("type") if isinstance(record, dict) else None
                if not isinstance(kind, str) or (whole == 0 and kind != "hello"):
                    raise ValueError("a record is a map with a type")
                if kind == "hello" and isinstance(version := record.get("version"), int) and version > VERSION:
                    raise ProfilerError(
                        f"{name} is a version {version} recording, and this release reads up to version {VERSION}. "
                        "Upgrade profiler-daemon."
                    )
                if kind in _TYPES:
                    yield msgspec.convert(record, _TYPES[kind])
                whole = unpacker.tell()
    except msgpack.BufferFull:
        if whole == 0:
            raise not_one from None
        limit = format_size(MAX_RECORD)
        raise ProfilerError(f"{name} is damaged: the record at byte {whole} is larger than {limit}.") from None
    except (ValueError, TypeError, msgpack.UnpackException, msgspec.ValidationError) as error:
        if whole == 0:
            raise not_one from None
        raise ProfilerError(
            f"{name} is damaged at byte {whole} ({str(error) or type(error).__name__}). "
            f"Cut it there, with `head -c {whole}`, to use what comes before."
        ) from None
    if whole == 0:
        raise not_one
    if whole < size:
        yield CutShort()
