import json
import os
import re
import shutil
import statistics
from functools import partial

from hypothesis import given
from hypothesis import strategies as st

from profiler_daemon.collectors.processes import Process
from profiler_daemon.config.schema import Rule, When
from profiler_daemon.daemon.triggers.attached import Step
from profiler_daemon.daemon.triggers.rules import Rules
from profiler_daemon.daemon.triggers.store import Saved, Store
from support import COMMAND, OTHER_USER, ROOT, USER, as_user, cli, needs_perf, needs_root, run, wait_for
from support.daemons import Client, load, of_type, rows, spans
from support.jobs import BUSY, running
from support.merged import Trace
from support.training import TRAINER, assert_counted, await_jobs, training


def saved(daemon):
    return of_type(Client(daemon.socket).ask("captures"), "saved")


@needs_perf
def test_a_slow_step_fires_once_and_its_recording_holds_that_step(start_daemon, tmp_path):
    rule = "{name: slow-step, when: {step_slower_than: 50x}, save: {history: 2m, steps: 3}, cooldown: 10m}"
    daemon = start_daemon(f"triggers: [{rule}]")
    with training([*TRAINER, "attach"], PROFILER_DAEMON_SOCKET=daemon.socket, SLURM_JOB_ID=43) as job:
        wait_for(lambda: await_jobs(daemon, "attached")[0]["step"] > 10)
        slow = job.do("time.sleep(2)")
        (capture,) = wait_for(lambda: saved(daemon))
        later = job.do("time.sleep(2)")
        wait_for(lambda: await_jobs(daemon, "attached")[0]["step"] > later)
        assert daemon.status()["triggers"] == [{"name": "slow-step", "fired": 1, "has_data": True}]
    daemon.stop()
    daemon.start()
    assert f"step {slow} took" in " ".join(cli("captures", "list", "--socket", daemon.socket).stdout.split())
    recording, history, trace = cli(
        "captures", "get", capture["id"], "-o", tmp_path, "--socket", daemon.socket
    ).stdout.split()
    (step,) = [step for step in spans(load(recording), "step") if step["value"] == slow]
    assert step["end"] - step["start"] > 2e9 > step["on_cpu_us"] * 10_000
    assert (
        max(Trace(history).slices("Step"), key=lambda each: (each["args"]["step"] > 0, each["dur"]))["args"]["step"]
        == slow
    )
    assert_counted(Trace(trace), steps=3)
    for file in (history, trace):
        assert [each["job"] for each in json.loads(cli("report", "--json", file).stdout)["runs"]] == ["43"]


@given(st.lists(st.tuples(st.integers(1, 1000), st.booleans()), max_size=120), st.integers(1, 20))
def test_a_step_is_slow_against_the_median_of_the_unprofiled_ones_before_it(steps, batch):
    fired = []
    rules = Rules(lambda firing: fired.append(firing.step) or True)
    rules.configure([Rule(name="slow", when=When(step_slower_than=2.5), cooldown=0)])
    given = [Step(number, 0, duration, profiled) for number, (duration, profiled) in enumerate(steps)]
    for first in range(0, len(given), batch):
        rules.receive_steps(Process(1, 1, 1), given[first : first + batch])
    plain = [step for step in given if not step.was_profiled]
    medians = [statistics.median(step.end for step in plain[max(0, n - 51) : n]) for n in range(5, len(plain))]
    assert fired == [step.number for step, median in zip(plain[5:], medians, strict=True) if step.end > 2.5 * median]


def add(store, rule, size, quota):
    capture = Saved(rule=rule, why="", time=len(store.all()), host="", uid=None)
    with store.adding(capture, quota) as parts, open(parts / "history", "wb") as file:
        file.truncate(size)
    return capture.id


def test_a_capture_is_listed_before_those_that_it_evicts_are_removed(tmp_path, monkeypatch):
    store, listed, remove = Store(tmp_path), [], shutil.rmtree
    old, other = add(store, "a", 60, quota=100), add(store, "b", 60, quota=100)

    def spy(path, **options):
        listed.append((path.name, [each.id for each in store.all()]))
        remove(path, **options)

    monkeypatch.setattr(shutil, "rmtree", spy)
    new = add(store, "a", 60, quota=100)
    assert listed[0] == (old, [other, new])
    assert {path.name for path in store.folder.iterdir()} == {other, new}


def test_a_series_must_stay_past_its_threshold_and_the_quota_holds(start_daemon, folder, tmp_path):
    memory, name = "series: host_memory_total_bytes", "__import__('os').abort()"
    old = add(Store(folder / "state"), name, 10 << 20, quota=10 << 20)
    daemon = start_daemon(f"""
collectors: {{host: {{interval: 20ms}}}}
triggers:
  - {{name: "{name}", when: {{{memory}, above: 1MB, for: 300ms}}, save: {{history: 1m}}, cooldown: 1h, quota: 10MB}}
  - {{name: never, when: {{{memory}, below: 1MB}}}}
  - {{name: not yet, when: {{{memory}, above: 1MB, for: 1h}}}}
  - {{name: misspelt, when: {{series: host_memroy_total_bytes, above: 0}}}}
  - {{name: too large, when: {{{memory}, above: 1MB}}, save: {{history: 1m}}, cooldown: 0s, quota: 16KB}}
""")
    wait_for(lambda: f"removed the capture {old}" in daemon.log)
    (new,) = [each for each in saved(daemon) if each["rule"] == name]
    assert float(re.match(r"host_memory_total_bytes was above 1,048,576 for (\S+) s", new["why"])[1]) >= 0.3
    cli("captures", "get", new["id"], "-o", tmp_path, "--socket", daemon.socket)
    assert rows(load(tmp_path / f"{new['id']}.msgpack"), "host_memory_total_bytes")

    wait_for(lambda: "too large fired, and saved nothing: it is larger than the rule's quota" in daemon.log)
    assert sum(each["bytes"] for each in saved(daemon) if each["rule"] != name) <= 16 << 10
    rules = daemon.status()["triggers"]
    assert [rule["fired"] for rule in rules[:4]] == [1, 0, 0, 0]
    assert [rule["has_data"] for rule in rules] == [True, True, True, False, True]
    assert rules[3]["did_you_mean"] == "host_memory_total_bytes"


@needs_root
def test_a_counters_rate_fires_for_its_process_and_only_its_owner_gets_it(start_daemon, folder):
    daemon = start_daemon(
        "triggers: [{name: hot, when: {series: process_cpu_seconds, above: 10%}}]\nhistory: {processes: 0}"
    )

    def captures(uid, *words, **options):
        return run(as_user(uid, [*COMMAND, "captures", "--socket", daemon.socket, *words]), **options)

    with running(BUSY, partial(as_user, USER)) as job, Client(daemon.socket) as client:
        client.subscribe(pid=job.pid, per_op=False)
        (capture,) = wait_for(lambda: [each for each in saved(daemon) if each["pid"] == job.pid])
    assert [each["id"] for each in json.loads(captures(USER, "list", "--json").stdout)["captures"]] == [capture["id"]]
    assert json.loads(captures(OTHER_USER, "list", "--json").stdout) == {"captures": []}
    assert "you have no capture" in captures(OTHER_USER, "get", capture["id"], "-o", folder, check=False).stderr
    recording = captures(USER, "get", capture["id"], "-o", folder / "mine").stdout.split()[0]
    assert {task["key"] for task in of_type(load(recording), "task")} == {job.pid}


def test_a_capture_of_version_1_still_opens(start_daemon, folder, tmp_path):
    shutil.copytree(ROOT / "tests/project/formats/captures-v1", folder / "state/captures")
    (about,) = folder.glob("state/captures/*/capture.json")
    about.write_text(about.read_text().replace('"uid": 0', f'"uid": {os.geteuid()}'))
    daemon = start_daemon()
    (capture,) = saved(daemon)
    recording, _, trace = cli(
        "captures", "get", capture["id"], "-o", tmp_path, "--socket", daemon.socket
    ).stdout.split()
    assert capture["step"] in [step["value"] for step in spans(load(recording), "step")]
    assert_counted(Trace(trace), steps=1)
