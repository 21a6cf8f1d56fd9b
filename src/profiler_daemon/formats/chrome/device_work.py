"""What kind of work a device's event is, and its size."""

import enum
import functools
import math
import re

from profiler_daemon.formats.chrome.args import is_number

# NCCL and its ports, then the kernels that frameworks bring for the same job.
_COLLECTIVE = re.compile(r"[nr]ccl|msccl|oneccl|nvshmem|deep_?ep::|cross_device_reduce|shot_all_reduce")
_NAME_LENGTH = 100  # What follows is template arguments.
_TO_DEVICE, _TO_HOST = re.compile(r"H(to|2)[DA]|HostToDevice"), re.compile(r"[DA](to|2)H|DeviceToHost")


class Work(enum.IntEnum):
    KERNEL = 0
    COLLECTIVE = 1
    ON_DEVICE = 2  # A fill, or a copy that the host has no part in.
    COPY_TO_DEVICE = 3
    COPY_TO_HOST = 4


@functools.lru_cache(4096)
def kind_of(category: str | None, name: object) -> Work:
    text = str(name)[:_NAME_LENGTH]
    if str(category).lower() == "kernel":
        return Work.COLLECTIVE if _COLLECTIVE.search(text.lower()) else Work.KERNEL
    if _TO_DEVICE.search(text):
        return Work.COPY_TO_DEVICE
    return Work.COPY_TO_HOST if _TO_HOST.search(text) else Work.ON_DEVICE


def blocks_in(grid: object) -> float:
    """The thread blocks in a kernel's grid, or NaN."""
    if isinstance(grid, list) and len(grid) == 3 and all(map(is_number, grid)):
        return float(math.prod(grid))
    return math.nan
