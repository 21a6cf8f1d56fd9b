"""The device was idle while memory was taken from its driver or given back. torch's cache is there to prevent that."""

import numpy as np

from profiler_daemon.analysis.device.activity import Activity
from profiler_daemon.analysis.device.stalls import FREE, Stall, Stalls
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.analysis.wording import counted_noun, listed
from profiler_daemon.causes.cause import Inputs, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.causes.stall_cause import StallCause

_MEASURES = ("allocator_calls", "frees", "frees_in_ops", "free_bursts", "pinned_allocator_calls")
_MANY_BURSTS = 20  # In a step. A cache that is emptied frees all at once.


class DeviceAllocator(StallCause):
    name, title, colour = "device_allocator", "GPU memory allocation", "#a8611a"
    kind, count = Stall.ALLOCATOR, _MEASURES[0]
    columns = {name: name for name in _MEASURES}

    def call_names(self, device: Activity, stalls: Stalls) -> list[str]:
        return [device.names[name] for name in stalls.calls.names.tolist()]

    def measure(self, steps: Steps, inputs: Inputs) -> None:
        if not (device := inputs.device):
            return
        calls = device.stalls.of_kind(self.kind).calls
        is_pinned = calls.named(device.names, lambda name: "Host" in name)
        frees = calls[calls.named(device.names, FREE.match) & ~is_pinned]
        launches_before = np.searchsorted(np.sort(device.timeline.launched_at), frees.starts)
        bursts = frees[np.diff(launches_before, prepend=-1) > 0]
        counted = (calls, frees, frees[device.ops_of(frees) >= 0], bursts, calls[is_pinned])
        steps.measures |= {
            name: device.host_steps.sums(each.starts) for name, each in zip(_MEASURES, counted, strict=True)
        }

    def describe(self, facts: Facts) -> Words:
        calls, frees, in_ops, bursts, pinned = map(facts.of, _MEASURES)
        blamed = self.blamed(facts)
        if ("Host" in blamed[0][0]) if blamed else pinned > calls / 2:
            advice = "Allocate pinned buffers once, and reuse them."
        elif bursts >= _MANY_BURSTS:
            advice = (
                "Memory is freed after nearly every op, so torch's cache is not in use. Unset "
                "PYTORCH_NO_CUDA_MEMORY_CACHING or its HIP form, and call no empty_cache() in the loop."
            )
        elif frees and in_ops < frees / 2:
            advice = "Do not call torch.cuda.empty_cache() in the loop."
        else:
            why = (
                "Ops empty torch's cache, as when memory is nearly full: use less"
                if frees
                else "The cache still grows: pad inputs to a few shapes"
            )
            advice = f"{why}, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        what = listed([words for _, words in blamed]) or f"{counted_noun(calls, 'call')} of its allocator"
        return Words(f"The GPU was idle for {what}", [], advice)


CAUSE = DeviceAllocator()
