"""Steps that become one row, and steps that cannot be."""

import math
from array import array

import pytest

from profiler_daemon import packing
from profiler_daemon.journal.chunks import Batch, Recent
from profiler_daemon.journal.stretch import Row, Stretch
from profiler_daemon.units import HOUR, MINUTE, SECOND, long_duration


def test_steps_that_lack_a_figure_are_taken_to_be_like_those_that_have_it():
    two, three = (
        Row(0, 1, 2, 0, 20, 20, [4, 4, math.nan, math.nan]),
        Row(2, 4, 3, 20, 50, 30, [9, math.nan, 9, math.nan]),
    )
    two.absorb(three)
    assert two.sums == pytest.approx([13, 10, 15, math.nan], nan_ok=True)
    assert (two.first, two.last, two.count, two.start, two.end, two.dur) == (0, 4, 5, 0, 50, 50)


def chunk(number, start, end):
    columns = (array(kind, [value]).tobytes() for kind, value in zip("qqd", (start, end, number), strict=True))
    return packing.pack(Recent(0, [Batch(*columns, {})]))


@pytest.mark.parametrize("step", [(math.inf, 10, 20), (-1, 10, 20), (1, 20, 10), (1, 10, (1 << 63) - 1)])
def test_a_chunk_with_an_impossible_step_is_left_out_and_counted(step):
    stretch = Stretch([chunk(0, 0, 10), chunk(*step)])
    assert ([row.first for row in stretch.rows], stretch.damaged) == ([0], 1)


def test_how_long_a_job_lasted_has_at_most_two_units():
    lengths = (4 * SECOND, 61 * SECOND, 9 * HOUR + 12 * MINUTE + SECOND, 50 * HOUR)
    assert list(map(long_duration, lengths)) == ["4 s", "1 min 1 s", "9 h 12 min", "2 d 2 h"]
