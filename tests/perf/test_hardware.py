"""Hardware counters on an emulated PMU, through a real daemon. The machine boots once.

Its clock moves one nanosecond for each instruction, which gives a truth that no counter of ours took part in.
"""

import pytest
from perf.harness import assert_planted, gaps_over, growth, unavailable

from support import arm_machine, needs_program
from support.daemons import of_type, rows

pytestmark = [
    pytest.mark.system,
    needs_program("qemu-system-aarch64", "qemu-system-arm"),
    needs_program("cpio", "cpio"),
    pytest.mark.skipif(not arm_machine.has_packages(), reason="needs the apt sources of Debian 12"),
    pytest.mark.timeout(900),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return arm_machine.boot(tmp_path_factory.mktemp("arm"))


def counted(result, name="instructions:u"):
    return growth(result["records"], name, result["spans"][0]["tid"])


def rates(result, span, name):
    found = rows(result["records"], name, kind="rate", accuracy="sampled")
    return [value for time, key, value in found if key == span["tid"] and span["start"] < time < span["end"]]


def test_counts_are_linear_in_the_work(results):
    short, long = results["short"], results["long"]
    assert counted(long) == pytest.approx(long["spans"][0]["cpu"], rel=0.02)
    assert counted(long) == pytest.approx(4 * counted(short), rel=0.02)
    assert counted(short, "cycles") == pytest.approx(counted(short, "instructions"), rel=0.01)


def test_the_modes_add_up(results):
    user, kernel, both = (counted(results["short"], f"instructions{mode}") for mode in (":u", ":k", ""))
    assert 0 < kernel < user / 10
    assert user + kernel == pytest.approx(both, rel=1e-4)


def test_an_event_that_the_pmu_lacks_has_a_reason(results):
    records = results["short"]["records"]
    assert "this machine cannot count it" in unavailable(records)["cache-misses"]
    assert rows(records, "cache-misses") == []


def test_twelve_events_on_six_counters_are_scaled_to_the_truth(results):
    scaled = [counted(results["multiplexed"], name) for name in results["many"]]
    assert scaled == pytest.approx([counted(results["long"])] * 12, rel=0.01)
    assert not all(count.is_integer() for count in scaled)  # They were scaled.


def test_each_thread_is_sampled_on_its_own_cpu_time(results):
    result = results["sampled"]
    main, born_later, _ = result["spans"]
    assert len(rates(result, main, "cycles")) == pytest.approx(main["cpu"] / 1e6, abs=2)
    assert len(rates(result, born_later, "cycles")) > born_later["cpu"] / 2e6
    for span in (main, born_later):
        for name in ("cycles", "instructions:u"):
            found = rates(result, span, name)
            assert sum(found) / len(found) == pytest.approx(1, rel=0.03)
    [gap] = of_type(result["records"], "gap")
    assert (gap["key"], gap["series"]) == (born_later["tid"], ["instructions:u", "cycles"])


def test_stamps_cross_the_rings_of_a_weakly_ordered_machine(results):
    assert_planted(results["sampled"]["records"], results["sampled"]["spans"][2], 500)


def test_multiplexed_samples_give_the_true_total(results):
    result = results["sampled multiplexed"]
    [span] = result["spans"]
    for name in results["many"]:
        found = rates(result, span, name)
        assert 5 < len(found) < 1.2 * span["cpu"] / 2e6  # It had half of the time. A busy host costs the guest ticks.
        assert sum(found) / len(found) * span["cpu"] == pytest.approx(counted(results["long"]), rel=0.03)


def test_the_host_counts_the_job_and_a_little_more(results):
    assert 1 <= growth(results["host"]["records"], "instructions:u", 0) / counted(results["long"]) < 1.2


@pytest.mark.parametrize("case", ["starved", "starved sampled"])
def test_an_event_that_gets_no_counter_is_absent_with_a_reason(results, case):
    records, [span] = results[case]["records"], results[case]["spans"]
    assert [row for row in rows(records, "instructions:u") if row[1] == span["tid"] and row[0] > span["end"]] == []
    assert ["no hardware counter" in gap["reason"] for gap in gaps_over(records, span, "instructions:u")] == [True]
