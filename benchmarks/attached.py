"""What being attached adds to a 20 ms step, by the wall clock, with no capture."""

import statistics

from benchmarks.daemons import daemon, trainer
from benchmarks.harness import Row, interleave, median_interval

ROUNDS, STEPS = 60, 25  # A round lasts as long as the hook waits between its reports.


def run():
    with daemon() as served, trainer("attach", PROFILER_DAEMON_SOCKET=served.socket) as ours, trainer() as plain:
        times = interleave(ROUNDS, ours=lambda: ours.steps(STEPS), plain=lambda: plain.steps(STEPS))
    slowdowns = sorted(100 * (ours / plain - 1) for ours, plain in zip(*times.values(), strict=True))
    low, high = median_interval(slowdowns)
    detail = f"95% interval {low:.2f}% to {high:.2f}%. A step takes {statistics.median(times['plain']) * 1e3:.2f} ms"
    yield Row("Attached: slowdown of a 20 ms step", slowdowns, 0.5, "%", detail)
