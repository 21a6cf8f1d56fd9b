"""One op took longer, with as many calls and as large inputs, while the others kept their pace."""

import numpy as np

from profiler_daemon.analysis.code import Site
from profiler_daemon.analysis.op_times import Hits, OpTimes
from profiler_daemon.analysis.steps import Steps, excess
from profiler_daemon.analysis.tally import Tally
from profiler_daemon.analysis.traced import Traced
from profiler_daemon.analysis.wording import listed
from profiler_daemon.causes.cause import Cause, Inputs, Words
from profiler_daemon.causes.facts import Facts
from profiler_daemon.causes.op_faults import GROWN, MAX_FAULT_US

_LEAST_RATIO = 2  # Of its usual time, at the pace of the other ops in that step.
_LEAST_SHARE = 0.1  # Of a usual step.
_FEWEST_STEPS = 3  # A machine can hold any op up once.


class SlowerOp(Cause):
    name, title, colour = "slower_op", "A slower op", "#7048e8"
    is_on_cpu = True

    def claim_steps(self, steps: Steps, inputs: Inputs) -> Hits | None:
        if not (ops := inputs.ops) or inputs.device or not ops.running.size:
            return None
        usual, running = inputs.usual, ops.running
        typical = np.median(running[usual], axis=0)
        pace = (running.sum(axis=1)[:, None] - running) / np.maximum(typical.sum() - typical, 1e-9)
        extra, more_faults = running - typical * pace.clip(1), ops.faults - np.median(ops.faults[usual], axis=0)
        is_slower = (running >= _LEAST_RATIO * typical * pace.clip(1)) & (typical > 0) & (ops.growth(usual) < GROWN)
        is_slower &= (extra >= _LEAST_SHARE * np.median(steps.durs[usual])) & (more_faults * MAX_FAULT_US < extra / 2)
        is_slower &= is_slower.sum(axis=0) >= _FEWEST_STEPS
        # Without the thread's states a wait would pass for it, and so would spinning for a thread that waits.
        is_clear = ~(excess(steps.measure("pool_waits_us"), usual) > (extra * is_slower).sum(axis=1) / 4)
        # Ops that wake from many sleeps, as for the GIL, find their caches cold.
        is_clear &= excess(steps.part("blocked"), usual) < (extra * is_slower).sum(axis=1)
        amounts = extra * is_slower * is_clear[:, None]
        steps.move(self.name, np.minimum(amounts.sum(axis=1), excess(steps.part("on_cpu"), usual)), "on_cpu")
        hits = ops.matrix_hits(amounts)
        if inputs.traced and len(hits.rows) and (places := _sites(inputs.traced, ops, hits)):
            inputs.places = {**inputs.places, self.name: places}
        return hits

    def places(self, inputs: Inputs) -> Tally[Site] | None:
        """Of the slow calls alone, since other causes may have added time on the CPU elsewhere."""
        return inputs.places.get(self.name)

    def describe(self, facts: Facts) -> Words:
        has_shapes = facts.of("input_elements") > 0
        inputs = "with inputs of the same size" if has_shapes else "with as many calls"
        leaves = next((each.leaves for each in facts.run.native if each.op in facts.ops), [])
        return Words(
            f"{listed(facts.ops) or 'An op'} took longer, {inputs}",
            [
                "Other ops kept their pace." + " Record shapes to rule out larger inputs." * (not has_shapes),
                *(f"{each.share:.0%} of its time is in {each.title}." for each in leaves[:1]),
            ],
            "Check its inputs' values for denormals, which torch.set_flush_denormal(True) prevents.",
        )


def _sites(traced: Traced, ops: OpTimes, hits: Hits) -> Tally[Site] | None:
    if not traced.code.sites:
        return None
    rows, names = traced.steps.holding(ops.slices.starts), {ops.names[each] for each in hits.names.tolist()}
    is_hit = np.isin(rows, hits.rows) & ops.slices.named(traced.trace.names, names.__contains__)
    return Tally.of(traced.code.sites, rows[is_hit], traced.code.during(ops.slices[is_hit]), ops.own_running[is_hit])


CAUSE = SlowerOp()
