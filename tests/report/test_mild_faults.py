"""A report that would have no finding looks again, with half the limits."""

import pytest

from support.scenes import RANGE, Play, found

SLOW = range(11, 21)


def collecting(length, steps=SLOW, runnable=lambda number: 0):
    play = Play()
    for number in play.steps(30):
        play.op("aten::mm", 25_000, runnable=runnable(number))
        if number in steps:
            play.pauses.append((play.op("tidying", length, cat=RANGE), play.now))
    return play


@pytest.mark.parametrize("steps", [SLOW, range(1, 31)])
def test_a_cause_that_adds_an_eighth_is_found_and_one_that_adds_a_twelfth_is_not(tmp_path, steps):
    assert found(collecting(3000, steps).report(tmp_path)) == [("python_gc", steps[0], steps[-1], 3)]
    assert found(collecting(2000, steps).report(tmp_path)) == []


def test_two_steps_are_too_few(tmp_path):
    assert found(collecting(15_000, [5, 9]).report(tmp_path)) == []
    assert found(collecting(10_000, [5, 9, 13]).report(tmp_path)) == [("python_gc", 5, 13, 10)]


def test_it_is_not_listed_beside_a_large_one(tmp_path):
    play = collecting(3000, runnable=lambda number: 30_000 * (number > 22))
    assert found(play.report(tmp_path)) == [("cpu_contention", 23, 30, 30)]


def test_what_healthy_jobs_have_a_little_of_keeps_its_limit(tmp_path):
    assert found(collecting(0, [], lambda number: 4000 * (number in SLOW)).report(tmp_path)) == []
    play = Play()
    for _ in play.steps(30):
        play.batch(4000, worker_computes=True)
        play.op("aten::mm", 25_000)
    assert found(play.report(tmp_path)) == []
