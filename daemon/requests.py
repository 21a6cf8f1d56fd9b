"""What a client may send, and reading it within limits."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgpack
import msgspec
from msgspec import Meta, Struct

from profiler_daemon.capture.request import DEFAULT_FOLDER, CaptureRequest
from profiler_daemon.errors import ProfilerError
from profiler_daemon.records import Record
from profiler_daemon.units import KIB, MILLISECOND, SECOND, format_size

MAX_MESSAGE = 64 * KIB
MAX_DEPTH = 8

Pid = Annotated[int, Meta(gt=0, lt=1 << 31)]
Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
Text = Annotated[str, Meta(max_length=200)]


class RefusedError(ProfilerError):
    """Becomes an `error` record."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    def record(self) -> Record:
        return {"type": "error", "code": self.code, "message": str(self)}


class Request(Struct, tag_field="type", frozen=True):
    pass


class Hello(Request, tag="hello", frozen=True):
    version: Annotated[int, Meta(ge=1)]


class Subscribe(Request, tag="subscribe", frozen=True):
    follow: bool = False
    pid: Pid | None = None
    events: list[str] | str | None = None
    per_op: bool = True
    interval: int = 100 * MILLISECOND
    collectors: list[str] | None = None
    thread_times: bool = False
    delay: Annotated[int, Meta(ge=0, le=SECOND)] = 0

    def wants(self, collector: str) -> bool:
        return self.collectors is None or collector in self.collectors


class ReadHistory(Request, tag="history", frozen=True):
    last: Annotated[int, Meta(gt=0, le=1 << 62)] | None = None
    pid: Pid | None = None


class Status(Request, tag="status", frozen=True):
    settings: bool = False
    pid: Pid | None = None


class Trace(Request, CaptureRequest, tag="trace", frozen=True):
    pid: Pid | None = None
    key: Pid | None = None
    draws_steps: bool = False
    folder: Annotated[str, Meta(pattern=r"^(/[\w.+@-]+)+\Z", max_length=500)] = DEFAULT_FOLDER


class Captures(Request, tag="captures", frozen=True):
    id: Text | None = None


class Attach(Request, tag="attach", frozen=True):
    job_ids: Annotated[list[Text], Meta(max_length=4)] = []
    rank: Count | None = None
    master_port: Annotated[int, Meta(ge=0, lt=1 << 32)] | None = None


class Watch(Request, tag="watch", frozen=True):
    pid: Pid
    job_ids: Annotated[list[Text], Meta(max_length=4)] = []
    rank: Count | None = None
    master_port: Annotated[int, Meta(ge=0, lt=1 << 32)] | None = None


class Stacks(Request, tag="stacks", frozen=True):
    pid: Pid | None = None
    job: Text | None = None


class Journal(Request, tag="journal", frozen=True):
    job: Text | None = None
    last: Annotated[int, Meta(gt=0, le=1 << 62)] | None = None


class Report(Request, frozen=True):
    """From an attached job, or from its watcher."""


class Exiting(Report, tag="exiting", frozen=True):
    error: Text = ""
    raised_at: Annotated[list[tuple[Text, Text, Count]], Meta(max_length=64)] = []


class Sampled(Report, tag="sampled", frozen=True):
    data: bytes
    steps: Annotated[int, Meta(ge=0, lt=1 << 53)]
    stepped_at: int


class SnapshotPart(Report, tag="snapshot", frozen=True):
    id: int
    data: bytes
    is_last: bool


class Exited(Report, tag="exited", frozen=True):
    status: Annotated[int, Meta(ge=0, lt=1 << 16)] | None


class Spans(Report, tag="spans", frozen=True):
    name: Literal["step", "python_gc"]
    start: bytes
    end: bytes
    value: bytes
    details: dict[str, bytes] = {}
    dropped: Count = 0


class Progress(Report, tag="progress", frozen=True):
    capture: int
    state: Literal["waiting", "running", "saving", "part", "done", "busy", "timed_out"]
    part: Literal["trace", "records"] | None = None
    note: Annotated[str, Meta(max_length=2000)] = ""
    pause: Annotated[int, Meta(ge=0, le=1 << 62)] = 0
    missed_steps: bool | None = None  # Version 0.1.0's hook does not say.


class Stop(Request, tag="stop", frozen=True):
    pass


TYPES = {
    kind.__struct_config__.tag: kind
    for kind in (*Request.__subclasses__(), *Report.__subclasses__())
    if kind is not Report
}


class RequestReader:
    """Turns a connection's bytes into requests. After a `RefusedError` the stream cannot be trusted."""

    def __init__(self) -> None:
        self._unpacker = msgpack.Unpacker(
            read_size=KIB, max_buffer_size=2 * MAX_MESSAGE, max_array_len=4096, max_map_len=256
        )
        self._fed = self._start = 0

    @property
    def is_midway(self) -> bool:
        return self._fed > self._start

    def feed(self, data: bytes) -> Iterator[Request]:
        """`data` is at most `MAX_MESSAGE` bytes."""
        self._unpacker.feed(data)
        self._fed += len(data)
        while True:
            try:
                message = self._unpacker.unpack()
            except msgpack.OutOfData:
                self._check_size(self._fed)
                return
            except msgpack.StackError:
                raise _too_deep() from None
            except (ValueError, TypeError, OverflowError) as error:
                detail = str(error) or type(error).__name__
                raise RefusedError(
                    "bad_request", f"this is not a msgpack map of a request's size ({detail})."
                ) from None
            self._check_size(self._unpacker.tell())
            self._start = self._unpacker.tell()
            if request := _parse(message):
                yield request

    def _check_size(self, end: int) -> None:
        if end - self._start > MAX_MESSAGE:
            raise RefusedError("limit", f"a request holds at most {format_size(MAX_MESSAGE)}.")


def _too_deep() -> RefusedError:
    return RefusedError("limit", f"a request is nested at most {MAX_DEPTH} deep.")


def _parse(message: object) -> Request | None:
    """None for a type that this version does not know."""
    level = [message]
    for _ in range(MAX_DEPTH + 1):
        if not (containers := [item for item in level if isinstance(item, (dict, list))]):
            break
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    if containers:
        raise _too_deep()
    if not isinstance(message, dict) or not isinstance(message.get("type"), str):
        raise RefusedError("bad_request", 'a request is a msgpack map with a string "type".')
    if (kind := TYPES.get(message["type"])) is None:
        return None
    try:
        return msgspec.convert(message, kind)
    except msgspec.ValidationError as error:
        raise RefusedError("bad_request", f"bad {message['type']} request: {error}.") from None
