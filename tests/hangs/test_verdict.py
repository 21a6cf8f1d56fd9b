"""Verdicts on made-up snapshots."""

from profiler_daemon.hangs.model import Collectives, Group, Pending, Process, Snapshot, Thread
from profiler_daemon.hangs.verdict import judge
from profiler_daemon.places import Place
from profiler_daemon.units import MINUTE


def rank(number, reached, is_stopped=False, is_moving=False):
    """Its collectives after the seventh are under way."""
    thread = Thread(100 + number, (Place("train", "/home/me/train.py", 40),), "running", is_moving=is_moving)
    pending = [Pending("0", "all_reduce", each) for each in range(8, reached + 1)]
    collectives = Collectives({"0": Group("default_pg", [0, 1], reached)}, pending)
    process = Process(thread.tid, is_stopped=is_stopped, threads=[thread])
    return Snapshot([process], steps=9, idle=MINUTE, still=MINUTE, collectives=collectives, pid=thread.tid, rank=number)


def test_a_stopped_rank_is_named_while_its_peer_works_on_with_a_collective_queued():
    verdict = judge([rank(0, 8, is_moving=True), rank(1, 7, is_stopped=True)])
    assert (verdict.title, verdict.ranks) == ("Hung: rank 1 is stopped in train (train.py:40)", [1])
    assert verdict.evidence == ["Rank 0 waits for it in all_reduce (collective 8 of the default group)."]
