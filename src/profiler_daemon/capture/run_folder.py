"""Reading what the hook of each process leaves in `run`'s folder. client/hook/planned.py writes it."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from profiler_daemon.capture.deliver import deliver, trace_path
from profiler_daemon.capture.outcome import Outcome
from profiler_daemon.capture.request import CaptureRequest
from profiler_daemon.client.hook import planned
from profiler_daemon.errors import describe
from profiler_daemon.files import read_blocks


def merge_result(result: Path, request: CaptureRequest, folder: Path, gzip: bool) -> Outcome:
    """Writes the merged trace of the process whose result file this is into `folder`."""
    done = json.loads(result.read_text())
    outcome = Outcome(done["pid"], done["rank"])
    outcome.read_done(done)
    if done["state"] == "busy":
        outcome.fail("not_captured", " ".join(outcome.notes))
        outcome.notes.clear()
        return outcome
    if not done["has_started"]:
        outcome.fail("not_captured", f"it was to start after {request.start_step} steps. See --skip.")
        return outcome
    trace, recording, after = map(result.with_name, ("trace", "recording", planned.STEPS_AFTER))
    try:
        path = trace_path(folder, done["host"], outcome, gzip)
        blocks = itertools.chain(_blocks(recording), _blocks(after) if after.exists() else ())
        outcome.notes += deliver(blocks, trace if trace.exists() else None, outcome.pid, path, outcome.rank)
        outcome.file = str(path)
        trace.unlink(missing_ok=True)
    except Exception as error:
        outcome.fail("failed", describe(error))
    return outcome


def unfinished(progress: Path, how_it_ended: str) -> Outcome:
    """Of a process that left a progress file and no result."""
    about = json.loads(progress.read_text())
    when = "before its capture began" if about["state"] == "waiting" else "before its capture was saved"
    return Outcome(about["pid"], about["rank"], reason="not_captured", message=f"{how_it_ended}, {when}.")


def _blocks(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from read_blocks(file.fileno())
