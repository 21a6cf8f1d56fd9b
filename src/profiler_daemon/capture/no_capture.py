"""Why `run` captured no process, and what to do about it."""

import json
from pathlib import Path

from profiler_daemon.capture.request import CaptureRequest
from profiler_daemon.client.hook import planned
from profiler_daemon.errors import closest

_NO_TORCH = (
    "no process imported torch or called profiler_daemon.step(), in a Python 3.10 or later that "
    "was started without -I, -E or -S, and with `run`'s PYTHONPATH."
)
_NO_STEPS = (
    "the job imported torch, and made no step. A step ends with a torch optimizer's step(), or with "
    "profiler_daemon.step(). For inference or evaluation, use --duration 2s, or --step NAME with the name of a "
    "function, an nn.Module class or a record_function range."
)
_NO_WORK = (
    "the job imported torch, and neither called an nn.Module nor computed for half a second without one. "
    "Use --step NAME with the name of a function or a record_function range."
)
_MOST_NAMES = 8


def why(spool: Path, request: CaptureRequest, step_name: str | None) -> str:
    if not (spool / planned.HAS_TORCH).exists():
        reason = _NO_TORCH
    elif step_name:
        reason = _no_named_step(spool, step_name)
    elif request.steps is not None:
        reason = _NO_STEPS
    elif request.start_step:
        reason = "the job made no step for --skip to count. Leave out --skip, or add --step NAME."
    else:
        reason = _NO_WORK
    return f"Nothing was captured: {reason}"


def _no_named_step(spool: Path, name: str) -> str:
    known = [json.loads(path.read_text()) for path in sorted(spool.glob(f"{planned.NO_NAMED_STEP}*"))]
    if any(each["is_found"] for each in known):
        return (
            f'"{name}" exists, but no call of it was seen. A call inside compiled or scripted code, or in a '
            "DataLoader's worker, is no step. Name what calls it, or use --duration 2s."
        )
    if any(each["returns_at_once"] for each in known):
        return (
            f'"{name}" is a generator or a coroutine, whose call returns before its work is done. '
            "Name a function that it calls, or the model's class."
        )
    names = {each.lower(): each for process in known for each in process["names"] if each != name}
    if guess := closest(name, names):
        hint = f'Did you mean "{names[guess]}"?'
    else:
        hint = f"It has {', '.join(list(names.values())[:_MOST_NAMES])}." if names else ""
    return (
        f'the job ran no record_function range, function or nn.Module class named "{name}". {hint} '.replace("  ", " ")
        + "Give --step one that it runs outside compiled code, or use --duration 2s."
    )
