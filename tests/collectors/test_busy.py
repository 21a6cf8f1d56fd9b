"""Which processes count as the busiest, on a scripted host."""

import pytest

from profiler_daemon.collectors import busy, processes


@pytest.fixture
def step(monkeypatch):
    """Lets two seconds pass, in which each pid has that load and ends asleep. Returns the two busiest."""
    finder, used, now = busy.BusyFinder(), {}, [0.0]

    def step(loads):
        now[0] += 2
        used.update({pid: used.get(pid, 0) + 2 * load for pid, load in loads.items()})
        with monkeypatch.context() as patch:
            patch.setattr(busy.os, "listdir", lambda _: list(map(str, used)))
            patch.setattr(busy.os, "getpid", lambda: 0)
            patch.setattr(busy.time, "clock_gettime", lambda clock: used[~(clock >> 3)])
            patch.setattr(processes, "read", lambda _: b"%f 0" % now[0])
            patch.setattr(processes, "stat_fields", lambda _: [b"S", *[b"0"] * 19])
            patch.setattr(processes, "identify", lambda pid: processes.Process(pid, 0, 0))
            patch.setattr(processes, "unchanged", lambda chosen: chosen)
            finder.step()
            return [each.pid for each in finder.busiest(2)]

    return step


def test_equal_workers_do_not_take_turns_but_a_far_busier_one_gets_in(step):
    step({1: 0.31, 2: 0.3, 3: 0.29})
    assert step({1: 0.31, 2: 0.3, 3: 0.29}) == [1, 2]
    assert step({1: 0.3, 2: 0.31, 3: 0.4}) == [2, 1]
    assert step({1: 0.3, 2: 0.31, 3: 0.9}) == [3, 2]


def test_a_worker_that_is_asleep_at_each_look_is_found_among_hundreds(step):
    loads = dict.fromkeys(range(1, 500), 0.0) | {77: 0.5}
    assert [step(loads) for _ in range(6)][-1] == [77]
