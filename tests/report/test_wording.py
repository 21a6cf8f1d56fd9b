"""Which words a finding gets, on made-up runs."""

from types import SimpleNamespace

import pytest

from profiler_daemon.analysis.native import Leaf
from profiler_daemon.records import STACK_STATES
from profiler_daemon.reports.lines import other_lines
from profiler_daemon.stacks.batch import Batch
from profiler_daemon.stacks.process import Sample
from support.recordings import BLOCKED, PID
from support.scenes import START, Play

FILE = "/home/me/train.py"


@pytest.mark.parametrize(
    ("slow_in_post", "place"),
    [
        (4, "in post (train.py:21) (50%) and poll (train.py:30) (50%)"),
        (7, "in post (train.py:21), called from train (train.py:64)"),
    ],
)
def test_two_places_are_named_unless_one_has_most_of_the_time(tmp_path, slow_in_post, place):
    play, waits = Play(), []
    for number in play.steps(30):
        play.op("aten::mm", 19_998)
        if 10 <= number < 18:
            frame = ("post", FILE, 21) if number - 10 < slow_in_post else ("poll", FILE, 30)
            waits.append((play.now, Sample((frame, ("train", FILE, 64)), STACK_STATES.index("socket"), False)))
            play.state(BLOCKED, play.now, play.now + 40_000)
            play.now += 40_000
    recording, batch, working = play.recording(), Batch(2_000_000), Sample((("train", FILE, 40),), 0, True)
    for ts in range(START + 1000, play.now, 2000):
        sample = next((each for start, each in waits if start <= ts < start + 40_000), working)
        batch.add((PID, PID), sample, recording.time(ts))
    recording.records.append(batch.record(0, {}) | {"pid": PID})
    title = play.report(tmp_path, recording).findings[0].title
    assert title in (f"Waiting on a socket {place}", f"Waiting on a socket {_swapped(place)}")


def _swapped(place):
    """Equal shares may come in either order."""
    return "in " + " and ".join(reversed(place.removeprefix("in ").split(" and ")))


@pytest.mark.parametrize(
    ("function", "library", "title"),
    [
        ("sgemm", "libmkl.so", "sgemm (libmkl.so)"),
        ("", "libmkl.so", "libmkl.so"),
        ("", "libgomp.so.1", "OpenMP's spinning (libgomp.so.1)"),
    ],
)
def test_native_code_is_named_by_its_function_where_that_is_known(function, library, title):
    assert Leaf(library=library, function=function, share=1).title == title


@pytest.mark.parametrize(("total_us", "is_shown"), [(40_000, False), (40_560, True)])
def test_a_tiny_remainder_is_shown_only_if_the_lines_would_not_add_up_without_it(total_us, is_shown):
    """120 µs is 0.3% of either. Without it, 40.56 ms would read as 40 and not as 41."""
    finding = SimpleNamespace(
        cause="python_gc", usual_us=10_000, step_us=10_000 + total_us, remainder_us=120, other_us={}
    )
    assert list(other_lines(finding)) == [("+120 us", "unexplained")] * is_shown
