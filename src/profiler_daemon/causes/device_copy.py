"""Compute waited for copies between the host and the device."""

import numpy as np

from profiler_daemon.analysis.device.activity import Activity
from profiler_daemon.analysis.device.stalls import Stall, Stalls
from profiler_daemon.analysis.device.timeline import HOST_COPIES
from profiler_daemon.analysis.op_times import Hits
from profiler_daemon.analysis.profile import BYTES, KIND
from profiler_daemon.analysis.steps import COPYING, Steps
from profiler_daemon.analysis.wording import bandwidth, counted_noun, duration, listed
from profiler_daemon.causes.cause import Inputs, Words
from profiler_daemon.causes.facts import Facts, sentence
from profiler_daemon.causes.stall_cause import StallCause
from profiler_daemon.formats.arrays import Floats
from profiler_daemon.formats.chrome.device_work import Work

_MEASURES = ("copies", "copy_us", "copy_bytes", "pageable_copy_us", "blocking_copy_us", "copy_to_host_us")
_MUCH = 0.25  # Of the copies' time.


class DeviceCopy(StallCause):
    name, title, colour = "device_copy", "Copies to and from the GPU", "#0f9bb5"
    kind, count = Stall.COPY, "copies"
    columns = {name: name for name in _MEASURES}

    def call_names(self, device: Activity, stalls: Stalls) -> list[str]:
        kinds = device.timeline.work.column(KIND)[stalls.copies].tolist()
        return [".cpu()" if kind == Work.COPY_TO_HOST else ".to(device)" for kind in kinds]

    def measure(self, steps: Steps, inputs: Inputs) -> None:
        if not (device := inputs.device):
            return
        work, stalls = device.timeline.work, device.stalls
        chosen = np.isin(work.column(KIND), HOST_COPIES)
        chosen[stalls.copies[(stalls.kinds == Stall.SYNC) & (stalls.copies >= 0)]] = False
        is_blocking = np.isin(np.arange(len(work)), stalls.copies[stalls.blocks])
        is_pageable = work.named(device.names, lambda name: "Pageable" in name)
        times = (work.durs * each for each in (is_pageable, is_blocking, work.column(KIND) == Work.COPY_TO_HOST))
        for name, values in zip(_MEASURES, (np.ones(len(work)), work.durs, work.column(BYTES), *times), strict=True):
            steps.measures[name] = device.host_steps.sums(device.timeline.launched_at[chosen], values[chosen])

    def claim_steps(self, steps: Steps, inputs: Inputs) -> Hits | None:
        """The copy that a sync is made of is too small to be a cause of its own."""
        steps.move(self.name, np.fmin(steps.part(COPYING), steps.measure("copy_us")), COPYING)
        steps.measures["exposed_copy_us"] = np.fmin(steps.measure("exposed_copy_us"), steps.measure("copy_us"))
        steps.move("device", steps.part(COPYING), COPYING)
        return super().claim_steps(steps, inputs)

    def idle_time(self, steps: Steps) -> Floats:
        return (steps.part(self.name) - steps.measure("exposed_copy_us")).clip(0)

    def describe(self, facts: Facts) -> Words:
        copies, time, size, pageable, blocking, to_host = map(facts.of, _MEASURES)
        ways = [way for way, its in (("to", time - to_host), ("from", to_host)) if its > _MUCH * time]
        speed = f", at {bandwidth(size / time * 1e6)}" if size > 0 and time > 0 else ""
        memory = f", and {pageable / time:.0%} of that was of pageable memory" if pageable > _MUCH * time else ""
        if blocking > _MUCH * time:
            advice = "Pin the host's tensors (pin_memory=True), and pass non_blocking=True."
        elif memory:
            advice = "Pin the host's tensors (pin_memory=True). A copy of pageable memory always holds the host up."
        else:
            advice = "Copy on a stream of its own while the GPU computes, or move less, as in a smaller type."
        return Words(
            f"Compute waited for {counted_noun(copies, 'copy', 'copies')} {listed(ways or ['to'])} the GPU",
            [
                f"Copying took {duration(time)} a step{speed}{memory}.",
                sentence("The costliest: {}.", listed([words for _, words in self.blamed(facts)])),
            ],
            advice,
        )


CAUSE = DeviceCopy()
