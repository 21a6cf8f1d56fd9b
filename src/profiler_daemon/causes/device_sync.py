"""The device ran dry after calls that waited for it."""

import numpy as np

from profiler_daemon.analysis.device.activity import Activity
from profiler_daemon.analysis.device.stalls import Stall, Stalls
from profiler_daemon.analysis.profile import KIND
from profiler_daemon.analysis.wording import counted_noun, duration, listed
from profiler_daemon.causes.cause import Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.causes.stall_cause import StallCause
from profiler_daemon.formats.chrome.device_work import Work

_ITEM, _TO_HOST, _TO_DEVICE, _SYNCHRONIZE = ".item()", ".cpu()", ".to(device)", "torch.cuda.synchronize()"
_READING = {"aten::item": _ITEM, "aten::_local_scalar_dense": _ITEM, "aten::is_nonzero": "bool(tensor)"}
_MOVING = ("aten::to", "aten::_to_copy", "aten::copy_")
_MANY_READS = 8  # In a step.


class DeviceSync(StallCause):
    name, title, colour = "device_sync", "GPU idle after a sync", "#d6336c"
    kind, count = Stall.SYNC, "syncs"
    columns = {count: count}

    def call_names(self, device: Activity, stalls: Stalls) -> list[str]:
        kinds = np.append(device.timeline.work.column(KIND), -1)[stalls.copies]
        rows = zip(device.ops_of(stalls.calls).tolist(), stalls.calls.names.tolist(), kinds.tolist(), strict=True)
        return [_name(device.names[op] if op >= 0 else "", device.names[call], kind) for op, call, kind in rows]

    def describe(self, facts: Facts) -> Words:
        blamed, total = self.blamed(facts), facts.of(self.count)
        after = listed([words for _, words in blamed]) or f"{counted_noun(total, 'call')} that waited for it"
        evidence, advice = [], _advice(blamed[0][0] if blamed else _ITEM, total)
        calls = facts.run.calls.get(self.name)
        if calls and (long := float(calls.meanwhile.means(facts.case.chosen).sum())) >= facts.extra / 2:
            place = next((name for name, _ in facts.shares(calls.meanwhile)), "")
            evidence = [f"The host then launched nothing for {duration(long)}{f', in {place}' * bool(place)}."]
            advice += " Or move the work that follows it off the training thread."
        return Words(f"The GPU ran dry after {after}", evidence, advice)


def _name(op: str, call: str, copy: float) -> str:
    if op in _MOVING and copy >= 0:
        return _TO_HOST if copy == Work.COPY_TO_HOST else _TO_DEVICE
    return _READING.get(op, op) or (_SYNCHRONIZE if call.endswith("DeviceSynchronize") else call)


def _advice(name: str, count: float) -> str:
    if name == _TO_DEVICE:
        return "Make small tensors on the device, once, or copy them from pinned memory with non_blocking=True."
    if name == _SYNCHRONIZE or name.endswith("Synchronize"):
        return "Drop the call. To time the GPU, use torch.cuda.Event and read it a step later."
    if name not in (_TO_HOST, *_READING.values()):
        return "It reads a value from the GPU, such as its result's size. Use fixed shapes, as with torch.where."
    if count >= _MANY_READS:
        return "Keep the values on the device, and read them once a step: fewer .item() and .cpu() calls."
    return "Keep the value on the device, and call .item() or .cpu() only every few steps."


CAUSE = DeviceSync()
