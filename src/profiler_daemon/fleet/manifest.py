"""What became of each host and rank of a capture. It is YAML, since trace viewers take any .json for a trace."""

import contextlib
import dataclasses
from pathlib import Path

import yaml

from profiler_daemon.files import write_whole
from profiler_daemon.fleet.host_session import HostSession, Target
from profiler_daemon.records import Record

NAME = "manifest.yaml"


def describe(sessions: list[HostSession], job: str | None) -> Record:
    hosts = [
        {
            "host": session.host,
            "reason": session.reason,
            "message": session.message,
            "clock_offset_ns": session.clock_offset,
            "clock_uncertainty_ns": session.clock_uncertainty,
        }
        for session in sessions
    ]
    targets = [_target(session, target) for session in sessions for target in (session.targets or {}).values()]
    return {"version": 1, "job": job, "hosts": hosts, "targets": sorted(targets, key=lambda each: each["rank"] or 0)}


def _target(session: HostSession, target: Target) -> Record:
    request = target.request
    return {
        "host": session.host,
        **dataclasses.asdict(session.outcome_of(target)),
        "files": list(target.files),
        "start_step": request.start_step if request else None,
        "steps": request.steps if request else None,
    }


def write(manifest: Record, folder: Path) -> None:
    """With bare file names, so that the folder can be moved. An earlier capture's manifest is kept beside it."""
    targets = [
        each | {"file": each["file"] and Path(each["file"]).name, "files": [Path(file).name for file in each["files"]]}
        for each in manifest["targets"]
    ]
    path = folder / NAME
    with write_whole(path) as file:
        file.write(yaml.safe_dump(manifest | {"targets": targets}, sort_keys=False).encode())
        with contextlib.suppress(FileNotFoundError):
            path.rename(path.with_suffix(f".{path.stat().st_mtime_ns}.yaml"))
