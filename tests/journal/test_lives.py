"""Real jobs and a real daemon, either of which may be killed."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from profiler_daemon.cgroups import find_mounts, locate
from profiler_daemon.daemon.journal.endings import ended_by
from profiler_daemon.daemon.journal.store import Store
from profiler_daemon.journal.stretch import Stretch
from support import OPTIONAL, OTHER_USER, SHARED, USER, as_user, cli, needs_root, needs_shared, wait_for
from support.daemons import Client, client_of, of_type
from support.lives import ask, job

STEPS = """\
import os, signal, sys, time, profiler_daemon
profiler_daemon.attach()
def poll_scheduler(): time.sleep(0.08)
def steps(count, work=lambda: time.sleep(0.01)):
    for _ in range(count):
        work()
        profiler_daemon.step()
"""


def ended(daemon, name):
    return wait_for(lambda: next((each["ended"] for each in ask(daemon, "jobs")["jobs"] if each["job"] == name), None))


def finding(report, cause):
    """A busy machine adds findings of its own, which may come first."""
    found = [each for each in report["findings"] if each["cause"] == cause]
    assert found, report["findings"]
    return found[0]


def test_a_new_daemon_names_the_slow_steps_their_function_and_the_end(daemon, folder, tmp_path):
    code = f"{STEPS}steps(100); steps(30, poll_scheduler); steps(100); time.sleep(1); print(flush=True); time.sleep(99)"
    with job(daemon, "-c", code, SLURM_JOB_ID="8812") as process:
        process.stdout.readline()
        wait_for(lambda: [each.get("step") for each in daemon.status()["jobs"]] == [230])
        process.kill()
    # A request would set a write going, so this looks at the file.
    store = Store(folder / f"state/journal/{os.geteuid()}.sqlite")
    wait_for(lambda: store.path.exists() and any(each.ended for each in store.ranks()))
    daemon.stop(signal.SIGKILL)
    daemon.start()
    found = ask(daemon, "report", "--job", "8812", "--html", tmp_path / "a.html")
    first, (run,) = finding(found, "blocking_call"), found["runs"]
    assert first["where"][0]["function"] == "poll_scheduler"
    assert set(range(100, 130)) <= set(first["steps"]) <= set(range(90, 140))
    assert run["ended"] | {"time": ""} == {"how": "signal", "status": 9, "step": 229, "time": ""}
    assert (run["last_stack"][0]["function"], run["phases_us"]["startup"] > 0) == ("<module>", True)
    assert "ended by signal 9" in cli("report", "--job", "8812", "--socket", daemon.socket).stdout


@pytest.mark.parametrize(("code", "status"), [("", 0), ("sys.exit(3)", 3), ("1 / 0", 1), ("os._exit(7)", 7)])
def test_an_exit_has_its_status_and_leaves_no_watcher(shared_daemon, code, status):
    with job(shared_daemon, "-c", f"{STEPS}steps(70); {code}", SLURM_JOB_ID=f"exit{status}") as process:
        process.wait()
    assert list(ended(shared_daemon, f"exit{status}").values())[:2] == ["exit", status]
    wait_for(lambda: not any(str(process.pid) in each.info["cmdline"] for each in psutil.process_iter(["cmdline"], [])))


def test_a_crash_has_its_line_and_a_job_that_hung_until_it_was_killed_has_its_verdict(shared_daemon):
    crash = f"{STEPS}def divide(): 1 / 0\nsteps(70); divide()"
    hang = f"{STEPS}def await_data(): time.sleep(99)\nsteps(70); signal.alarm(5); await_data()"
    with job(shared_daemon, "-c", crash, SLURM_JOB_ID="crash"), job(shared_daemon, "-c", hang, SLURM_JOB_ID="hang"):
        assert (ended(shared_daemon, "crash")["error"], ended(shared_daemon, "hang")["status"]) == (
            "ZeroDivisionError",
            14,
        )
    assert ask(shared_daemon, "report", "--job", "crash")["runs"][0]["last_stack"][0]["function"] == "divide"
    first = ask(shared_daemon, "report", "--job", "hang")["findings"][0]
    assert (first["cause"], first["where"][0]["function"]) == ("hang", "await_data")
    wall = ask(shared_daemon, "report", "--job", "hang", "--last", "2s")["runs"][0]["wall_us"]
    assert wall == {"after_last_step": pytest.approx(2e6)}


@pytest.mark.parametrize(
    ("status", "is_exiting", "kills", "how"),
    [(None, False, 0, "unknown"), (None, True, 1, "exit"), (None, False, 1, "out_of_memory"), (15, False, 1, "signal")],
)
def test_what_is_said_when_little_is_known(status, is_exiting, kills, how):
    assert ended_by(status, is_exiting, kills, 1).how == how


def test_an_end_that_no_daemon_saw_is_unknown(daemon):
    with job(daemon, "-c", f"{STEPS}steps(10**6)"):
        (listed,) = wait_for(lambda: [each for each in ask(daemon, "jobs")["jobs"] if each["steps"]])
        daemon.stop()
    daemon.start()
    assert (listed["ended"], ended(daemon, listed["job"])["how"]) == (None, "unknown")


@pytest.fixture
def small_cgroup():
    place = locate(Path("/proc/self/cgroup").read_bytes(), "memory", find_mounts(Path("/proc")))
    if not place or place.v2 or not os.access(place.lineage[0], os.W_OK):
        pytest.skip(f"{OPTIONAL}needs a writable cgroup v1 memory hierarchy")
    folder = place.lineage[0] / f"profiler-daemon-test-{os.getpid()}"
    folder.mkdir()
    for name, value in (("limit_in_bytes", "400M"), ("swappiness", "0")):
        (folder / f"memory.{name}").write_text(value)
    yield folder
    wait_for(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()


def test_a_leak_that_reaches_its_cgroups_limit_reads_out_of_memory(daemon, small_cgroup):
    def inside(command):
        return ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', small_cgroup, *command]

    # A leak must grow at a steady rate, so the clock paces these steps, and not the machine's load.
    pace = "time.sleep(max(start + 0.025 * len(kept) - time.monotonic(), 0))"
    code = f"{STEPS}kept, start = [], time.monotonic(); steps(10**6, lambda: (kept.append(b'x' * 2_000_000), {pace}))"
    with job(daemon, "-c", code, wrap=inside, SLURM_JOB_ID="leak") as process:
        assert process.wait() == -signal.SIGKILL
    assert ended(daemon, "leak")["how"] == "out_of_memory"
    first = finding(ask(daemon, "report", "--job", "leak"), "memory_growth")
    assert first["pid"] == process.pid
    assert first["bytes_per_step"] == pytest.approx(2e6, rel=0.1)


@needs_root
def test_users_see_only_their_own(daemon):
    with job(daemon, "-c", f"{STEPS}steps(10**6)", wrap=lambda words: as_user(USER, words), SLURM_JOB_ID="7"):
        wait_for(lambda: ask(daemon, "jobs")["jobs"])
        for uid, count in ((USER, 1), (OTHER_USER, 0)):
            assert len(of_type(client_of(uid, daemon.socket).ask("journal"), "rank")) == count
            assert len(of_type(client_of(uid, daemon.socket).ask("journal", job="7"), "rank")) == count
            assert len(of_type(client_of(uid, daemon.socket).ask("stacks", job="7"), "snapshot")) == count


@needs_root
@pytest.mark.system
def test_a_full_disk_loses_nothing_once_there_is_room(start_daemon, folder):
    (disk := folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
    try:
        daemon = start_daemon(f"state_dir: {disk}")
        with job(daemon, "-c", f"{STEPS}steps(10**6)", SLURM_JOB_ID="7"):
            wait_for(lambda: ask(daemon, "jobs")["jobs"])
            subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler"], capture_output=True)
            wait_for(lambda: "the journal waits in memory" in daemon.log)
            time.sleep(2)
            assert "may be missing" in " ".join(ask(daemon, "report", "--job", "7")["notes"])
            (heard,) = (each["step"] for each in daemon.status()["jobs"] if each.get("kind") == "attached")
            (disk / "filler").unlink()
        last = ended(daemon, "7")["step"]  # The watcher may know of a step that the killed job had yet to send.
        kept = [each["step"] for each in ask(daemon, "report", "--job", "7")["steps"]]
        assert kept == list(range(len(kept)))
        assert 0 < heard <= len(kept) <= last + 1
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.system
@pytest.mark.timeout(400)
def test_a_daemon_that_is_killed_100_times_leaves_all_but_its_last_seconds(daemon, folder):
    """Most kills come just after a request has set a write going. Some come after a life long enough to lose much."""
    chance, store, interrupted = random.Random(0), Store(folder / f"state/journal/{os.geteuid()}.sqlite"), 0
    with job(daemon, "-c", f"{STEPS}steps(10**9)"):
        wait_for(lambda: any(each["steps"] for each in ask(daemon, "jobs")["jobs"]))
        for turn in range(100):
            with Client(daemon.socket) as client:
                if is_long := turn % 25 == 0:
                    time.sleep(chance.uniform(6, 8))
                else:
                    wait_for(lambda: daemon.status()["jobs"])
                    client.send(type="journal")
                    time.sleep(chance.uniform(0, 0.02))
                daemon.stop(signal.SIGKILL)
            killed = time.time_ns()
            interrupted += store.path.with_suffix(".sqlite-journal").exists()
            (rank,) = store.ranks()
            stretch = Stretch(store.chunks([rank.key], 0)[0])
            assert stretch.rows and not stretch.damaged
            assert not is_long or killed - stretch.rows[-1].end < 5e9
            daemon.start()
    print(f"{interrupted} kills fell inside a write")


@pytest.mark.system
@needs_shared
def test_a_capture_shows_the_reported_leak(tmp_path, daemon):
    cli("run", "--steps", 40, "-o", tmp_path, "--", sys.executable, SHARED / "cases/slow.py", "leak")
    assert 3e6 < finding(ask(daemon, "report", tmp_path), "memory_growth")["bytes_per_step"] < 7e6
