"""Collectives ran on the device with no compute beside them. Their time stays in the part `collective`."""

from profiler_daemon.analysis.steps import Steps
from profiler_daemon.analysis.wording import duration
from profiler_daemon.causes.cause import Cause, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.formats.arrays import Floats

_WELL_HIDDEN = 0.5


class Communication(Cause):
    name, title, colour = "communication", "Communication", "#4c6ef5"
    steady_share = steady_share_on_device = 0.12
    is_part, is_device_busy = False, True
    held_in = ("collective",)

    def time(self, steps: Steps) -> Floats | None:
        return steps.parts.get("collective") if steps.has_kernels else None

    def describe(self, facts: Facts) -> Words:
        device = facts.run.device
        whole, exposed = facts.of("collective_kernels_us"), facts.of("exposed_collective_us")
        if exposed < facts.extra / 2:
            advice = "Use the nccl backend for tensors on the GPU, or make these collectives less often."
            return Words("The GPU waited for collectives on the CPU", [], advice)
        hidden = max(1 - exposed / whole, 0)
        evidence = [f"They ran for {duration(whole)} a step, and compute hid {hidden:.0%} of that."]
        if device and (kernel := next((each for each in device.kernels if each.collective), None)):
            evidence.append(f"The longest is {kernel.name.partition('(')[0]}.")
        if (peers := facts.run.peers) is None:
            evidence.append("That includes any wait for a late rank, which a report on all ranks would show.")
        if peers and (longer := peers.most_kernel_us - facts.of("kernel_us")) >= facts.extra / 2:
            evidence.append(f"Much of it is a wait for ranks whose kernels take up to {duration(longer)} longer.")
            stages = "Balance the work, as by moving layers off a pipeline's longest stage."
            advice = stages if peers.has_stages else "Check that those ranks have no more work, and no slower GPUs."
        elif peers and facts.case.is_steady and peers.least_exposed_us <= facts.extra / 2:
            least = duration(peers.least_exposed_us)
            evidence.append(f"The last rank to join them spends only {least} there, so the rest is a wait for it.")
            advice = "Even out what the ranks do before each collective, and check that they begin a step together."
        elif not facts.case.is_steady:
            advice = "Look for a late rank, or for other traffic on the network in those steps."
        elif hidden >= _WELL_HIDDEN:
            advice = "Send less: accumulate gradients under no_sync(), reduce in bf16, or check the interconnect."
        else:
            advice = "Overlap them with compute (DDP's buckets, FSDP's prefetch, async_op=True), or send less often."
        return Words("Collectives that no compute hides", evidence, advice)


CAUSE = Communication()
