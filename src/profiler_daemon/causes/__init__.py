"""The registry of causes. docs/causes.md says how to add one."""

import importlib

from profiler_daemon.causes.cause import Cause, Part

# Each is a module here with a `CAUSE`. They claim time in this order, each from what those before it have left.
_REGISTRY = (
    "xla_compile",
    "torch_compile",
    "python_gc",
    "xla_tracing",
    "gil_contention",
    "checkpoint",
    "evaluation",
    "debug_mode",
    "dataloader_restart",
    "cpu_affinity",
    "dataloader_cpu",
    "dataloader_wait",
    "dataloader",
    "device_allocator",
    "device_copy",
    "device_sync",
    "cpu_throttling",
    "cpu_contention",
    "disk_io",
    "capture_cost",
    "more_work",
    "slower_op",
    "page_faults",
    "gpu_throttling",
    "python_code",
    "blocking_call",
    "host_bound",
    "communication",
    "slow_device",
    "rank_imbalance",
    "straggler",
    "unexplained",
    "hang",
    "memory_growth",
)
CAUSES: dict[str, Cause] = {
    each.name: each for each in (importlib.import_module(f"{__name__}.{name}").CAUSE for name in _REGISTRY)
}

_HEALTHY = (
    Part("on_cpu", "On CPU", "#9db7d5"),
    Part("device", "Device at work", "#5f84b3"),
    Part("collective", "In collectives", "#c9d9ea"),
)
_UNCLAIMED = (
    Part("device_queued", "Queued on the GPU", "#b9c4d2"),
    Part("blocked", "Blocked otherwise", "#9ba3ae"),
    Part("unmeasured", "Not measured", "#dcdfe4"),
)
# Their time goes with the CPU's speed. A trace with no thread states has all of its time in `unmeasured`.
RUNNING_PARTS = ("on_cpu", "unmeasured", *(name for name, each in CAUSES.items() if each.is_on_cpu))
# Every part that a step's time is split into, in the order in which views show them.
PARTS: dict[str, Part] = {
    each.name: each
    for each in (*_HEALTHY, *(Part(c.name, c.title, c.colour) for c in CAUSES.values() if c.is_part), *_UNCLAIMED)
}
