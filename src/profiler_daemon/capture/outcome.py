"""What became of one process's capture: the result of `trace`, `fleet trace` and `run`."""

from dataclasses import dataclass, field

from profiler_daemon.records import Record
from profiler_daemon.units import MILLISECOND


@dataclass
class Outcome:
    """It has a file, or a reason and a message. The fields are keys of `--json`. Notes are only for people to read."""

    pid: int
    rank: int | None = None
    kind: str | None = None
    file: str | None = None
    reason: str | None = None
    message: str | None = None
    pause_ms: float | None = None
    notes: list[str] = field(default_factory=list)
    # The capture began after its start step, or the job stalled. None if no hook said: a stock job's, or an older one.
    missed_steps: bool | None = None

    @property
    def label(self) -> str:
        return f"process {self.pid}" + ("" if self.rank is None else f" (rank {self.rank})")

    def add_note(self, note: str | None) -> None:
        if note:
            self.notes.append(note)

    def read_done(self, done: Record) -> None:
        """From the hook's last report, which comes through the daemon or in `run`'s result file."""
        self.pause_ms = round(done["pause"] / MILLISECOND, 1) if done.get("pause") else None
        self.missed_steps = done.get("missed_steps")
        for note in (done.get("note"), *done.get("notes", ())):
            self.add_note(note)

    def fail(self, reason: str | None, message: str | None) -> None:
        self.file, self.reason, self.message = None, reason, message
