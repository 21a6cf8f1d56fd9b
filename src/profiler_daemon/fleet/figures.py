"""What `fleet top` compares, and the PromQL that reads it from the daemons' own series."""

from typing import NamedTuple

from profiler_daemon.fleet.prometheus import quoted
from profiler_daemon.units import MILLISECOND

_P = "profiler_daemon_"
_PROCESS = "instance, job_id, rank, pid"  # Only a job that the others do not tell apart has a `pid`.
_BUSY_GPU = f"(avg_over_time({_P}gpu_utilization_ratio[WINDOW]) > 0.1)"


class HostFigure(NamedTuple):
    title: str
    unit: str
    floor: float
    query: str  # A host's value is the highest of its series.


def _slope(series: str) -> str:
    """`rate` spreads a few minutes of a new host over the whole window, which would make its peers stand out."""
    return f"deriv({_P}{series}[WINDOW]) unless resets({_P}{series}[WINDOW]) > 0"


def _pressure(title: str, resource: str) -> HostFigure:
    return HostFigure(title, "ratio", 0.1, _slope(f'host_pressure_seconds_total{{resource="{resource}"}}'))


def _of_busy_gpus(query: str) -> str:
    """An idle GPU is cool and slow, and is no peer of a working one."""
    return f"({query}) and on (instance, accelerator, device) {_BUSY_GPU}"


HOST_FIGURES = {
    "cpu_pressure": _pressure("CPU pressure", "cpu"),
    "memory_pressure": _pressure("memory pressure", "memory"),
    "io_pressure": _pressure("I/O pressure", "io"),
    "cpu_steal": HostFigure(
        "stolen CPU",
        "ratio",
        0.05,
        f'sum by (instance) (rate({_P}host_cpu_seconds_total{{mode="steal"}}[WINDOW]))'
        f" / sum by (instance) (rate({_P}host_cpu_seconds_total[WINDOW]))",
    ),
    "major_page_faults": HostFigure("major page faults", "per_second", 100, _slope("host_major_page_faults_total")),
    "gpu_throttled": HostFigure(
        "GPU throttled", "ratio", 0.2, f'avg_over_time({_P}gpu_throttled{{reason!~"power_cap|sync_boost"}}[WINDOW])'
    ),
    "gpu_clock_drop": HostFigure(
        "GPU clock drop",
        "ratio",
        0.1,
        _of_busy_gpus(
            f'1 - avg_over_time({_P}gpu_clock_hertz{{clock="sm"}}[WINDOW]) / ignoring (clock) {_P}gpu_max_clock_hertz'
        ),
    ),
    "gpu_temperature": HostFigure(
        "GPU temperature", "celsius", 10, _of_busy_gpus(f"avg_over_time({_P}gpu_temperature_celsius[WINDOW])")
    ),
    "rdma_errors": HostFigure("RDMA receive errors", "per_second", 1, _slope("rdma_receive_errors_total")),
}
RANK_PARTS = ("on_cpu", "runnable", "throttled", "data", "gc")
RANK_TITLES = {
    "runnable": "waiting for a CPU",
    "throttled": "CPU throttled",
    "data": "loading data",
    "gc": "Python GC",
    "on_cpu": "on CPU",
    "blocked": "blocked",
}


def queries(window: int, lookback: int, job_id: str | None) -> dict[str, str]:
    """Few and fixed, however large the fleet: Prometheus reduces each to one value for a host or a rank."""
    recent, past = (f"[{max(1, span // MILLISECOND)}ms]" for span in (window, max(window, lookback)))
    of_job = "" if job_id is None else f"{{job_id={quoted(job_id)}}}"
    steps, known = f"{_P}job_step_seconds_count{of_job}", f"last_over_time({_P}build_info{past})"

    def of_ranks(name: str) -> str:
        return f"sum by ({_PROCESS}) (rate({_P}job_{name}{of_job}{recent}))"

    def of_hosts(query: str) -> str:
        return f"max by (instance) ({query.replace('[WINDOW]', recent)})"

    found = {
        "known": f"count by (job, instance) ({known})",
        "reporting": f"count by (instance) ({_P}build_info)",
        "targets": f"max by (job, instance) (up) and on (job) {known}",
        "busy_gpu": of_hosts(_BUSY_GPU),
        # A rate outlives its series by a window, so ranks that have ended are left out here.
        "steps": f"{of_ranks('step_seconds_count')} and on ({_PROCESS}) {steps}",
        "step_seconds": of_ranks("step_seconds_sum"),
        **{part: of_ranks(f"{part}_seconds_total") for part in RANK_PARTS},
        **{name: of_hosts(figure.query) for name, figure in HOST_FIGURES.items()},
    }
    if job_id is not None:
        found["job_hosts"] = f"count by (instance) (last_over_time({steps}{past}))"
    return found
