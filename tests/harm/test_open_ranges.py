"""A capture ends the ranges that are open when it stops, in whichever of the collector's generations they are."""

import gc

import pytest
import torch

from profiler_daemon.client.hook import session


@pytest.mark.parametrize("generation", [None, 0, 1, 2])
def test_an_open_range_is_ended(generation):
    before = session._collections()
    with torch.profiler.profile() as prof, torch.profiler.record_function("open"):
        if generation is not None:
            gc.collect(generation)
        session._end_open_ranges(before)
        torch.ones(1)
    times = {event.name: event.time_range for event in prof.events()}
    assert times["open"].end <= times["aten::ones"].start
