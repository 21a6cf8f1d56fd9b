"""Why a training job is slow, stuck or dead, and which line to change.

The names in `__all__` are the whole public Python interface. Each loads on first use, so that
importing this package costs a job nothing.
"""

import importlib

TYPE_CHECKING = False  # Importing typing would cost more than the rest of this module.
if TYPE_CHECKING:
    from profiler_daemon.api import compare, report
    from profiler_daemon.client.hook.attachment import attach, step
    from profiler_daemon.client.merging import merge
    from profiler_daemon.client.profile import profile
    from profiler_daemon.client.recording import record
    from profiler_daemon.client.xprof import xprof_trace_handler
    from profiler_daemon.errors import ProfilerError, ProfilerWarning
    from profiler_daemon.reports.results import Comparison, Report

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "ProfilerError",
    "ProfilerWarning",
    "Report",
    "attach",
    "compare",
    "merge",
    "profile",
    "record",
    "report",
    "step",
    "xprof_trace_handler",
]

_HOMES = {
    "ProfilerError": "errors",
    "ProfilerWarning": "errors",
    "Comparison": "reports.results",
    "Report": "reports.results",
    "compare": "api",
    "report": "api",
    "attach": "client.hook.attachment",
    "step": "client.hook.attachment",
    "xprof_trace_handler": "client.xprof",
    "merge": "client.merging",
    "profile": "client.profile",
    "record": "client.recording",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value
