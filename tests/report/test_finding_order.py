"""A fault that is slower by the step, but costs less in all, never comes first."""

from types import SimpleNamespace

import numpy as np

from profiler_daemon.reports.finding_order import ranked

RUN = SimpleNamespace(steps=SimpleNamespace(durs=np.full(25, 200.0), weights=np.ones(25), parts={}))


class Found:
    run, within, is_across_ranks, is_of_job = RUN, None, False, False

    def __init__(self, extra_us, steps):
        self.extra_us, self.total_us = extra_us, extra_us * steps


def test_it_is_a_note_unless_it_cost_much_of_the_run():
    steady, burst, stretch, small = Found(94, 25), Found(300, 1), Found(117, 8), Found(20, 25)
    assert ranked([small, burst, stretch, steady]) == ([steady, stretch, small], [burst])
