"""The thread waited for a disk."""

import numpy as np

from profiler_daemon.analysis import step_series
from profiler_daemon.analysis.op_times import Hits
from profiler_daemon.analysis.step_totals import Totals
from profiler_daemon.analysis.steps import ON_DISK, Steps, excess, level
from profiler_daemon.causes.cause import Cause, Inputs, Shown, Words
from profiler_daemon.causes.facts import Facts, sentence
from profiler_daemon.causes.python_code import explain_python
from profiler_daemon.units import MIB

_ENOUGH_STALLS = 0.15  # The kernel averages stalls over the CPUs, and leaves out waits for a journal.
_LONGEST_WAIT = 1  # Microseconds for each byte: 4 ms to sync one page.
_SLOWEST_COPY = 1000  # Bytes a microsecond.


class DiskIo(Cause):
    name, title, colour = "disk_io", "Disk I/O", "#96613a"
    steady_share = 0.15
    op_parts, place_parts = (ON_DISK,), (ON_DISK, "blocked")
    columns = {"disk_bytes": "disk_bytes", "disk_estimate_us": "disk_estimate_us"}
    series = (Shown("process_written_bytes"), Shown("host_disk_busy_seconds"), Shown("host_pressure_seconds", "io"))

    def claim_totals(self, totals: Totals) -> None:
        totals.steps.measures["disk_bytes"] = totals["disk_bytes"]

    def measure(self, steps: Steps, inputs: Inputs) -> None:
        if moved := inputs.series("process_read_bytes", "process_written_bytes"):
            steps.estimate("disk_bytes", np.sum([step_series.amount(each, steps) for each in moved], axis=0))
        stalls = inputs.series("cgroup_pressure_seconds", label="io") or inputs.series(
            "host_pressure_seconds", label="io"
        )
        for each in (stalls or inputs.series("host_cpu_seconds", label="iowait"))[:1]:
            steps.estimate("disk_share", step_series.share_of(each, steps, steps.part("blocked") + steps.part(ON_DISK)))
        if inputs.series("host_cpu_seconds"):  # A series that is zero throughout is left out.
            steps.estimate("disk_share", np.zeros(len(steps)))

    def claim_steps(self, steps: Steps, inputs: Inputs) -> Hits | None:
        steps.move(self.name, steps.part(ON_DISK), ON_DISK)
        # Where eBPF did not say why the thread slept: it did I/O, and the kernel counted stalls on I/O meanwhile.
        moved = np.nan_to_num(steps.measure("disk_bytes"))
        share = np.minimum(np.nan_to_num(steps.measure("disk_share"), nan=1) / _ENOUGH_STALLS, 1)
        unknown = steps.part("blocked") * (1 - np.nan_to_num(steps.measure("ebpf_share")))
        steps.measures["disk_estimate_us"] = np.minimum(unknown * share, moved * _LONGEST_WAIT)
        steps.move(self.name, steps.measure("disk_estimate_us"), "blocked")

        # The calls that wait for the disk also copy the data.
        outside = np.fmin(steps.measure("outside_ops_us"), steps.measure("system_cpu_us"))
        if level(steps.part(self.name), inputs.usual) < 0.01 * level(steps.durs, inputs.usual):
            outside = excess(outside, inputs.usual)
        copying = np.minimum(np.minimum(outside, moved / _SLOWEST_COPY), steps.part(self.name) / 2)
        steps.move(self.name, copying, "on_cpu")
        explain_python(steps, copying)
        return inputs.hits_of(ON_DISK)

    def describe(self, facts: Facts) -> Words:
        is_estimate = facts.of("disk_estimate_us") > 0.5 * facts.extra
        moved = facts.compared("disk_bytes", lambda size: f"{size / MIB:,.1f} MiB")
        return Words(
            "Blocked on the disk",
            [
                sentence("Read and written a step: {}.", moved),
                "That is inferred from the job's I/O while it slept. eBPF would show it directly." * is_estimate,
                facts.mostly_in(),
            ],
            "Write checkpoints and logs from another thread, sync less often, or use faster storage.",
            is_estimate,
        )


CAUSE = DiskIo()
