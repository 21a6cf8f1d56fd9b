"""One frame of `top`."""

from collections.abc import Iterable
from typing import NamedTuple

from rich.console import Group
from rich.table import Table
from rich.text import Text

from profiler_daemon.client.live import Key, Live
from profiler_daemon.errors import printable
from profiler_daemon.pods import Pod
from profiler_daemon.records import Record

_ON_CPU, _RUNNABLE = "thread_cpu_seconds", "thread_runnable_seconds"
_IDLE = 0.005  # A thread that wants less of a CPU than this is not listed.
_POD_WIDTH = 24
_HEADINGS = {"page-faults": "faults", "context-switches": "switches", "instructions": "instr"}


class _Row(NamedTuple):
    key: int
    name: str
    values: dict[str, float]
    threads: list["_Row"]

    @property
    def demand(self) -> float:
        return self.values.get(_ON_CPU, 0) + self.values.get(_RUNNABLE, 0)


def frame(host: Live, jobs: dict[int, Live], status: Record, height: int | None, width: int) -> Group:
    notes = [
        Text(printable(f"{name} failed: {collector['reason']}"), "red", no_wrap=True)
        for name, collector in status["collectors"].items()
        if collector["state"] == "failed"
    ]
    head = [*_host_lines(host), *notes, Text()]
    processes = sorted(_processes(jobs.values()).values(), key=lambda row: -row.demand)
    if not processes:
        return Group(*head, Text("No job is followed, and no process of yours is busy. Name one with --pid."))
    events = {name: unit for job in jobs.values() for name, unit in job.events.items()}
    missing = dict.fromkeys(name for job in jobs.values() for name in job.unavailable if "." not in name)
    legend = ["Times are in % of one CPU, and events per second."]
    legend += [f"Not counted: {', '.join(missing)} (see `doctor`)."] * bool(missing) + ["q quits."] * bool(height)
    pods = {each["pid"]: Pod(**each["pod"]) for each in (*status["jobs"], *status["busy"]) if "pod" in each}
    room = height - len(head) - 3 if height else None
    return Group(*head, _table(processes, events, room, width, pods), Text(" ".join(legend), "dim"))


def _host_lines(host: Live) -> list[Text]:
    values = host.values()

    def total(name: str, *labels: str) -> float | None:
        found = [value for key, value in values.items() if key.name == name and (not labels or key.label in labels)]
        return sum(found) if found else None

    cpus = total("host_cpu_seconds")
    parts = {
        "user": ("user", "nice"),
        "system": ("system", "irq", "softirq"),
        "iowait": ("iowait",),
        "steal": ("steal",),
    }
    cpu = [
        f"{name} {_percent(cpus and (total('host_cpu_seconds', *modes) or 0) / cpus)}%" for name, modes in parts.items()
    ]
    pressure = [f"{name} {_percent(total('host_pressure_seconds', name))}%" for name in ("cpu", "memory", "io")]
    memory = [_size(total(f"host_memory_{name}_bytes")) for name in ("available", "total")]
    flows = [
        _size(total(f"host_{name}_bytes")) for name in ("disk_read", "disk_written", "network_received", "network_sent")
    ]
    lines = {
        printable(str(host.connection.hello.get("host")))[:40]: "",
        "CPU": ", ".join(cpu),
        "Stalled": ", ".join(pressure),
        "Memory": "{} available of {}".format(*memory),
        "I/O": "disk {}/s read, {}/s written; network {}/s in, {}/s out".format(*flows),
    }
    return [Text.assemble((f"{head:<9}", "bold"), text, no_wrap=True) for head, text in lines.items()]


def _processes(jobs: Iterable[Live]) -> dict[int, _Row]:
    """A child that two subscriptions follow is shown once."""
    found: dict[int, _Row] = {}
    for job in jobs:
        by_owner: dict[tuple[bool, int], dict[str, float]] = {}
        key: Key
        for key, value in job.values().items():
            by_owner.setdefault((key.scope == "thread", key.key), {})[key.name] = value
        rows: dict[int, _Row] = {}
        for tid, task in job.threads.items():
            pid, values = task["process"], by_owner.get((True, tid), {})
            name = job.threads.get(pid, task).get("name", "")
            process = rows.setdefault(pid, _Row(pid, name, by_owner.get((False, pid), {}), []))
            process.threads.append(_Row(tid, task.get("name", ""), values, []))
            for series, value in values.items():
                process.values[series] = process.values.get(series, 0) + value
        found = rows | found
    return found


def _table(processes: list[_Row], events: dict[str, str], room: int | None, width: int, pods: dict[int, Pod]) -> Table:
    processes = processes[: room and max(room, 1)]
    threads = [each for row in processes if len(row.threads) > 1 for each in row.threads if each.demand >= _IDLE]
    threads.sort(key=lambda each: -each.demand)
    shown = {each.key for each in threads[: room and max(room - len(processes), 0)]}
    events = dict(list(events.items())[: max(1, (width - 62 - _POD_WIDTH * bool(pods)) // 9)])

    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="reverse")
    table.add_column("PID/TID", justify="right", no_wrap=True, min_width=7)
    table.add_column("Name", no_wrap=True, min_width=13)
    for heading in ("On CPU", "Runnable", "Blocked", "Throttled", "Memory", *(_HEADINGS.get(e, e) for e in events)):
        table.add_column(printable(heading), justify="right", no_wrap=True)
    if pods:
        table.add_column("Pod and container", overflow="fold")
    for process in processes:
        pod = [Text(printable(f"{found} {found.container}"))] if (found := pods.get(process.key)) else []
        table.add_row(*_cells(process, events, is_thread=False), *pod, style="bold")
        for thread in sorted(process.threads, key=lambda each: -each.demand):
            if thread.key in shown:
                table.add_row(*_cells(thread, events, is_thread=True))
    return table


def _cells(row: _Row, events: dict[str, str], is_thread: bool) -> list[Text]:
    values = row.values
    has_states = _ON_CPU in values and len(row.threads) <= 1  # Idle threads' blocked time would swamp a sum.
    runnable, throttled = values.get(_RUNNABLE), values.get("cgroup_cpu_throttled_seconds")
    return [
        Text(str(row.key)),
        Text(" " * is_thread + printable(row.name)[:15]),
        Text(_percent(values.get(_ON_CPU)), "green"),
        Text(_percent(runnable), "yellow" if (runnable or 0) >= 0.1 else ""),
        Text(_percent(max(0.0, 1 - row.demand)) if has_states else ""),
        Text("" if is_thread else _percent(throttled), "red" if throttled else ""),
        Text("" if is_thread else _size(values.get("process_resident_bytes"))),
        *(Text(_count(values.get(name))) for name in events),
    ]


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.0f}"


def _count(value: float | None) -> str:
    return _scaled(value, 1000, ("", "k", "M", "G", "T"))


def _size(value: float | None) -> str:
    return _scaled(value, 1024, (" B", " KB", " MB", " GB", " TB"))


def _scaled(value: float | None, step: int, units: tuple[str, ...]) -> str:
    if value is None:
        return "-"
    power = next((power for power in range(len(units)) if value < 999.5 * step**power), len(units) - 1)
    return f"{value / step**power:.{int(power > 0 and value < 99.95 * step**power)}f}{units[power]}"
