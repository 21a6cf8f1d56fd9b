"""The daemon's own series: its collectors, its losses and the host's clock."""

import contextlib
import ctypes
import os
from typing import NamedTuple

from profiler_daemon import __version__, clock
from profiler_daemon.daemon import losses
from profiler_daemon.daemon.collector_scheduler import CollectorScheduler
from profiler_daemon.daemon.collector_status import of_collectors
from profiler_daemon.daemon.ebpf_service import EbpfService
from profiler_daemon.daemon.metrics.page import Family, Page
from profiler_daemon.units import SECOND

_BUILD = Family("build_info", "gauge", "Always 1, with the daemon's version.")
_SUCCESS = Family("collector_success", "gauge", "1 if the collector's last reading worked, and 0 if it failed.")
_DURATION = Family("collector_duration_seconds", "gauge", "How long the collector's last reading took.")
_LOST = Family("lost_records", "counter", "Records lost. A loss of unknown size counts as one.")
_SYNCHRONIZED = Family("clock_synchronized", "gauge", "1 if the kernel holds the clock to be synchronized.")
_MAX_ERROR = Family("clock_max_error_seconds", "gauge", "The kernel's bound on the clock's error.")
_UNCERTAINTY = Family("clock_uncertainty_seconds", "gauge", "How exactly samples can be put on the wall clock.")
_OMITTED_JOBS = Family("omitted_jobs", "gauge", "Jobs left out for prometheus.max_jobs or max_series.")
_OMITTED_SERIES = Family("omitted_series", "gauge", "Series left out for prometheus.max_series.")

_TIME_ERROR = 5
_libc = ctypes.CDLL(None, use_errno=True)


class _Timex(ctypes.Structure):
    _fields_ = (
        ("modes", ctypes.c_uint),  # 0 only reads.
        ("offset", ctypes.c_long),
        ("freq", ctypes.c_long),
        ("maxerror", ctypes.c_long),
        ("rest", ctypes.c_char * 256),
    )


class _Clock(NamedTuple):
    is_synchronized: bool
    max_error: float


def _read_clock() -> _Clock:
    timex = _Timex()
    if (state := _libc.adjtimex(ctypes.byref(timex))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return _Clock(state != _TIME_ERROR, timex.maxerror / 1e6)


def unavailable() -> dict[str, str]:
    try:
        _read_clock()
    except OSError as error:
        return {
            "clock sync": f"adjtimex is refused ({error.strerror}). Under systemd, allow it with a drop-in that has "
            "`ProtectClock=no` and `SystemCallFilter=adjtimex clock_adjtime`."
        }
    return {}


def add_to(page: Page, scheduler: CollectorScheduler, ebpf: EbpfService) -> None:
    page.add(_BUILD, 1, (("version", __version__),))
    lost = losses.LOST.copy()
    for name, collector in of_collectors(scheduler, ebpf).items():
        runner = scheduler.runners.get(name)
        is_asleep = runner is not None and runner.demand.interval is None  # Its last state is old.
        if collector["state"] in ("ok", "failed") and not is_asleep:
            lost[name] += 0
            page.add(_SUCCESS, collector["state"] == "ok", (("collector", name),))
            if "duration_ns" in collector:
                page.add(_DURATION, collector["duration_ns"] / SECOND, (("collector", name),))
    for source, count in lost.items():
        page.add(_LOST, count, (("source", source),))
    page.add(_UNCERTAINTY, clock.pair()["uncertainty"] / SECOND)
    with contextlib.suppress(OSError):  # `status` gives the reason.
        state = _read_clock()
        page.add(_SYNCHRONIZED, state.is_synchronized)
        page.add(_MAX_ERROR, state.max_error)


def add_omissions(page: Page, jobs: int) -> None:
    page.room = None
    page.add(_OMITTED_JOBS, jobs)
    page.add(_OMITTED_SERIES, page.omitted)
