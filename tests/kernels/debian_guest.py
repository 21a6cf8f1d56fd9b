"""Runs as root in the emulated Debian machine, and leaves what it saw in /dev/results. The test judges it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgpack

from profiler_daemon.records import WAIT_REASONS

HERE, RESULTS, CGROUPS = Path(__file__).parent, Path("/dev/results"), Path("/sys/fs/cgroup")
SOCKET, STATE, TRACES = "/run/profiler-daemon/daemon.sock", "/run/state", "/run/traces"
COMMAND = [sys.executable, "-m", "profiler_daemon"]
JOB = [sys.executable, HERE / "guest_jobs.py"]
SERVICE, USER = 61500, 61501
NAPS = "import time\nprint(flush=True)\nwhile True: time.sleep(0.05)"
PATIENCE = 120  # Seconds of the guest's clock.


def as_user(uid, capabilities="-all"):
    sets = [f"--{name}={capabilities}" for name in ("inh-caps", "ambient-caps", "bounding-set")]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "--no-new-privs", *sets]


def in_pod(digit, **limits):
    """As containerd starts a container under the kubelet's systemd driver, with a cgroup namespace of its own."""
    uid = "_".join(digit * length for length in (8, 4, 4, 4, 12))
    slices = ["kubepods.slice", "kubepods-burstable.slice", f"kubepods-burstable-pod{uid}.slice"]
    folder = CGROUPS
    for name in (*slices, f"cri-containerd-{digit * 64}.scope"):
        (folder / "cgroup.subtree_control").write_text("+cpu +memory")
        (folder := folder / name).mkdir(exist_ok=True)
    for name, value in limits.items():
        (folder / name.replace("_", ".", 1)).write_text(value)
    variables = ["KUBERNETES_SERVICE_HOST=127.0.0.1", "NODE_NAME=node-1"]
    return ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', folder, "unshare", "--cgroup", "env", *variables]


def keep(name, value):
    (RESULTS / f"{name}.json").write_text(value if isinstance(value, str) else json.dumps(value))
    print(f"{time.monotonic():.1f} s: {name}")


def output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return value


def answers(kind, **request):
    """Root's own connection, which costs less than starting a command."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(PATIENCE)
        connection.connect(SOCKET)
        connection.sendall(msgpack.packb({"type": "hello", "version": 1}) + msgpack.packb({"type": kind, **request}))
        yield from msgpack.Unpacker(connection.makefile("rb", buffering=0))


def status():
    with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
        return list(answers("status"))[-1]


def record_until(name, pid, series, value=None, **request):
    """Keeps a subscription's records, up to the first sample of that series, or the first with that value."""

    def column(record, key, code):
        return memoryview(record[key]).cast(code) if isinstance(record[key], bytes) else [record[key]] * record["rows"]

    ids, deadline = set(), time.monotonic() + PATIENCE
    with open(RESULTS / f"{name}.recording", "wb") as file:
        for record in answers("subscribe", pid=pid, **request):
            file.write(msgpack.packb(record))
            assert record["type"] != "error" and time.monotonic() < deadline, record
            assert record["type"] != "unavailable" or record["name"] not in ("ebpf", "cgroup", "cgroup.cpu"), record
            if record["type"] == "series" and record["name"] == series:
                ids.add(record["id"])
            if record["type"] == "samples":
                samples = zip(
                    column(record, "series", "I"), column(record, "value", record.get("format", "d")), strict=True
                )
                if any(number in ids and value in (None, each) for number, each in samples):
                    break
    print(f"{time.monotonic():.1f} s: {name}")


def in_journal(pid):
    return next((each for each in answers("journal") if each["type"] == "rank" and each["pid"] == pid), {})


@contextlib.contextmanager
def service(name, wrap=()):
    serve = [*wrap, *as_user(SERVICE, "-all,+perfmon,+bpf"), *COMMAND, "serve", "--socket", SOCKET]
    with open(RESULTS / f"{name}.log", "w") as log:
        daemon = subprocess.Popen(serve, stderr=log, env=os.environ | {"STATE_DIRECTORY": STATE})
    wait_for(lambda: daemon.poll() is not None or status())
    keep(f"{name}_rights", [line.split() for line in Path(f"/proc/{daemon.pid}/status").read_text().splitlines()])
    yield
    daemon.terminate()
    assert daemon.wait() == 0


def attached(command, **environment):
    job = subprocess.Popen(command, env=os.environ | environment)
    wait_for(lambda: any(each["pid"] == job.pid and each.get("step") for each in status()["jobs"]))
    return job


def set_paranoid(level):
    Path("/proc/sys/kernel/perf_event_paranoid").write_text(str(level))


def prepare():
    for path in map(Path, (sys.prefix, sys.base_prefix, os.path.realpath(sys.executable))):
        for folder in (path.resolve(), *path.resolve().parents, *path.parents):  # Such as /root.
            if not folder.stat().st_mode & 0o001:
                folder.chmod(0o755)
    os.chmod("/tmp", 0o1777)
    for folder, uid in ((os.path.dirname(SOCKET), SERVICE), (STATE, SERVICE), (TRACES, USER)):
        os.mkdir(folder, 0o755)
        os.chown(folder, uid, uid)
    Path("/proc/sys/kernel/yama/ptrace_scope").write_text("1")
    paranoid = int(Path("/proc/sys/kernel/perf_event_paranoid").read_text())
    keep("machine", {"release": os.uname().release, "paranoid": paranoid})


def on_a_host():
    run = [*as_user(USER), *COMMAND, "run", "--skip=2", "--steps=10", "--no-report", "--quiet", "-o", TRACES, "--"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with service("host"):
        job = attached([*as_user(USER), *JOB, "steps"])
        keep("stacks", output(*as_user(USER), *COMMAND, "stacks", "--pid", str(job.pid), "--json"))
        job.kill()
        job.wait()
        training = subprocess.Popen([*run, *JOB, "train_twice"], **pipes)

        def train():
            assert training.stdout.readline() == "ready\n"
            print(file=training.stdin)
            return int(training.stdout.readline().removeprefix("trained"))

        pids = {3: train()}
        wait_for(lambda: list(Path(TRACES).glob("*.json")))
        set_paranoid(2)
        job = subprocess.Popen([*as_user(USER), sys.executable, "-Sc", NAPS], **pipes)
        job.stdout.readline()  # It is the user's by now.
        # This also compiles the eBPF program, which the next capture then finds in the cache.
        record_until("waits", job.pid, "wake_up", WAIT_REASONS.index("timer"))
        job.kill()
        job.wait()
        pids[2] = train()
        keep("run", {"status": training.wait(), "pids": pids})
    shutil.copytree(TRACES, RESULTS / "traces", copy_function=shutil.copyfile)


def on_a_node():
    with service("node", in_pod("a")):
        pod = in_pod("b", cpu_max="50000 100000", memory_max="128M")
        job = attached([*pod, *JOB, "until_told_then_leak"])
        keep("node_status", {"pid": job.pid, "status": status()})
        record_until("quota", job.pid, "cgroup_cpu_quota_cores", collectors=["cgroup"])
        keep("pod_mount", output(*pod, "grep", "cgroup2", "/proc/self/mountinfo").split())
        keep("other_pod_status", output(*in_pod("c"), *COMMAND, "status", "--json"))
        wait_for(lambda: in_journal(job.pid))
        Path("/run/leak").touch()
        job.wait()
        wait_for(lambda: in_journal(job.pid).get("ended"))
        keep("own_pod_jobs", output(*pod, *COMMAND, "jobs", "--json"))
        keep("other_pod_jobs", output(*in_pod("c"), *COMMAND, "jobs", "--json"))


prepare()
keep("reader", output(sys.executable, HERE / "guest.py", "0.5").removeprefix("RESULT"))
on_a_host()
on_a_node()
print("FINISHED")
