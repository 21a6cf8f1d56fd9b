"""Flight Recorder dumps, real and made up."""

import json
import os
import pickle
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_daemon.errors import ProfilerError
from profiler_daemon.hangs.collectives import find_waits
from profiler_daemon.hangs.model import Collectives, Group, Pending
from profiler_daemon.reports import text
from profiler_daemon.reports.reading import make_report
from support import SHARED, cli, needs_shared


def dump(folder, rank, calls, groups=None):
    """Each call is a group, a name, a number, and whether it has ended."""
    groups = groups or {"0": [0, 1, 2, 3]}
    config = {name: {"name": name, "desc": "", "ranks": str(ranks)} for name, ranks in groups.items() if rank in ranks}
    entries = [
        {
            "process_group": (group, ""),
            "profiling_name": f"nccl:{name}",
            "collective_seq_id": number,
            "state": "completed" if has_ended else "scheduled",
            "retired": has_ended,
        }
        for group, name, number, has_ended in calls
    ]
    (folder / f"trace_{rank}").write_bytes(pickle.dumps({"pg_config": config, "entries": entries}, 2))


def all_wait(folder):
    for rank in range(4):
        dump(folder, rank, [("0", "all_reduce", 7, False)])


@needs_shared
@pytest.mark.parametrize("name", ["gpu_error_2nd", "lock_gil_1st"])
def test_real_dumps_name_the_planted_ranks(name, tmp_path):
    done = cli("report", SHARED / "traces/flight_recorder" / name, "--json", "--html", tmp_path / "a.html")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (finding["cause"], finding["ranks"], "all_to_all" in finding["message"]) == ("hang", [9, 14], True)


def test_a_wait_is_followed_across_groups(tmp_path):
    groups = {"0": [0, 1, 2], "1": [2, 3]}
    for rank in (0, 1):
        dump(tmp_path, rank, [("0", "all_reduce", 5, False)], groups)
    dump(tmp_path, 2, [("0", "all_reduce", 4, True), ("1", "all_gather", 9, False)], groups)
    dump(tmp_path, 3, [("1", "all_gather", 8, True)], groups)
    (finding,) = make_report([tmp_path]).findings
    assert finding.details["ranks"] == [3]
    assert "Rank 2 waits for it in all_gather" in finding.message


def test_the_rank_that_called_another_collective_is_named(tmp_path):
    all_wait(tmp_path)
    dump(tmp_path, 1, [("0", "broadcast", 7, False)])
    (finding,) = make_report([tmp_path]).findings
    assert (finding.details["ranks"], "different collectives" in finding.title) == ([1], True)


def test_nobody_is_blamed_if_all_have_called_it_and_nothing_if_all_have_ended(tmp_path):
    all_wait(tmp_path)
    assert make_report([tmp_path]).findings[0].details["ranks"] == []
    for rank in range(4):
        dump(tmp_path, rank, [("0", "all_reduce", 7, True)])
    assert make_report([tmp_path]).findings == []


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("harm", ["missing", "cut", "empty", "class"])
def test_a_bad_dump_gets_a_note_and_runs_no_code(tmp_path, harm):
    all_wait(tmp_path)
    path, data = tmp_path / "trace_2", (tmp_path / "trace_2").read_bytes()
    path.unlink()
    if harm != "missing":
        path.write_bytes({"cut": data[:60], "empty": b"", "class": pickle.dumps(MakesAFolder(tmp_path / "made"))}[harm])
    report = make_report([tmp_path])
    assert report.findings[0].details["ranks"] == [2]
    assert any("no dump of rank 2" in note for note in report.notes)
    assert ["trace_2" in each for each in report.unread] == [True] * (harm != "missing")
    assert not (tmp_path / "made").exists()


def test_damaged_bytes_give_a_report_or_a_reason(tmp_path):
    all_wait(tmp_path)
    data, chance, refused = (tmp_path / "trace_0").read_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[chance.randrange(2, len(data))] = chance.randrange(256)
        (tmp_path / "trace_0").write_bytes(damaged)
        try:
            text.render(make_report([tmp_path / "trace_0"]))
        except ProfilerError:
            refused += 1
    assert 0 < refused < 300


@given(st.lists(st.booleans(), min_size=2, max_size=40).filter(lambda late: 0 < sum(late) < len(late)))
def test_exactly_the_ranks_that_lag_are_the_cause(late):
    members = list(range(len(late)))
    ranks = {
        rank: Collectives({"0": Group("", members, 5 - is_late)}, [] if is_late else [Pending("0", "all_reduce", 5)])
        for rank, is_late in enumerate(late)
    }
    assert find_waits(ranks).causes == [rank for rank, is_late in enumerate(late) if is_late]
