"""What `fleet trace` and its agent on a host say to each other, over the launcher's stdin and stdout.

Each message is one line of text, since srun passes on whole lines. A mark sets it apart from what a shell's
start-up files print.
"""

from collections.abc import Iterator
from typing import IO, Any, Literal

import msgspec

from profiler_daemon.capture.outcome import Outcome
from profiler_daemon.capture.plan import Rank, Whole
from profiler_daemon.errors import printable
from profiler_daemon.units import KIB, MIB

AGENT = "fleet-agent"  # The command that is run on each host.
VERSION = 1
CHUNK = 256 * KIB
UNEXPECTED = "it sent something unexpected. Install the same version of profiler-daemon on every host."
_MARK = b"@profiler-daemon "
_LONGEST_LINE = 2 * MIB
# Version 0.1.0's agent, daemon and hook have no `missed_steps`, and send one of these instead.
_MISSED_IN_0_1_0 = ("had passed, so it starts", "made no step", "stopped making steps", "does not answer")

Ending = Literal[".pt.trace.json", ".pt.trace.json.gz", ".steps.parquet", ".ops.parquet", ".series.parquet"]


class Message(msgspec.Struct, tag=True):
    pass


class Ask(Message):
    """The first message to a host."""

    job: str | None
    socket: str | None
    default_socket: str | None  # For a host whose environment names none.
    timeout: int
    gzip: bool
    tables: bool


class Ping(Message):
    pass


class Survey(Message):
    """Asks for `Ranks`."""


class Order(Message):
    requests: dict[str, dict[str, Any]]  # A `CaptureRequest.record()` for each rank's key.
    job: str | None = None  # The id for the traces of ranks, in place of their own.


class Question(Message):
    """For the host's daemon. Its records come as chunks, and then `Answered`."""

    about: Literal["stacks", "journal"]
    last: int | None = None


class Answered(Message):
    pass


class Hello(Message):
    version: int


class Pong(Message):
    time: Whole


class Ranks(Message):
    ranks: list[Rank]


class Beat(Message):
    stage: Literal["ready", "capturing", "merging", "sending"]


class File(Message):
    """Chunks follow. A host names no file: it picks an ending, and the rest is made where the file lands."""

    key: str
    ending: Ending
    size: Whole


class Chunk(Message):
    packed: bytes


class Result(Message):
    """An `Outcome` on its way from a host, less what the receiver knows already: the process and its files."""

    key: str
    reason: str | None
    message: str | None
    pause_ms: float | None
    notes: list[str]
    missed_steps: bool | None = None

    @staticmethod
    def of(key: str, outcome: Outcome) -> "Result":
        # A path in a message or a note may not be UTF-8.
        message, notes = outcome.message and printable(outcome.message), list(map(printable, outcome.notes))
        return Result(key, outcome.reason, message, outcome.pause_ms, notes, outcome.missed_steps)

    def outcome(self, rank: Rank, file: str | None) -> Outcome:
        outcome = Outcome(rank.pid, rank.rank, rank.kind, file)
        outcome.pause_ms, outcome.notes, outcome.missed_steps = self.pause_ms, self.notes, self.missed_steps
        if self.missed_steps is None and any(words in note for words in _MISSED_IN_0_1_0 for note in self.notes):
            outcome.missed_steps = True
        if self.reason:
            outcome.fail(self.reason, self.message)
        elif file is None:
            outcome.fail("failed", "its host sent no file.")
        return outcome


class Failure(Message):
    reason: str
    message: str


_decoder: msgspec.json.Decoder[Message] = msgspec.json.Decoder(
    Ask | Ping | Survey | Order | Question | Answered | Hello | Pong | Ranks | Beat | File | Chunk | Result | Failure
)


def encode(message: Message) -> bytes:
    return _MARK + msgspec.json.encode(message) + b"\n"


def read(stream: IO[bytes]) -> Iterator[Message]:
    """Until the stream ends. Raises `msgspec.DecodeError` for a marked line that is no message."""
    while line := stream.readline(_LONGEST_LINE):
        _, mark, text = line.partition(_MARK)
        if mark and (line.endswith(b"\n") or len(line) == _LONGEST_LINE):
            yield _decoder.decode(text)
