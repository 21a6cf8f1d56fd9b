"""What is said beside a straggler, and in which order."""

import numpy as np

from profiler_daemon.analysis.profile import Identity
from profiler_daemon.analysis.run import Run
from profiler_daemon.analysis.steps import Steps
from profiler_daemon.reports.finding_order import ranked
from profiler_daemon.reports.findings import find_all
from profiler_daemon.reports.reading import make_report
from support.replay import made_up_step, replay

NUMBERS = np.arange(1, 31)
SLOW = (NUMBERS > 10) & (NUMBERS <= 20)


def findings_of(*delays, stall=0):
    """Each rank computes for 20 ms, has its delays by part, and waits for the latest. All also wait for `stall`."""
    runs, latest = [], np.max([sum(each.values(), 0.0 * NUMBERS) for each in delays], axis=0)
    for rank, own in enumerate(delays):
        parts = {name: each * np.ones(30) for name, each in own.items()}
        parts |= {"on_cpu": np.full(30, 20_000.0), "collective": 1000 + stall + latest - sum(parts.values())}
        durs = sum(parts.values())
        runs.append(
            Run(f"rank{rank}", Steps(NUMBERS, np.cumsum(durs) - durs, durs, parts), identity=Identity(rank=rank))
        )
    return ranked(find_all(runs, [runs]))[0]


def named(findings):
    return [(each.cause, each.rank) for each in findings]


def test_the_cause_is_said_once_and_right_after_its_straggler():
    findings = findings_of({}, {"disk_io": 20_000 * SLOW, "python_gc": 15_000 * SLOW}, {})
    assert named(findings) == [("straggler", 1), ("disk_io", 1), ("python_gc", 1)]
    assert "disk" not in findings[0].message


def test_what_a_rank_did_while_it_waited_anyway_comes_last():
    findings = findings_of({"cpu_contention": 25_000}, {"disk_io": 40_000})
    assert named(findings) == [("straggler", 1), ("disk_io", 1), ("cpu_contention", 0)]


def test_a_cause_that_strikes_in_a_third_of_the_steps_is_not_said_again_for_all():
    findings = findings_of({}, {"cpu_throttling": 3000 + 40_000 * (NUMBERS % 3 == 0)})
    assert named(findings) == [("straggler", 1), ("cpu_throttling", 1)]


def test_a_like_wait_of_all_ranks_among_a_stragglers_steps_is_no_finding_and_any_other_is():
    delays = ({}, {"cpu_throttling": 40_000 * (SLOW & (NUMBERS != 15))})
    assert len(findings_of(*delays, stall=40_000 * (NUMBERS == 15))) == 2
    for stall in (40_000 * (NUMBERS == 25), 400_000 * (NUMBERS == 15)):
        assert ("unexplained", 0) in named(findings_of(*delays, stall=stall))


def test_a_rank_that_is_a_little_late_is_named_only_with_a_cause_that_healthy_ranks_lack():
    assert named(findings_of({}, {"python_gc": 3500 * SLOW})) == [("straggler", 1), ("python_gc", 1)]
    assert findings_of({}, {"cpu_contention": 3500 * SLOW}) == []


def test_stalls_in_a_row_are_each_waited_for_in_the_next_step(tmp_path):
    replay(tmp_path, made_up_step(), 3, stall=lambda rank, number: 200_000 * (rank == 1 and 5 <= number <= 7))
    findings = [each for each in make_report([tmp_path]).findings if not each.within]
    assert [(each.cause, each.steps) for each in findings] == [("straggler", [5, 6, 7])]
