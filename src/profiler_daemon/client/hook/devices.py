"""What a capture may do with the job's accelerators."""

import sys
import time
from collections.abc import Iterable

from profiler_daemon import jobs

_WITH_STREAMS = ("cuda", "xpu")


def _started() -> set[str]:
    return {name for name in _WITH_STREAMS if getattr(sys.modules["torch"], name).is_initialized()}


def activities_for(asked: list[str], may_use_devices: bool = True) -> set[str]:
    """By default the CPU, and each device that the job has started. A device is never started for a capture."""
    usable = {"cpu", "privateuse1", *_started()} if may_use_devices else {"cpu"}
    if not asked:
        return usable - {"privateuse1"}
    return {owner for name in asked if (owner := _activity_of(name, usable)) in usable} or {"cpu"}


def left_out(asked: list[str], activities: set[str]) -> list[str]:
    return sorted({_activity_of(name, activities) for name in asked} - activities)


def _activity_of(name: str, preferred: set[str]) -> str:
    """One of Kineto's types, such as `kernel`, can belong to several."""
    owners = [activity for activity, types in jobs.ACTIVITIES.items() if name == activity or name in types]
    return next((each for each in (*_WITH_STREAMS, "cpu") if each in owners and each in preferred), owners[0])


def is_capturing_graph() -> bool:
    """Waiting for the device, or starting CUPTI, inside `torch.cuda.graph` would invalidate the job's graph."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def wait_for_kernels(activities: Iterable[str], timeout: float) -> bool:
    """Whether what the job has launched ended within `timeout` seconds.

    It stands in for the profiler's own `synchronize`, which waits without end behind a stuck collective, and which acts
    on device 0, and makes a context there, in a rank that never called `set_device`.
    """
    deadline = time.monotonic() + timeout
    for name in set(activities).intersection(_WITH_STREAMS):
        backend = getattr(sys.modules["torch"], name)
        for index in filter(backend.memory_reserved, range(backend.device_count())):
            streams = [backend.current_stream(index)]
            streams += [backend.default_stream(index)] if hasattr(backend, "default_stream") else []
            while not all(stream.query() for stream in streams):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.001)
    return True
