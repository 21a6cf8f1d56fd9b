"""An unprivileged user's jobs under the shipped unit. The machine has its own network, and so its own Kineto socket."""

import contextlib
import json
import sys

from support import OTHER_USER, USER, needs_perf, wait_for
from support.booted import UNIT, Booted, needs_systemd
from support.merged import Trace
from support.training import TRAINER, assert_counted, training

pytestmark = [*needs_systemd, needs_perf]


def test_attached_and_stock_jobs_and_a_rule():
    with Booted() as machine, contextlib.ExitStack() as stack:
        machine.cli("service", "install")
        rule = "{name: slow, when: {step_slower_than: 50x}, save: {steps: 2}}"
        machine.write("/etc/profiler-daemon/config.yaml", f"triggers: [{rule}]")
        machine.write("/run/kineto.conf", "ON_DEMAND_CONFIG_UPDATE_INTERVAL_SECS=1\n")
        machine.systemctl("start", UNIT)
        stock = {"KINETO_USE_DAEMON": 1, "KINETO_CONFIG": "/run/kineto.conf"}
        stack.enter_context(training(machine.wrap(TRAINER, USER, stock)))
        attached = stack.enter_context(training(machine.wrap([*TRAINER, "attach"], USER)))

        def as_json(*words):
            return json.loads(machine.cli(*words, "--json", user=USER).stdout)

        wait_for(lambda: len(as_json("status")["jobs"]) == 2)
        targets = as_json("trace", "--all", "--duration", "200ms", "-o", "/tmp/out")["targets"]
        assert sorted(target["kind"] for target in targets) == ["attached", "stock"]
        for target in targets:
            assert_counted(Trace(machine.path(target["file"])))

        attached.do("time.sleep(2)")
        (capture,) = wait_for(lambda: as_json("captures", "list")["captures"])
        trace = machine.cli("captures", "get", capture["id"], "-o", "/tmp/out", user=USER).stdout.split()[-1]
        assert_counted(Trace(machine.path(trace)), steps=2)


def test_two_users_see_only_their_own_jobs_and_ends_are_known_after_a_kill():
    code = "import os, time, profiler_daemon as p; p.attach()\nfor _ in range(80): time.sleep(0.02); p.step()\n"
    with Booted() as machine:
        machine.cli("service", "install")
        machine.systemctl("start", UNIT)
        for user, ending in ((USER, "exit(3)"), (OTHER_USER, "os.kill(os.getpid(), 9)")):
            machine.run([sys.executable, "-c", code + ending], user=user, env={"SLURM_JOB_ID": user}, check=False)

        def ends(user):
            listed = json.loads(machine.cli("jobs", "--json", user=user).stdout)["jobs"]
            return [(each["job"], each["ended"] and each["ended"].get("status")) for each in listed]

        wait_for(lambda: ends(OTHER_USER) == [(str(OTHER_USER), 9)])
        machine.systemctl("kill", "--signal=KILL", UNIT)
        wait_for(lambda: machine.cli("jobs", check=False).returncode == 0)
        assert (ends(USER), len(ends(0))) == ([(str(USER), 3)], 2)
        assert "Sleeping" in machine.cli("report", "--job", USER, user=USER).stdout
        assert "holds no job" in machine.cli("report", "--job", USER, user=OTHER_USER, check=False).stderr
