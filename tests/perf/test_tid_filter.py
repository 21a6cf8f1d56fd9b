"""Picking a job's records out of a CPU's, against doing it one by one."""

from array import array

from hypothesis import example, given
from hypothesis import strategies as st

from profiler_daemon.collectors.perf.tid_filter import TidFilter, select

DEAD = 2**32 - 1  # What the kernel writes for a task that has been reaped.
byte = st.sampled_from([0, 1, 2, 63])
tids = st.builds(lambda *parts: int.from_bytes(parts, "little"), byte, byte, byte) | st.integers(0, 2**22)


@given(st.sets(tids, max_size=40), st.lists(tids | st.just(DEAD)))
@example(set(range(0, 20 * 257, 257)), list(range(6000)))
@example(set(range(0, 100 * 257, 257)), list(range(6000)))
def test_the_mask_marks_members_and_no_others(members, others):
    seen = [*others, *members]
    assert list(TidFilter(members).mask(array("I", seen))) == [tid in members for tid in seen]


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 30)), max_size=12))
def test_the_marked_items_are_kept_in_order(runs):
    mask = b"".join(bytes([keep]) * length for keep, length in runs)
    kept = [index for index, keep in enumerate(mask) if keep]
    columns = select([array(code, range(len(mask))) for code in "Iq"], mask)
    assert [(column.typecode, list(column)) for column in columns] == [("I", kept), ("q", kept)]
