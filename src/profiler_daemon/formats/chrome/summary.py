"""A merged trace's top-level key `profilerDaemon`, typed and checked."""

from typing import Any

import msgspec

from profiler_daemon.errors import ProfilerError
from profiler_daemon.formats.chrome import embedded
from profiler_daemon.formats.chrome.events import SUMMARY_KEY
from profiler_daemon.pods import Pod
from profiler_daemon.records import VERSION


class Track(msgspec.Struct):
    series: str = ""
    labels: dict[str, str] = {}


class Device(msgspec.Struct):
    pid: int
    accelerator: str = ""
    device: str = ""
    matched: str | None = None


class Summary(msgspec.Struct):
    version: int = VERSION
    host: str = ""
    pid: int | None = None
    job: str | None = None
    pod: Pod | None = None
    events: dict[str, dict[str, Any]] = {}
    unavailable: dict[str, str] = {}
    lost: dict[str, int] = {}
    tracks: dict[str, Track] = {}
    devices: list[Device] = []
    profile: embedded.Packed | None = None


def damaged(path: object, error: Exception) -> ProfilerError:
    return ProfilerError(f'{path}: "{SUMMARY_KEY}" is damaged ({error}). Merge it again.')


def read_summary(text: msgspec.Raw, path: object) -> Summary:
    try:
        summary = msgspec.json.decode(text, type=Summary, strict=False)
    except msgspec.DecodeError as error:
        raise damaged(path, error) from None
    for what, version, newest in (
        ("is a version {} merged trace", summary.version, VERSION),
        ("holds a version {} profile", summary.profile.version if summary.profile else 0, embedded.VERSION),
    ):
        if version > newest:
            raise ProfilerError(
                f"{path} {what.format(version)}, and this release reads up to version {newest}. "
                "Upgrade profiler-daemon."
            )
    return summary
